//! Erases histories a little at a time. SQLite overwrites what it deletes, and a start may be waiting for it.

use crate::database::Dialect;
use crate::lookup::Select;
use crate::{Control, Result};

/// About the most that one statement erases.
const STEP: i64 = 512 << 10;
/// A sandbox's oldest commands go when they all weigh more.
const MAX_HISTORY: i64 = 64 << 20;
const AT_ONCE: usize = 1000;

impl Control {
    /// Drops a sandbox's oldest commands, down to the limit.
    pub(super) async fn trim_history(&self, sandbox: &str) -> Result<()> {
        let mut oldest = Select::new(
            "SELECT id, weight FROM (SELECT id, weight, status, SUM(weight) OVER (ORDER BY created_at DESC, id DESC) \
             AS total FROM commands WHERE sandbox = ",
        );
        oldest.text(sandbox).sql(") AS newest WHERE status <> 'running' AND total > ").number(MAX_HISTORY);
        self.erase_commands(oldest).await.map(drop)
    }

    /// Call it before erasing a sandbox, whose row would take all of this with it at once.
    pub(crate) async fn erase_history(&self, sandbox: &str) -> Result<()> {
        let mut heavy = Select::new("SELECT id, weight FROM commands WHERE sandbox = ");
        heavy.text(sandbox).sql(" AND (SELECT SUM(weight) FROM commands WHERE sandbox = $1) > ").number(STEP);
        self.erase_commands(heavy).await.map(drop)
    }

    /// Those that had begun by a time, and have ended.
    pub(crate) async fn erase_commands_until(&self, milliseconds: i64) -> Result<()> {
        loop {
            let mut old =
                Select::new("SELECT id, weight FROM commands WHERE status <> 'running' AND created_at <= ");
            old.number(milliseconds).sql(" LIMIT ").number(AT_ONCE as i64);
            if self.erase_commands(old).await? < AT_ONCE {
                return Ok(());
            }
        }
    }

    /// Takes a query for ids and weights, and says how many went.
    async fn erase_commands(&self, which: Select) -> Result<usize> {
        let dialect = Dialect::of(&self.database);
        let rows = which.all(&self.database).await?;
        let commands = rows.iter().map(sqlx::FromRow::from_row).collect::<Result<Vec<(String, i64)>, _>>()?;
        let (mut rest, mut erased) = (&commands[..], 0);
        while let Some((first, weight)) = rest.first() {
            self.headroom.make_room();
            for step in 1..=weight / STEP {
                // The two streams' pieces start at the same offsets.
                let pieces = sqlx::query(dialect.sweep("command_output", "command = $1 AND starts < $2"));
                pieces.bind(first).bind(step * STEP).execute(&self.database).await?;
            }
            let mut total = 0;
            let fits = rest[1..].iter().take_while(|(_, weight)| {
                total += weight;
                total <= STEP
            });
            let (group, later) = rest.split_at(1 + fits.count());
            let mut transaction = self.database.begin().await?;
            for (id, _) in group {
                let gone = sqlx::query(dialect.sweep("commands", "id = $1"))
                    .bind(id)
                    .execute(&mut *transaction)
                    .await?;
                erased += gone.rows_affected() as usize;
            }
            transaction.commit().await?;
            rest = later;
        }
        Ok(erased)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command_log::{CommandMode, CommandState, LoggedCommand, OutputCount, OutputStream};
    use crate::database::timestamp;
    use crate::testing::{Site, on_both};

    on_both!(output_is_stored_read_and_erased_in_steps);

    async fn output_is_stored_read_and_erased_in_steps(site: Site) {
        let control = Control::open(site.config("keep.commands = 'forever'")).await.unwrap();
        let sandbox =
            control.create_elsewhere(&control.operator().await, Default::default()).await.unwrap().id;
        let bytes: Vec<u8> = (0..3 * STEP).map(|at| (at % 251) as u8).collect();
        let command = |at: i64, length: usize| {
            let count = OutputCount { written: length as u64, kept: length as u64, kept_to: length as u64 };
            let command = LoggedCommand {
                id: format!("cmd_{at}"),
                sandbox: sandbox.clone(),
                command: "cat\0".into(),
                cwd: None,
                mode: CommandMode::Sync,
                process: None,
                state: CommandState::Exited,
                exit: None,
                outputs: [count, OutputCount::default()],
                started_at: timestamp(at),
                finished_at: None,
            };
            control.commands.unwritten.note(&command, Some((OutputStream::Stdout, 0, &bytes[..length])));
            command
        };
        let commands = [command(1, 10), command(2, bytes.len()), command(3, 10), command(4, bytes.len())];
        control.write_commands().await.unwrap();
        let left = async |table: &str| -> Vec<String> {
            let select = sqlx::AssertSqlSafe(format!("SELECT DISTINCT {table} ORDER BY 1"));
            sqlx::query_scalar(select).fetch_all(&control.database).await.unwrap()
        };

        control.trim_history(&sandbox).await.unwrap();
        assert_eq!(left("id FROM commands").await.len(), 4);
        control.erase_commands_until(3).await.unwrap();
        assert_eq!(
            [left("id FROM commands").await, left("command FROM command_output").await],
            [["cmd_4"]; 2]
        );
        let excerpt = control.logged_output(&commands[3], OutputStream::Stdout, 7, 1 << 20).await.unwrap();
        assert!(excerpt.bytes == bytes[7..][..1 << 20]);

        sqlx::query("UPDATE commands SET weight = $1")
            .bind(MAX_HISTORY)
            .execute(&control.database)
            .await
            .unwrap();
        command(5, bytes.len());
        control.write_commands().await.unwrap();
        control.trim_history(&sandbox).await.unwrap();
        assert_eq!(left("id FROM commands").await, ["cmd_5"]);
        control.erase_history(&sandbox).await.unwrap();
        assert!(left("command FROM command_output").await.is_empty());
    }
}
