//! Hosts that share a real database and a real bucket, each by a way of its own that can be cut.

use std::ops::Deref;

use serde_json::Value;
use slipway_rig::{Cable, Proxy, TestBucket, TestDatabase};

use crate::harness::{Host, eventually};

pub(crate) struct Site {
    pub(crate) database: TestDatabase,
    pub(crate) bucket: TestBucket,
    key: tempfile::NamedTempFile,
}

pub(crate) struct Member {
    // First, since its daemon needs the other two in order to stop.
    host: Host,
    pub(crate) cable: Cable,
    pub(crate) proxy: Proxy,
    pub(crate) id: String,
}

impl Site {
    pub(crate) fn new() -> Self {
        let key = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::fs::write(&key, "5a".repeat(32)).unwrap();
        Self { database: TestDatabase::new(), bucket: TestBucket::new(), key }
    }

    /// A home with the fleet's settings, but for `other`. Its daemon has not started.
    pub(crate) fn home(&self, settings: &str, other: &[(&str, &str)]) -> Member {
        let (cable, proxy) = (Cable::to(self.database.address()), Proxy::start(self.bucket.server.address));
        let (bucket, database, endpoint) =
            (self.bucket.env(), self.database.url_via(cable.address), proxy.url());
        let own = [
            ("SLIPWAY_DATABASE", database.as_str()),
            ("SLIPWAY_KEY_FILE", self.key.path().to_str().unwrap()),
            ("AWS_ENDPOINT_URL", &endpoint),
        ];
        let env = bucket.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain(own);
        let host = Host::with_env(settings, &env.chain(other.iter().copied()).collect::<Vec<_>>());
        Member { host, cable, proxy, id: String::new() }
    }

    pub(crate) fn join(&self, settings: &str, other: &[(&str, &str)]) -> Member {
        let mut member = self.home(settings, other);
        member.id = member.json(&["daemon", "start"])["host"].as_str().unwrap().into();
        member
    }

    /// A host that runs natively, and no guests.
    pub(crate) fn storage(&self, settings: &str) -> Member {
        self.join(settings, &[("SLIPWAY_HYPERVISOR", "none")])
    }
}

impl Member {
    /// Another host's row, as this one sees it.
    pub(crate) fn sees(&self, other: &Member) -> Value {
        let hosts = self.json(&["hosts"]);
        hosts.as_array().unwrap().iter().find(|host| host["id"] == other.id).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn until_sees(&self, other: &Member, state: &str) {
        eventually(&format!("{} is {state}", other.id), || self.sees(other)["state"] == state);
    }

    /// Kills its daemon and its guests. The next verb on it starts it again.
    pub(crate) fn crash(&self) {
        self.kill_daemon();
        eventually("nothing of it runs", || {
            let left = self.holders("consoles/*");
            left.iter().for_each(|pid| drop(self.on_machine(&format!("kill -9 {pid}; true"))));
            left.is_empty()
        });
    }
}

impl Deref for Member {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.cable.mend();
        self.proxy.mend();
        if std::thread::panicking() {
            eprintln!("log of {}:\n{}", self.id, self.log());
        }
    }
}
