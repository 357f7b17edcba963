//! Lists of sandboxes. A page is read from an index that gives likely rows in order, so that it costs the same
//! however many others are on record.

use std::collections::BTreeSet;

use jiff::Timestamp;
use sqlx::Row;

use crate::database::Dialect;
use crate::lookup::Select;
use crate::{Caller, Control, Page, Paging, Result, Sandbox, State};

/// In choosing between indexes, rows are counted this far.
const FEW: i64 = 256;
const LABELS_COUNTED: usize = 4;

#[derive(Debug, Default)]
pub struct Filter {
    /// Any of these; all states if empty.
    pub states: Vec<State>,
    pub name: Option<String>,
    pub name_prefix: Option<String>,
    /// All of these.
    pub labels: Vec<(String, String)>,
    pub stopped_before: Option<Timestamp>,
    pub data_expired: Option<bool>,
}

/// The rows of one owner that an index gives.
#[derive(Clone, Copy)]
enum Source<'a> {
    All,
    Name(&'a str),
    State(&'static str),
    Label(&'a str, &'a str),
    /// These alone come in the order of their names, and have to be sorted.
    Prefix(&'a str),
}

impl Source<'_> {
    /// Writes a `FROM` and the start of its `WHERE`. SQLite has no statistics, so it is told which index to use.
    fn write(self, select: &mut Select, dialect: Dialect, owner: &str) {
        let by_name = dialect.pick(" INDEXED BY sandboxes_by_name WHERE", " WHERE");
        let by_state = dialect.pick(" INDEXED BY sandboxes_by_state WHERE", " WHERE");
        match self {
            Self::All => select.sql(" FROM sandboxes WHERE TRUE"),
            Self::Name(name) => select.sql(" FROM sandboxes").sql(by_name).sql(" name = ").text(name),
            Self::State(state) => select.sql(" FROM sandboxes").sql(by_state).sql(" state = ").text(state),
            Self::Prefix(prefix) => {
                select.sql(" FROM sandboxes").sql(by_name).sql(" name >= ").text(prefix);
                // No name has a control character, or is longer than this.
                select.sql(" AND name <= ").text(&format!("{prefix}{}", char::MAX.to_string().repeat(120)))
            }
            Self::Label(name, value) => {
                select.sql(
                    " FROM (SELECT labels.created_at, sandbox AS id, labels.owner, sandboxes.name, state, stopped_at, \
                     expired_at, environment, record FROM labels CROSS JOIN sandboxes WHERE sandboxes.id = sandbox",
                );
                select.sql(" AND labels.name = ").text(name).sql(" AND value = ").text(value);
                select.sql(") AS sandboxes WHERE TRUE")
            }
        };
        select.sql(" AND owner = ").text(owner);
    }
}

impl Filter {
    /// Each way is sources that together hold every row that passes.
    fn ways(&self) -> Vec<Vec<Source<'_>>> {
        if let Some(name) = &self.name {
            return vec![vec![Source::Name(name)]];
        }
        let states: BTreeSet<_> = self.states.iter().map(|state| state.name()).collect();
        let states = (!states.is_empty()).then(|| states.into_iter().map(Source::State).collect());
        let labels =
            self.labels.iter().take(LABELS_COUNTED).map(|(name, value)| vec![Source::Label(name, value)]);
        let prefix = self.name_prefix.as_deref().map(|prefix| vec![Source::Prefix(prefix)]);
        labels.chain(states).chain(prefix).collect()
    }

    fn write(&self, select: &mut Select, caller: &Caller) {
        let one_of = |select: &mut Select, column, values: &mut dyn Iterator<Item = &str>| {
            values
                .fold(select.sql(column).sql(" IN (''"), |select, value| select.sql(", ").text(value))
                .sql(")");
        };
        select.sql(" AND state <> 'deleted'");
        let scope = caller.scope();
        if scope.is_limited() {
            one_of(select, " AND (id", &mut scope.sandboxes.iter().flatten().map(String::as_str));
            one_of(select, " OR environment", &mut scope.environments.iter().flatten().map(String::as_str));
            select.sql(")");
        }
        if !self.states.is_empty() {
            // As an expression, so that no index is chosen for it.
            one_of(select, " AND state || ''", &mut self.states.iter().map(|state| state.name()));
        }
        if let Some(prefix) = &self.name_prefix {
            select.sql(" AND substr(name, 1, length(").text(prefix).sql(")) = ").text(prefix);
        }
        for (name, value) in &self.labels {
            select
                .sql(" AND (SELECT value FROM labels WHERE sandbox = sandboxes.id AND labels.name = ")
                .text(name);
            select.sql(") = ").text(value);
        }
        if let Some(expired) = self.data_expired {
            select.sql(if expired { " AND expired_at IS NOT NULL" } else { " AND expired_at IS NULL" });
        }
        if let Some(before) = self.stopped_before {
            select.sql(" AND stopped_at < ").number(before.as_millisecond());
        }
    }
}

