//! What a second host costs a command and a resume, and what sandboxes ask of the database and the bucket.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{BINARY, Sandbox, eventually};
use crate::site::{Member, Site};

type Case = fn(&Fleet);

const CASES: [(&str, Case); 3] = [("command", command), ("resume", resume), ("load", load)];
const COMMANDS: usize = 100;
const RESUMES: usize = 12;

/// `a` and `b` run guests, and `gateway` only serves the API, natively.
struct Fleet {
    a: Api,
    b: Api,
    gateway: Api,
    site: Site,
}

/// A host, and a connection to it that is kept open.
struct Api {
    member: Member,
    client: reqwest::blocking::Client,
    connection: Value,
}

impl Api {
    fn start(site: &Site, other: &[(&str, &str)]) -> Self {
        let mut member = site.home("", other);
        let binary = std::env::var("SLIPWAY_BENCH_BINARY").unwrap_or(BINARY.into());
        assert!(
            member.program(binary, &["daemon", "start"]).output().unwrap().status.success(),
            "{}",
            member.log()
        );
        member.id = member.json(&["daemon", "status"])["host"].as_str().unwrap().into();
        let client = reqwest::blocking::Client::builder().tls_certs_only([]).no_proxy().timeout(None);
        Self { connection: member.json(&["connect"]), client: client.build().unwrap(), member }
    }

    fn post(&self, sandbox: &Sandbox, verb: &str, body: Value) -> Duration {
        let url =
            format!("{}/sandboxes/{}/{verb}", self.connection["BOAT_API_BASE"].as_str().unwrap(), sandbox.id);
        let request = self.client.post(url).bearer_auth(self.connection["BOAT_API_KEY"].as_str().unwrap());
        let began = Instant::now();
        request.json(&body).send().unwrap().error_for_status().unwrap().bytes().unwrap();
        began.elapsed()
    }

    fn run_true(&self, sandbox: &Sandbox) -> Duration {
        self.post(sandbox, "commands", json!({ "command": "true" }))
    }

    /// Until it has nothing to do in the background.
    fn settle(&self) {
        eventually("it has its spares", || self.member.json(&["daemon", "status"])["spareMachines"] != 0);
        sleep(Duration::from_secs(2));
    }
}

impl Fleet {
    fn all(&self) -> [&Member; 3] {
        [&self.a, &self.b, &self.gateway].map(|host| &host.member)
    }

    /// Has starts go to one host.
    fn open_only(&self, host: &Api) {
        let id = &host.member.id;
        self.site
            .database
            .sql(&format!("UPDATE hosts SET draining = CASE WHEN id = '{id}' THEN 0 ELSE 1 END"));
        self.all().iter().for_each(|member| drop(member.ok(&["hosts"])));
    }

    fn sandbox(&self) -> Sandbox<'_> {
        self.open_only(&self.a);
        self.a.member.minimal()
    }

    /// Prints what all hosts asked for during `work`, divided by `times` and beyond what `idle` ones ask a second.
    fn count(&self, what: &str, times: f64, idle: f64, work: impl FnOnce()) -> f64 {
        self.all().iter().for_each(|member| drop((member.cable.take_count(), member.proxy.take())));
        let began = Instant::now();
        work();
        let seconds = began.elapsed().as_secs_f64();
        let statements = self.all().iter().map(|member| member.cable.take_count()).sum::<u64>() as f64;
        let (mut requests, mut uploaded) = (BTreeMap::<String, f64>::new(), 0.0);
        for exchange in self.all().iter().flat_map(|member| member.proxy.take()) {
            *requests.entry(exchange.request.method).or_default() += 1.0 / times;
            uploaded += exchange.uploaded as f64 / 1024.0 / times;
        }
        let each = (statements - idle * seconds) / times;
        println!("{what}: {each:.1} statements, bucket requests {requests:.1?}, {uploaded:.0} KiB uploaded");
        statements / seconds
    }
}

