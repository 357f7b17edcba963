//! PostgreSQL, listening on loopback only. It ends, and its folder goes, when this process does.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// Its input closes however this process ends. The server's defaults are ones that slipway must not rely on.
const KEEPER: &str = r#"exec >log 2>&1
"$0/initdb" -D data -U admin -A password --pwfile password -N -E UTF8 --locale C
"$0/postgres" -D data -h 127.0.0.1 -p "$1" -k '' -F -N 200 -B 32MB -c jit=off \
    -c default_transaction_isolation=serializable </dev/null &
cat; kill -QUIT $!; wait; rm -rf "$PWD""#;

static SERVER: LazyLock<Server> = LazyLock::new(Server::start);

struct Server {
    address: SocketAddr,
    password: String,
    programs: PathBuf,
    _keeper: Child,
}

/// Debian keeps them off the path.
fn programs() -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let packaged =
        versions.map(|version| version.path().join("bin")).filter(|bin| bin.join("initdb").exists());
    packaged.max().unwrap_or_else(|| crate::tool("initdb").with_file_name(""))
}

impl Server {
    fn start() -> Self {
        let folder = tempfile::Builder::new().prefix("slipway-postgres-").tempdir().unwrap().keep();
        let mut random = [0; 16];
        std::fs::File::open("/dev/urandom").unwrap().read_exact(&mut random).unwrap();
        let password = format!("{:032x}", u128::from_le_bytes(random));
        std::fs::write(folder.join("password"), &password).unwrap();
        let (address, programs) = (SocketAddr::from((Ipv4Addr::LOCALHOST, crate::free_port())), programs());
        let mut keeper = Command::new("setsid");
        keeper.args(["sh", "-c", KEEPER]).arg(&programs).arg(address.port().to_string());
        keeper.env_clear().env("PATH", "/usr/bin:/bin").current_dir(&folder);
        if rustix::process::getuid().is_root() {
            for path in [&folder, &folder.join("password")] {
                std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
            }
            keeper.uid(NOBODY).gid(NOBODY);
        }
        let keeper =
            keeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let server = Self { address, password, programs, _keeper: keeper };
        server.add_role(&folder);
        server
    }

    /// Tests connect as an ordinary role that owns its database, as a daemon should.
    fn add_role(&self, folder: &Path) {
        let deadline = Instant::now() + Duration::from_secs(180);
        let role = format!("CREATE ROLE slipway LOGIN CREATEDB PASSWORD '{}'", self.password);
        while std::net::TcpStream::connect(self.address).is_err()
            || !self.psql("admin", "postgres", &role).status.success()
        {
            let log = || std::fs::read_to_string(folder.join("log")).unwrap_or_default();
            assert!(Instant::now() < deadline, "PostgreSQL did not start:\n{}", log());
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn url(&self, user: &str, address: SocketAddr, database: &str) -> String {
        format!("postgres://{user}:{}@{address}/{database}", self.password)
    }

    fn psql(&self, user: &str, database: &str, statements: &str) -> Output {
        let mut psql = Command::new(self.programs.join("psql"));
        psql.env_clear().args(["-XAtq", "-c", statements, &self.url(user, self.address, database)]);
        // The server's default is one that a daemon must not rely on, and would fail beside a daemon's writes.
        psql.env("PGOPTIONS", r"-c default_transaction_isolation=read\ committed");
        psql.stdin(Stdio::null()).output().unwrap()
    }

    #[track_caller]
    fn sql(&self, database: &str, statements: &str) -> String {
        let output = self.psql("slipway", database, statements);
        assert!(output.status.success(), "{statements}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().into()
    }
}

/// An empty database on the server that this process shares.
pub struct TestDatabase {
    name: String,
}

impl TestDatabase {
    #[expect(clippy::new_without_default, reason = "it starts a server")]
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test_{}", NEXT.fetch_add(1, Ordering::Relaxed));
        SERVER.sql("postgres", &format!("CREATE DATABASE {name}"));
        Self { name }
    }

    pub fn address(&self) -> SocketAddr {
        SERVER.address
    }

    pub fn url(&self) -> String {
        self.url_via(self.address())
    }

    /// The URL through a relay that listens at `address`.
    pub fn url_via(&self, address: SocketAddr) -> String {
        SERVER.url("slipway", address, &self.name)
    }

    /// `SLIPWAY_DATABASE`.
    pub fn env(&self) -> Vec<(String, String)> {
        vec![("SLIPWAY_DATABASE".into(), self.url())]
    }

    /// Lets connections in, or else ends them all and refuses new ones.
    pub fn admit(&self, open: bool) {
        let name = &self.name;
        SERVER.sql("postgres", &format!("ALTER DATABASE {name} ALLOW_CONNECTIONS {open}"));
        let end = format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'");
        if !open {
            SERVER.sql("postgres", &end);
        }
    }

    /// Runs statements, and gives the rows a line each, with `|` between columns.
    #[track_caller]
    pub fn sql(&self, statements: &str) -> String {
        SERVER.sql(&self.name, statements)
    }
}