impl Control {
    /// The way that has the fewest rows to read.
    async fn shortest<'a>(&self, owner: &str, mut ways: Vec<Vec<Source<'a>>>) -> Result<Vec<Source<'a>>> {
        let needs_sorting = |way: &[Source]| matches!(way, [Source::Prefix(_)]);
        if ways.len() <= 1 && !ways.iter().any(|way| needs_sorting(way)) {
            return Ok(ways.pop().unwrap_or(vec![Source::All]));
        }
        let mut select = Select::new("SELECT 0");
        for way in &ways {
            select.sql(", 0");
            for source in way {
                select.sql(" + (SELECT COUNT(*) FROM (SELECT 1");
                source.write(&mut select, Dialect::of(&self.database), owner);
                select.sql(" LIMIT ").number(FEW).sql(") AS few)");
            }
        }
        let row = select.all(&self.database).await?.remove(0);
        let counts = (1..=ways.len()).map(|at| row.try_get(at).map(|count: i64| count.min(FEW)));
        let counts: Vec<i64> = counts.collect::<Result<_, _>>()?;
        let (count, way) =
            counts.into_iter().zip(ways).min_by_key(|(count, _)| *count).expect("there is one");
        Ok(if count == FEW && needs_sorting(&way) { vec![Source::All] } else { way })
    }

    pub async fn list(&self, caller: &Caller, filter: &Filter, paging: &Paging) -> Result<Page<Sandbox>> {
        // The page is chosen first, so that only its own records are read and sorted.
        let mut select = Select::new(
            "SELECT (SELECT record FROM sandboxes WHERE sandboxes.id = page.id) FROM (SELECT * FROM (",
        );
        for (at, source) in self.shortest(&caller.account, filter.ways()).await?.into_iter().enumerate() {
            select.sql(if at == 0 { "" } else { " UNION ALL " }).sql("SELECT * FROM (SELECT created_at, id");
            source.write(&mut select, Dialect::of(&self.database), &caller.account);
            filter.write(&mut select, caller);
            select.after(paging)?.first(paging).sql(") AS part");
        }
        select.sql(") AS parts").first(paging).sql(") AS page WHERE TRUE");
        let read = |row: &sqlx::any::AnyRow| Ok(serde_json::from_str(&row.try_get::<String, _>(0)?)?);
        let mut page = select
            .page(&self.database, paging, read, |sandbox: &Sandbox| (sandbox.created_at, &sandbox.id))
            .await?;
        for sandbox in &mut page.items {
            caller.look_at(sandbox);
            sandbox.hydration = self.slot(&sandbox.id).and_then(|slot| slot.record().hydration);
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Site, on_both};
    use crate::{NewSandbox, Pairs};

    on_both!(every_index_gives_the_pages_that_a_scan_would);

    async fn every_index_gives_the_pages_that_a_scan_would(site: Site) {
        let control = Control::open(site.config("")).await.unwrap();
        let (caller, mut all) = (control.operator().await, Vec::new());
        for at in 0..FEW as usize + 20 {
            let labels: Pairs =
                [("all", 0), ("third", at % 3)].map(|(key, value)| (key.into(), value.to_string())).into();
            let name = format!("n{}{}", ["a", "B", "é", "%"][at % 4], at % 10);
            let new = NewSandbox { name: Some(name), labels, ..NewSandbox::default() };
            let mut sandbox = control.create_elsewhere(&caller, new).await.unwrap();
            if at % 7 < 2 {
                let state = [State::Ready, State::Error][at % 7];
                sandbox = control.apply(&sandbox.id, |sandbox| sandbox.state = state).await.unwrap();
            }
            all.push(sandbox);
        }
        all.sort_by_key(|sandbox| (sandbox.created_at, sandbox.id.clone()));

        let label = |key: &str, value: &str| (key.to_owned(), value.to_owned());
        let prefixed = |prefix: &str| Filter { name_prefix: Some(prefix.into()), ..Filter::default() };
        let states = vec![State::Error, State::Ready, State::Error];
        let filters = [
            Filter::default(),
            Filter { name: Some("na2".into()), labels: vec![label("third", "0")], ..Filter::default() },
            prefixed("n"),
            prefixed("né"),
            prefixed("n%"),
            Filter { states: states.clone(), ..Filter::default() },
            Filter { states, labels: vec![label("all", "0")], ..prefixed("n") },
            Filter { labels: vec![label("all", "0"), label("third", "1")], ..Filter::default() },
            Filter { labels: vec![label("all", "0")], states: vec![State::Provisioning], ..prefixed("nB") },
        ];
        for (at, filter) in filters.iter().enumerate() {
            let passes = |sandbox: &&Sandbox| {
                (filter.states.is_empty() || filter.states.contains(&sandbox.state))
                    && filter.name.iter().all(|name| *name == sandbox.name)
                    && filter.name_prefix.iter().all(|prefix| sandbox.name.starts_with(prefix))
                    && filter.labels.iter().all(|(key, value)| sandbox.labels[key] == *value)
            };
            let mut expected: Vec<_> = all.iter().filter(passes).map(|sandbox| sandbox.id.clone()).collect();
            let (mut paging, mut listed) =
                (Paging { limit: 30, cursor: None, oldest_first: at % 2 == 0 }, Vec::new());
            if !paging.oldest_first {
                expected.reverse();
            }
            while listed.is_empty() || paging.cursor.is_some() {
                let page = control.list(&caller, filter, &paging).await.unwrap();
                assert!(!page.items.is_empty(), "{filter:?}");
                listed.extend(page.items.into_iter().map(|sandbox| sandbox.id));
                paging.cursor = page.next;
            }
            assert_eq!(listed, expected, "{filter:?}");
        }
    }
}