pub(crate) fn run(asked: &[&str]) {
    let names = CASES.map(|(name, _)| name);
    assert!(asked.iter().all(|name| names.contains(name)), "the cases are {names:?}");
    let site = Site::new();
    let (a, b) = (Api::start(&site, &[]), Api::start(&site, &[]));
    let fleet = Fleet { a, b, gateway: Api::start(&site, &[("SLIPWAY_HYPERVISOR", "none")]), site };
    println!("hypervisor: {}", fleet.a.member.json(&["daemon", "status"])["hypervisor"]);
    for (name, case) in CASES.iter().filter(|(name, _)| asked.is_empty() || asked.contains(name)) {
        println!("\n{name}");
        case(&fleet);
    }
}

/// Prints each median, and its ratio to the first.
fn compare<const N: usize>(target: f64, rows: [(&str, Vec<Duration>); N]) {
    let mut first = None;
    for (name, mut times) in rows {
        times.sort();
        let [low, median, high] =
            [1, 2, 3].map(|quarter| times[times.len() * quarter / 4].as_secs_f64() * 1e3);
        let ratio = median / *first.get_or_insert(median);
        println!("{name}: {median:.1} ms (quartiles {low:.1} and {high:.1}), {ratio:.2}x (target {target}x)");
    }
}

fn command(fleet: &Fleet) {
    let sandbox = fleet.sandbox();
    let ways =
        [("on its host", &fleet.a), ("through the other", &fleet.b), ("through the gateway", &fleet.gateway)];
    // Emulation translates code as it first runs.
    (0..20).flat_map(|_| ways).for_each(|(_, host)| _ = host.run_true(&sandbox));
    fleet.a.settle();
    let mut times = ways.map(|(name, _)| (name, Vec::new()));
    for turn in 0..COMMANDS * ways.len() {
        let way = (turn + turn / ways.len()) % ways.len();
        times[way].1.push(ways[way].1.run_true(&sandbox));
    }
    compare(1.2, times);
}

/// Each host has run the sandbox before, so it has all of its blocks but those of the last two stops.
fn resume(fleet: &Fleet) {
    let sandbox = fleet.sandbox();
    let mut times = [("on the same host", Vec::new()), ("on another host", Vec::new())];
    for turn in 0..2 * (2 + RESUMES) {
        let (host, has_moved) = (if turn % 4 < 2 { &fleet.b } else { &fleet.a }, turn % 2 == 0);
        sandbox.sh("head -c 64K /dev/urandom > data");
        sandbox.verb("wait", &["--for", "hydrated"]);
        sandbox.stop();
        fleet.open_only(host);
        if turn > 0 {
            host.settle();
        }
        let took = host.post(&sandbox, "resume", json!({})) + host.run_true(&sandbox);
        assert_eq!(sandbox.info()["host"], host.member.id);
        times[usize::from(has_moved)].1.extend((turn >= 4).then_some(took));
    }
    compare(1.3, times);
}

fn load(fleet: &Fleet) {
    const MINUTE: Duration = Duration::from_secs(60);
    /// For what is written behind a request's back.
    const AFTERMATH: Duration = Duration::from_secs(8);
    let sandbox = fleet.sandbox();
    // The start's own writes have to be saved first.
    sandbox.root("sync");
    sleep(MINUTE + AFTERMATH);
    fleet.a.member.ok(&["store", "gc"]);
    sleep(AFTERMATH);
    let idle =
        fleet.count("a host-hour, with an idle sandbox on one of three", 3.0 / 60.0, 0.0, || sleep(MINUTE));

    let write = "while sleep 10; do head -c 256K /dev/urandom >> log; sync; done";
    sandbox.verb("exec", &["--detach", "--", "bash", "-c", write]);
    sleep(MINUTE / 2);
    fleet.count("a sandbox-hour, writing all the time", 3.0 / 60.0, idle, || sleep(3 * MINUTE));
    sandbox.stop();
    sandbox.resume();
    sleep(AFTERMATH);

    let once = |what: &str, work: &dyn Fn()| {
        fleet.count(what, 1.0, idle, || {
            work();
            sleep(AFTERMATH);
        })
    };
    once("a command through another host", &|| _ = fleet.b.run_true(&sandbox));
    once("a stop", &|| sandbox.stop());
    once("a resume", &|| sandbox.resume());
    once("a create and a delete", &|| drop(fleet.a.member.minimal()));
    let packs = fleet.site.database.sql("SELECT COUNT(*) FROM packs");
    once(&format!("a collection of {packs} packs"), &|| drop(fleet.a.member.ok(&["store", "gc"])));
}
