//! Finding and listing sandboxes. A caller never learns of one that is not theirs.

use jiff::Timestamp;
use sqlx::AssertSqlSafe;

use crate::{Caller, Control, Error, Result, Sandbox, State, ids};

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

/// Which part of a list, by time of creation.
#[derive(Debug)]
pub struct Paging {
    pub limit: u32,
    /// The `next` of the page before.
    pub cursor: Option<String>,
    pub oldest_first: bool,
}

pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
}

enum Value {
    Text(String),
    Number(i64),
}

/// A `SELECT` with conditions. Its text comes from this crate alone, and every value is bound.
pub(crate) struct Select {
    sql: String,
    values: Vec<Value>,
}

impl Select {
    pub(crate) fn new(start: &'static str) -> Self {
        Self { sql: start.into(), values: Vec::new() }
    }

    pub(crate) fn sql(&mut self, text: &'static str) -> &mut Self {
        self.sql.push_str(text);
        self
    }

    pub(crate) fn text(&mut self, value: &str) -> &mut Self {
        self.bind(Value::Text(value.into()))
    }

    pub(crate) fn number(&mut self, value: i64) -> &mut Self {
        self.bind(Value::Number(value))
    }

    fn bind(&mut self, value: Value) -> &mut Self {
        self.values.push(value);
        self.sql.push_str(&format!("${}", self.values.len()));
        self
    }

    pub(crate) async fn all(self, database: &sqlx::AnyPool) -> Result<Vec<sqlx::any::AnyRow>> {
        let query =
            self.values.into_iter().fold(sqlx::query(AssertSqlSafe(self.sql)), |query, value| match value {
                Value::Text(text) => query.bind(text),
                Value::Number(number) => query.bind(number),
            });
        Ok(query.fetch_all(database).await?)
    }

    /// Runs it for one page. The table has `created_at` and `id`, and `key` gives them back from an item.
    pub(crate) async fn page<T>(
        mut self,
        database: &sqlx::AnyPool,
        paging: &Paging,
        read: impl Fn(&sqlx::any::AnyRow) -> Result<T>,
        key: impl Fn(&T) -> (Timestamp, &str),
    ) -> Result<Page<T>> {
        if let Some(cursor) = &paging.cursor {
            let (at, id) = (cursor.split_once('.').and_then(|(at, id)| Some((at.parse().ok()?, id))))
                .ok_or_else(|| Error::invalid("invalid_query", "this cursor is not one that a list gave"))?;
            let beyond =
                if paging.oldest_first { " AND (created_at, id) > (" } else { " AND (created_at, id) < (" };
            self.sql(beyond).number(at).sql(", ").text(id).sql(")");
        }
        self.sql(if paging.oldest_first {
            " ORDER BY created_at, id"
        } else {
            " ORDER BY created_at DESC, id DESC"
        });
        self.sql(" LIMIT ").number(i64::from(paging.limit) + 1);
        let rows = self.all(database).await?;
        let items = rows.iter().take(paging.limit as usize).map(read).collect::<Result<Vec<T>>>()?;
        let last = items.last().filter(|_| rows.len() > items.len()).map(key);
        let next = last.map(|(at, id)| format!("{}.{id}", at.as_millisecond()));
        Ok(Page { items, next })
    }
}

impl Control {
    /// A sandbox by its id or name.
    pub async fn find(&self, caller: &Caller, id: &str) -> Result<Sandbox> {
        let mut found: Vec<Sandbox> = if !ids::is_sandbox(id) {
            let filter = Filter { name: Some(id.into()), ..Filter::default() };
            self.list(caller, &filter, &Paging { limit: 5, cursor: None, oldest_first: true }).await?.items
        } else {
            self.record(id).await?.into_iter().collect()
        };
        found.retain(|sandbox| caller.sees(sandbox));
        found.iter_mut().for_each(|sandbox| caller.look_at(sandbox));
        if found.len() > 1 {
            let ids = found.iter().map(|sandbox| sandbox.id.as_str()).collect::<Vec<_>>().join(", ");
            return Err(Error::conflict(
                "ambiguous_name",
                format!("several sandboxes are named {id:?}: use an id ({ids})"),
            ));
        }
        found.pop().ok_or_else(|| Error::not_found("sandbox", id))
    }

    /// The record as last committed. For a sandbox on this host that needs no query.
    pub(crate) async fn record(&self, id: &str) -> Result<Option<Sandbox>> {
        if let Some(slot) = self.slot(id) {
            return Ok(Some(slot.record()));
        }
        let record: Option<String> = sqlx::query_scalar("SELECT record FROM sandboxes WHERE id = $1")
            .bind(id)
            .fetch_optional(&self.database)
            .await?;
        Ok(record.map(|record| serde_json::from_str(&record)).transpose()?)
    }

    pub async fn list(&self, caller: &Caller, filter: &Filter, paging: &Paging) -> Result<Page<Sandbox>> {
        let mut select = Select::new("SELECT record FROM sandboxes WHERE state <> 'deleted' AND owner = ");
        select.text(&caller.account);
        if let Some(ids) = &caller.scope().sandboxes {
            ids.iter().fold(select.sql(" AND id IN (''"), |select, id| select.sql(", ").text(id)).sql(")");
        }
        if let [first, rest @ ..] = filter.states.as_slice() {
            select.sql(" AND state IN (").text(first.name());
            rest.iter().fold(&mut select, |select, state| select.sql(", ").text(state.name())).sql(")");
        }
        if let Some(name) = &filter.name {
            select.sql(" AND name = ").text(name);
        }
        if let Some(prefix) = &filter.name_prefix {
            select.sql(" AND substr(name, 1, length(").text(prefix).sql(")) = ").text(prefix);
        }
        for (name, value) in &filter.labels {
            select.sql(" AND id IN (SELECT sandbox FROM labels WHERE labels.name = ").text(name);
            select.sql(" AND value = ").text(value).sql(")");
        }
        if let Some(expired) = filter.data_expired {
            select.sql(if expired { " AND expired_at IS NOT NULL" } else { " AND expired_at IS NULL" });
        }
        if let Some(before) = filter.stopped_before {
            select.sql(" AND stopped_at < ").number(before.as_millisecond());
        }
        let read =
            |row: &sqlx::any::AnyRow| Ok(serde_json::from_str(&sqlx::Row::try_get::<String, _>(row, 0)?)?);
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
