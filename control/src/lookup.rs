//! Finding sandboxes, and the pages of any list. A caller never learns of a sandbox that is not theirs.

use jiff::Timestamp;
use sqlx::AssertSqlSafe;

use crate::database::Dialect;
use crate::{Caller, Control, Error, Filter, Result, Sandbox, ids};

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
        // PostgreSQL would come to use one plan for a kept statement, whatever its values.
        Ok(query.persistent(Dialect::of(database) == Dialect::Sqlite).fetch_all(database).await?)
    }

    /// Adds the condition that a row is past the cursor.
    pub(crate) fn after(&mut self, paging: &Paging) -> Result<&mut Self> {
        let Some(cursor) = &paging.cursor else { return Ok(self) };
        let (at, id) = (cursor.split_once('.').and_then(|(at, id)| Some((at.parse().ok()?, id))))
            .ok_or_else(|| Error::invalid("invalid_query", "this cursor is not one that a list gave"))?;
        self.sql(if paging.oldest_first { " AND (created_at, id) > (" } else { " AND (created_at, id) < (" });
        Ok(self.number(at).sql(", ").text(id).sql(")"))
    }

    /// Keeps the rows of a page, and one more.
    pub(crate) fn first(&mut self, paging: &Paging) -> &mut Self {
        self.sql(if paging.oldest_first {
            " ORDER BY created_at, id"
        } else {
            " ORDER BY created_at DESC, id DESC"
        });
        self.sql(" LIMIT ").number(i64::from(paging.limit) + 1)
    }

    /// Runs it for one page. The table has `created_at` and `id`, and `key` gives them back from an item.
    pub(crate) async fn page<T>(
        mut self,
        database: &sqlx::AnyPool,
        paging: &Paging,
        read: impl Fn(&sqlx::any::AnyRow) -> Result<T>,
        key: impl Fn(&T) -> (Timestamp, &str),
    ) -> Result<Page<T>> {
        self.after(paging)?.first(paging);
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
}
