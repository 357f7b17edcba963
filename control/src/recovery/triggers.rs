//! Has each change put its record in the outbox, in the transaction that makes it.
//!
//! A row is locked by an update that changes nothing, and that is not noted.

use sqlx::{AnyConnection, AssertSqlSafe, Executor};

use super::kinds::{KINDS, Kind};
use crate::Result;
use crate::database::Dialect;

/// Call it after each migration.
pub(crate) async fn make_triggers(transaction: &mut AnyConnection) -> Result<()> {
    for Kind { table: kind, children, .. } in KINDS {
        for &(table, column) in [(*kind, "id")].iter().chain(*children) {
            let statements = match Dialect::on(transaction) {
                Dialect::Sqlite => for_sqlite(transaction, kind, table, column).await?,
                Dialect::Postgres => for_postgres(kind, table, column),
            };
            transaction.execute(sqlx::raw_sql(AssertSqlSafe(statements))).await?;
        }
    }
    Ok(())
}

/// The condition under which a row counts: a table of children may serve several kinds.
fn belongs(kind: &str, table: &str, id: &str) -> String {
    if table == kind { "TRUE".into() } else { format!("EXISTS (SELECT 1 FROM {kind} WHERE id = {id})") }
}

async fn for_sqlite(database: &mut AnyConnection, kind: &str, table: &str, column: &str) -> Result<String> {
    let columns: Vec<String> =
        sqlx::query_scalar("SELECT name FROM pragma_table_info($1)").bind(table).fetch_all(database).await?;
    let changed: Vec<_> =
        columns.iter().map(|name| format!("OLD.\"{name}\" IS NOT NEW.\"{name}\"")).collect();
    let trigger = |(event, row, when): (&str, &str, &str)| {
        let (name, id) = (format!("record_{kind}_{table}_{event}"), format!("{row}.{column}"));
        format!(
            "DROP TRIGGER IF EXISTS {name}; \
             CREATE TRIGGER {name} AFTER {event} ON {table} WHEN ({when}) AND {} BEGIN \
             DELETE FROM outbox WHERE kind = '{kind}' AND id = {id}; \
             INSERT INTO outbox (kind, id, version) VALUES ('{kind}', {id}, random()); END;",
            belongs(kind, table, &id)
        )
    };
    let changed = changed.join(" OR ");
    Ok([("insert", "NEW", "TRUE"), ("update", "NEW", &changed), ("delete", "OLD", "TRUE")]
        .map(trigger)
        .concat())
}

/// Each transaction adds entries of its own, so that none waits for another, or for a host that is writing the record.
fn for_postgres(kind: &str, table: &str, column: &str) -> String {
    let name = format!("record_{kind}_{table}");
    format!(
        "CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ \
         DECLARE parent TEXT := COALESCE(NEW.{column}, OLD.{column}); BEGIN \
         IF NEW IS DISTINCT FROM OLD AND {} THEN \
         INSERT INTO outbox (kind, id, version, writer) VALUES ('{kind}', parent, txid_current(), \
         COALESCE(substring(current_setting('application_name') FROM '^slipway (.*)'), '')) ON CONFLICT DO NOTHING; \
         END IF; RETURN NULL; END $$; \
         CREATE OR REPLACE TRIGGER {name} AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION {name}();",
        belongs(kind, table, "parent")
    )
}
