//! Every row that holds a root of the block store. Whatever these do not reach is collected.

use slipway_blockstore::Root;

use crate::{Control, Result};

/// Kind, id, a name for people, and the root. It has to be one statement, so that a root on its way from one
/// table to another is seen in at least one. A table that comes to hold a root must be added here.
const ROOTS: &str = "
    SELECT 'sandbox', id, name, root FROM sandboxes WHERE root IS NOT NULL
    UNION ALL SELECT 'memory', id, name, memory_root FROM sandboxes WHERE memory_root IS NOT NULL
    UNION ALL SELECT 'disk', id, name, root FROM disks
    UNION ALL SELECT 'snapshot', id, sandbox, root FROM snapshots
    UNION ALL SELECT 'named snapshot', snapshot, name, root FROM named_snapshots WHERE root IS NOT NULL
    UNION ALL SELECT 'memory', snapshot, name, memory_root FROM named_snapshots WHERE memory_root IS NOT NULL
    UNION ALL SELECT 'image', id, name, root FROM images
    UNION ALL SELECT 'origin', name, name, root FROM origins
    UNION ALL SELECT 'overlay', id, name, base_root FROM sandboxes WHERE base_root IS NOT NULL AND host IS NOT NULL
    UNION ALL SELECT 'overlay', id, name, base_root FROM disks WHERE base_root IS NOT NULL AND host IS NOT NULL
    UNION ALL SELECT 'overlay', subject, host, root FROM strays WHERE root IS NOT NULL AND (
        EXISTS (SELECT 1 FROM sandboxes WHERE id = subject AND expired_at IS NULL)
        OR EXISTS (SELECT 1 FROM disks WHERE id = subject))
";

/// A row that holds a root.
#[derive(Debug, Clone)]
pub struct Holder {
    pub kind: String,
    pub id: String,
    /// For a snapshot, the id of its sandbox or disk.
    pub name: String,
    pub(crate) root: Root,
}

impl Control {
    pub(crate) async fn holders(&self) -> Result<Vec<Holder>> {
        let rows: Vec<(String, String, String, String)> =
            sqlx::query_as(ROOTS).fetch_all(&self.database).await?;
        rows.into_iter()
            .map(|(kind, id, name, root)| Ok(Holder { kind, id, name, root: root.parse()? }))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::ROOTS;

    #[tokio::test]
    async fn every_table_with_a_root_is_in_the_statement() {
        let folder = tempfile::tempdir().unwrap();
        let pool = crate::database::open_sqlite(&folder.path().join("slipway.db")).await.unwrap();
        let with_roots = "SELECT t.name FROM sqlite_schema t, pragma_table_info(t.name) c \
                          WHERE t.type = 'table' AND c.name LIKE '%root'";
        let tables: Vec<String> = sqlx::query_scalar(with_roots).fetch_all(&pool).await.unwrap();
        assert!(tables.len() >= 4, "{tables:?}");
        let words: Vec<_> = ROOTS.split_whitespace().collect();
        for table in tables {
            assert!(words.windows(2).any(|pair| pair == ["FROM", &table]), "collection would miss {table}");
        }
    }
}
