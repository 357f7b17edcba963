//! The SQL catalog on SQLite and on PostgreSQL, against the one in memory.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use slipway_blockstore::{Bucket, Config, MemoryCatalog, Root, Store};
use sqlx::Executor;

use super::*;

/// A server of the test's own, which listens only on a socket in its folder.
struct Postgres(tempfile::TempDir);

impl Postgres {
    fn pg_ctl(&self, arguments: &[&str]) -> std::process::Output {
        const NOBODY: u32 = 65534;
        let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let packaged =
            versions.map(|version| version.path().join("bin/pg_ctl")).filter(|path| path.exists()).max();
        let mut command = Command::new(packaged.unwrap_or(PathBuf::from("pg_ctl")));
        // PostgreSQL refuses to run as root.
        if rustix::process::getuid().is_root() {
            std::os::unix::fs::chown(self.0.path(), Some(NOBODY), Some(NOBODY)).unwrap();
            command.uid(NOBODY).gid(NOBODY);
        }
        let output =
            command.current_dir(self.0.path()).args(["-D", "data", "-t", "300"]).args(arguments).output();
        output.expect("this test needs PostgreSQL's pg_ctl")
    }

    async fn start() -> (Self, AnyPool) {
        let server = Self(tempfile::tempdir().unwrap());
        let folder = server.0.path().display();
        let options = format!("-h '' -k {folder} -F");
        for arguments in [&["init", "-o", "-U test -A trust -N"][..], &["start", "-l", "log", "-o", &options]]
        {
            let output = server.pg_ctl(arguments);
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        sqlx::any::install_default_drivers();
        let pool =
            AnyPool::connect(&format!("postgres://test@localhost/postgres?host={folder}")).await.unwrap();
        pool.execute(include_str!("../../migrations/packs.sql")).await.unwrap();
        (server, pool)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.pg_ctl(&["stop", "-m", "immediate"]);
    }
}

/// Makes one call, which depends only on `step` and on what the catalog lists, and describes all that follows.
async fn call(catalog: &dyn Catalog, step: u64) -> Result<String, BoxError> {
    let random = *blake3::hash(&step.to_le_bytes()).as_bytes();
    let domain = |number: u8| [Domain::PUBLIC, Domain::named("one")][usize::from(number % 2)];
    let pack = |number: u8| {
        let id = format!("{:032x}", number % 6).parse().unwrap();
        PackInfo { id, domain: domain(number), generation: step % 3, bytes: step << 33, blocks: 16384 }
    };
    let (one, other) = (pack(random[1] % 6), pack(random[1] % 6 + 1));
    let (save, host) = (|step: u64| SaveId(i64::MIN + step as i64), HostId(i64::from(random[2] % 3) - 1));
    let known = catalog.packs(None).await?.into_iter().find(|listed| listed.info.id == one.id);
    let stamp = known.map_or(0, |listed| listed.stamp) + u64::from(random[3].is_multiple_of(4));
    let mut pinned = Vec::new();
    match random[0] % 12 {
        0..3 => pinned = catalog.pin(save(step), host, &[one], &[other.id]).await?,
        3 => catalog.release(save(step.saturating_sub(2))).await?,
        4 => catalog.release_host(host).await?,
        5 => catalog.expire(Duration::from_secs(u64::from(random[3] % 2) * 3600)).await?,
        6 => return Ok(catalog.condemn(one.id, stamp).await?.to_string()),
        7 => return Ok(catalog.switch(one, stamp).await?.to_string()),
        8 => return Ok(catalog.next_generation(step / 2).await?.to_string()),
        9 => return catalog.identity(&step.to_string()).await,
        _ => catalog.remove(one.id, one.generation).await?,
    }
    let (mut all, mut some) = (catalog.packs(None).await?, catalog.packs(Some(one.domain)).await?);
    [&mut all, &mut some].into_iter().for_each(|packs| packs.sort_by_key(|listed| listed.info.id));
    pinned.sort_by_key(|info| info.id);
    Ok(format!("{:?}", (pinned, all, some, catalog.pack(one.id).await?)))
}

async fn a_save_commits_only_with_all_its_pins(pool: &AnyPool, folder: &Path) {
    let mut config = Config::new(folder.join("store"), Bucket::folder(&folder.join("bucket")).unwrap());
    (config.reserve_bytes, config.save_limit) = (0, Duration::ZERO);
    let store = Store::open(config, Arc::new(SqlCatalog::new(pool.clone()))).await.unwrap();
    for collected in [false, true] {
        let mut writer = store.writer(Domain::named("one"), Root::empty(4096).unwrap());
        writer.write(0, vec![7; 4096].into()).await.unwrap();
        let stored = writer.finish().await.unwrap();
        if collected {
            assert_eq!(store.collect(true, async { Ok(Vec::new()) }).await.unwrap().deleted_packs, 2);
        }
        let mut transaction = pool.begin().await.unwrap();
        assert_eq!(commit(&mut transaction, &stored.ticket).await.is_err(), collected);
        transaction.commit().await.unwrap();
    }
}

async fn conforms(pool: AnyPool, folder: &Path) {
    let (catalog, model) = (SqlCatalog::new(pool.clone()), MemoryCatalog::default());
    a_save_commits_only_with_all_its_pins(&pool, folder).await;
    model.identity(&catalog.identity("").await.unwrap()).await.unwrap();
    for step in 0..200 {
        assert_eq!(call(&catalog, step).await.unwrap(), call(&model, step).await.unwrap(), "step {step}");
    }
    // Of a save and a collector that race for a pack, exactly one gets it.
    for race in 100..120 {
        let id = format!("{race:032x}").parse().unwrap();
        let info = PackInfo { id, domain: Domain::PUBLIC, generation: 0, bytes: 1, blocks: 1 };
        catalog.pin(SaveId(race), HostId(0), &[info], &[]).await.unwrap();
        let ids = [id];
        let (pinned, condemned) =
            tokio::join!(catalog.pin(SaveId(-race), HostId(0), &[], &ids), catalog.condemn(id, 1));
        assert_eq!(pinned.unwrap().is_empty(), condemned.unwrap());
    }
}

#[tokio::test]
async fn the_catalog_is_right_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    conforms(crate::database::open_sqlite(&folder.path().join("slipway.db")).await.unwrap(), folder.path())
        .await;
}

#[tokio::test]
async fn the_catalog_is_right_on_postgresql() {
    let (_server, pool) = Postgres::start().await;
    conforms(pool, tempfile::tempdir().unwrap().path()).await;
}
