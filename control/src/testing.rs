//! Daemons within a test's own process, on either database. They run no machines.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use slipway_rig::TestDatabase;

use crate::database::Dialect;
use crate::lifecycle::{commit_new, describe};
use crate::{Caller, Config, Control, Home, Hypervisor, NewSandbox, Result, Sandbox, SandboxType};

/// Makes two tests of each `async fn name(site: Site)`: `name::sqlite` and `name::postgresql`.
macro_rules! on_both {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use $crate::database::Dialect;
            use $crate::testing::Site;

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn sqlite() {
                Site::run(Dialect::Sqlite, super::$name).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn postgresql() {
                Site::run(Dialect::Postgres, super::$name).await;
            }
        }
    )+};
}
pub(crate) use on_both;

/// A database, a bucket and a key, for any number of homes.
pub(crate) struct Site {
    pub(crate) folder: tempfile::TempDir,
    pub(crate) postgres: Option<TestDatabase>,
    homes: AtomicU32,
}

impl Site {
    pub(crate) fn new(dialect: Dialect) -> Self {
        let postgres = (dialect == Dialect::Postgres).then(TestDatabase::new);
        Self { folder: tempfile::tempdir().unwrap(), postgres, homes: AtomicU32::new(0) }
    }

    pub(crate) async fn run(dialect: Dialect, test: impl AsyncFnOnce(Self)) {
        let test = tokio::time::timeout(std::time::Duration::from_secs(300), test(Self::new(dialect)));
        test.await.expect("it hung");
    }

    /// For a new home, with this `config.toml`.
    pub(crate) fn config(&self, settings: &str) -> Config {
        let path = |name: &str| self.folder.path().join(name);
        let home = Home::at(&path(&format!("home-{}", self.homes.fetch_add(1, Ordering::Relaxed)))).unwrap();
        home.create().unwrap();
        Config {
            home,
            cache: path("cache"),
            hypervisor: Hypervisor::None,
            bucket: path("bucket").display().to_string(),
            database: self.postgres.as_ref().map(|database| database.url().parse().unwrap()),
            key_file: path("key"),
            settings: toml::from_str(&format!("disk_reserve = '1M'\n{settings}")).unwrap(),
        }
    }

    pub(crate) async fn database(&self) -> sqlx::AnyPool {
        crate::database::open(&self.config("")).await.unwrap()
    }

    /// Two daemons on PostgreSQL. On SQLite there can be one, which is given twice.
    pub(crate) async fn pair(&self, settings: &str) -> [Arc<Control>; 2] {
        let first = Control::open(self.config(settings)).await.unwrap();
        match self.postgres {
            Some(_) => [first, Control::open(self.config(settings)).await.unwrap()],
            None => [first.clone(), first],
        }
    }
}

impl Control {
    pub(crate) async fn operator(&self) -> Caller {
        self.authenticate(std::fs::read_to_string(self.config.home.token()).unwrap().trim()).await.unwrap()
    }

    /// Commits a create, for a host that is not there to start it.
    pub(crate) async fn create_elsewhere(
        self: &Arc<Self>,
        caller: &Caller,
        new: NewSandbox,
    ) -> Result<Sandbox> {
        let mut sandbox = Sandbox::new(&caller.account, "elsewhere", "minimal", SandboxType::Small.size());
        describe(&mut sandbox, &new)?;
        commit_new(self.add(caller, sandbox).await?, &new).await
    }
}
