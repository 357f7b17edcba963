//! What is recoverable, and how rows become a record and a record becomes rows.
//!
//! A record is the JSON of one row and of the rows that belong to it, column by column. So a new column needs
//! nothing here, and a new table needs one line.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sqlx::any::AnyRow;
use sqlx::{AnyPool, AssertSqlSafe, Column, Executor, Row as _};

use crate::{Error, Result};

/// In the order of a restore. The `id` of each table becomes an object's name, so it has to be random.
pub(super) const KINDS: &[Kind] = &[
    Kind::new("accounts"),
    Kind::new("tokens"),
    Kind::new("orgs").with(&[("members", "org")]),
    Kind::new("wallets"),
    Kind::new("webhooks"),
    Kind::new("images"),
    Kind::new("environments").with(&[("environment_versions", "environment")]),
    Kind::new("named_snapshots").with(&[("shares", "named")]),
    Kind::new("disks").with(&[("snapshots", "sandbox")]),
    Kind::new("sandboxes").only("state <> 'deleted'").with(&[
        ("labels", "sandbox"),
        ("subdomains", "sandbox"),
        ("snapshots", "sandbox"),
    ]),
];

pub(super) struct Kind {
    pub(super) table: &'static str,
    condition: &'static str,
    /// Tables of rows that belong to it, each with the column that holds its id.
    pub(super) children: &'static [(&'static str, &'static str)],
}

pub(super) type Row = Map<String, Value>;

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) row: Row,
    pub(super) children: std::collections::BTreeMap<String, Vec<Row>>,
}

impl Kind {
    const fn new(table: &'static str) -> Self {
        Self { table, condition: "TRUE", children: &[] }
    }

    /// Rows that fail `condition` count as deleted.
    const fn only(self, condition: &'static str) -> Self {
        Self { condition, ..self }
    }

    const fn with(self, children: &'static [(&'static str, &'static str)]) -> Self {
        Self { children, ..self }
    }

    /// The record as of one instant, or `None` if there should be none.
    pub(super) async fn read(&self, database: &AnyPool, id: &str) -> Result<Option<Record>> {
        let mut transaction = crate::database::instant(database).await?;
        let select = format!("SELECT * FROM {} WHERE id = $1 AND {}", self.table, self.condition);
        let row = sqlx::query(AssertSqlSafe(select)).bind(id).fetch_optional(&mut *transaction).await?;
        let Some(row) = row else { return Ok(None) };
        let mut record = Record { row: to_json(&row)?, children: Default::default() };
        for (table, column) in self.children {
            let select = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table} WHERE {column} = $1")));
            let rows = select.bind(id).fetch_all(&mut *transaction).await?;
            record.children.insert(table.to_string(), rows.iter().map(to_json).collect::<Result<_>>()?);
        }
        transaction.commit().await?;
        Ok(Some(record))
    }

    pub(super) async fn insert(&self, database: &mut sqlx::AnyConnection, record: &Record) -> Result<()> {
        insert(database, self.table, &record.row).await?;
        for (table, _) in self.children {
            for row in record.children.get(*table).into_iter().flatten() {
                insert(database, table, row).await?;
            }
        }
        Ok(())
    }

    /// Puts every row in the outbox.
    pub(super) async fn note_all(&self, database: &AnyPool) -> Result<()> {
        let Self { table, condition, .. } = self;
        let note = format!(
            "INSERT INTO outbox (kind, id, version) SELECT '{table}', id, 0 FROM {table} WHERE {condition} ON CONFLICT DO NOTHING"
        );
        Ok(database.execute(AssertSqlSafe(note)).await.map(drop)?)
    }
}

/// The schema has only text and whole numbers.
pub(crate) fn to_json(row: &AnyRow) -> Result<Row> {
    let value = |at: usize| match row.try_get::<Option<i64>, _>(at) {
        Ok(number) => Ok(Value::from(number)),
        Err(_) => row.try_get::<Option<String>, _>(at).map(Value::from),
    };
    row.columns().iter().map(|column| Ok((column.name().to_owned(), value(column.ordinal())?))).collect()
}

async fn insert(database: &mut sqlx::AnyConnection, table: &str, row: &Row) -> Result<()> {
    let (mut names, mut places, mut values) = (Vec::new(), Vec::new(), Vec::new());
    for (name, value) in row {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !plain || !(value.is_null() || value.is_string() || value.is_i64()) {
            return Err(Error::invalid(
                "invalid_record",
                format!("its column {name:?} is not one that a table has"),
            ));
        }
        names.push(format!("\"{name}\""));
        // A bound null would need its type.
        values.extend((!value.is_null()).then_some(value));
        places.push(if value.is_null() { "NULL".into() } else { format!("${}", values.len()) });
    }
    let statement = format!("INSERT INTO {table} ({}) VALUES ({})", names.join(", "), places.join(", "));
    let query =
        values.into_iter().fold(sqlx::query(AssertSqlSafe(statement)), |query, value| match value.as_str() {
            Some(text) => query.bind(text),
            None => query.bind(value.as_i64()),
        });
    Ok(query.execute(database).await.map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::KINDS;

    #[tokio::test]
    async fn every_table_with_a_root_is_recorded() {
        let folder = tempfile::tempdir().unwrap();
        let pool = crate::database::open_sqlite(&folder.path().join("slipway.db")).await.unwrap();
        // Origins are made again from their images, and no host from before a restore saves anything.
        let with_roots = "SELECT t.name FROM sqlite_schema t, pragma_table_info(t.name) c \
                          WHERE t.type = 'table' AND c.name LIKE '%root' AND t.name NOT IN ('origins', 'strays')";
        let tables: Vec<String> = sqlx::query_scalar(with_roots).fetch_all(&pool).await.unwrap();
        assert!(tables.len() >= 4, "{tables:?}");
        for table in tables {
            let has = |kind: &super::Kind| {
                kind.table == table || kind.children.iter().any(|child| child.0 == table)
            };
            assert!(KINDS.iter().any(has), "a restore would lose {table}");
        }
    }
}
