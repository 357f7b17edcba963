//! What an operator sees of a daemon: metrics, health checks, the log and `doctor`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use slipway_rig::{Fault, TestBucket, TestDatabase};

use crate::assert_contains;
use crate::bucket::storage_on;
use crate::disks::{MIB, Served};
use crate::harness::{Host, eventually, noise, text};

/// The status and the body of a GET, with this token or none.
fn get(host: &Host, path: &str, token: Option<&str>) -> (u16, String) {
    let (client, request) = host.api("GET", path).build_split();
    let mut request = request.unwrap();
    request.headers_mut().clear();
    if let Some(token) = token {
        request.headers_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    let reply = client.execute(request).unwrap();
    (reply.status().as_u16(), reply.text().unwrap())
}

#[track_caller]
fn metric(host: &Host, series: &str) -> f64 {
    let all = host.api("GET", "/daemon/metrics").send().unwrap().text().unwrap();
    let value = all.lines().find_map(|line| line.strip_prefix(&format!("slipway_{series} ")));
    value.unwrap_or_else(|| panic!("no {series} in:\n{all}")).parse().unwrap()
}

/// What `doctor` says of one thing.
#[track_caller]
fn diagnosis(host: &Host, name: &str) -> String {
    let checks: Vec<Value> = serde_json::from_slice(&host.run(&["doctor", "--json"]).stdout).unwrap();
    let check = checks.iter().find(|check| check["name"] == name).unwrap_or_else(|| panic!("{checks:#?}"));
    ["status", "detail", "remedy"].map(|part| check[part].as_str().unwrap_or_default()).join(" | ")
}

#[test]
fn metrics_and_health_follow_unsaved_writes_an_outage_and_the_cache() {
    const OLDEST: &str = "oldest_unsaved_write_seconds";
    let bucket = TestBucket::new();
    let host = storage_on(&bucket, "save_every = '1h'");
    host.ok(&["disk", "create", "watched", "8M"]);
    let served = Served::start(&host, "watched");
    let (mut client, data) = (served.client(), noise("watched", MIB));
    assert_eq!(metric(&host, OLDEST), 0.0);
    assert_eq!(get(&host, "/health", None).0, 200);

    let began = Instant::now();
    client.write(0, &data).and_then(|()| client.flush()).unwrap();
    eventually("the write is counted", || metric(&host, OLDEST) > 0.0);
    let counted = Instant::now();
    std::thread::sleep(Duration::from_millis(50));
    client.write(MIB, &[1; 4096]).unwrap();
    let (least, age) = (counted.elapsed(), metric(&host, OLDEST));
    assert!((least.as_secs_f64()..began.elapsed().as_secs_f64()).contains(&age), "{age}");

    assert_eq!(metric(&host, "bucket_errors_total{operation=\"head\"}"), 0.0);
    bucket.proxy.inject(|_| Some(Fault::SlowDown));
    eventually("the outage shows", || get(&host, "/health", None).0 == 503);
    let public: Value = serde_json::from_str(&get(&host, "/health", None).1).unwrap();
    assert!(
        public["checks"].as_array().unwrap().contains(&json!({"name": "bucket", "ok": false})),
        "{public}"
    );
    assert_contains!(host.api("GET", "/daemon/health").send().unwrap().text().unwrap(), "\"problem\"");
    assert_eq!([get(&host, "/health/ready", None).0, get(&host, "/health/live", None).0], [200, 200]);
    assert!(!host.run(&["disk", "snapshot", "watched"]).status.success());
    assert!(metric(&host, "bucket_errors_total{operation=\"head\"}") > 0.0);
    assert!(metric(&host, OLDEST) > age);

    bucket.proxy.mend();
    host.ok(&["disk", "snapshot", "watched"]);
    eventually("nothing is unsaved", || metric(&host, OLDEST) == 0.0);
    eventually("the outage is over", || metric(&host, "healthy{check=\"bucket\"}") == 1.0);

    host.ok(&["store", "evict"]);
    let counts = || ["read", "miss"].map(|kind| metric(&host, &format!("cache_{kind}_bytes_total")) as usize);
    // An open file may serve a read or two before its disk hears of the eviction.
    let mut reads = 0;
    eventually("a read misses", || {
        reads += 1;
        assert!(client.read(0, MIB).unwrap() == data);
        counts()[1] > 0
    });
    let missed = counts()[1];
    assert!(client.read(0, MIB).unwrap() == data);
    served.stop();
    assert_eq!(counts(), [(reads + 1) * MIB, missed]);
    assert!(missed <= MIB);
}

#[test]
fn a_key_for_monitoring_can_do_nothing_else_and_only_an_operator_has_one() {
    let host = Host::storage("");
    let monitor = host.ok(&["token", "create", "--action", "monitor"]);
    host.ok(&["account", "create", "other"]);
    let other = host.ok(&["token", "create", "--account", "other", "--action", "monitor"]);
    for path in ["/daemon/metrics", "/daemon/health"] {
        let statuses = [None, Some(&*other), Some(&*monitor)].map(|token| get(&host, path, token).0);
        assert_eq!(statuses, [401, 403, 200]);
    }
    assert_eq!(get(&host, "/sandboxes", Some(&monitor)).0, 403);

    // What a caller makes up never becomes a series.
    host.api("INVENTED", "/sandboxes").send().unwrap();
    host.api("GET", "/invented").send().unwrap();
    host.api("GET", "/sandboxes/invented").send().unwrap();
    let all = get(&host, "/daemon/metrics", Some(&monitor)).1;
    assert!(!all.to_lowercase().contains("invented"), "{all}");
    assert_eq!(
        metric(&host, "http_requests_total{route=\"GET /sandboxes/{sandboxId}\",status=\"404\"}"),
        1.0
    );

    let rules = include_str!("../../packaging/alerts.yml");
    let named = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in named.filter(|word| word.starts_with("slipway_")) {
        assert_contains!(all, format!("\n{name}"));
    }
}

#[test]
fn each_line_of_a_json_log_is_an_object_and_names_its_request() {
    let host = Host::with_env("", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_LOG_FORMAT", "json")]);
    let reply = host.api("POST", "/disks").json(&json!({"name": "logged", "sizeBytes": MIB})).send().unwrap();
    let (id, status) = (reply.headers()["x-request-id"].to_str().unwrap(), reply.status().as_u16());
    let log = std::fs::read_to_string(host.home.join("daemon.log")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let line = lines.iter().rfind(|line| line["span"]["id"] == id).unwrap_or_else(|| panic!("{log}"));
    assert_eq!(json!([line["span"]["path"], line["status"]]), json!(["/api/v1/disks", status]));
    assert!(!log.contains(std::fs::read_to_string(host.home.join("token")).unwrap().trim()));
}

#[test]
fn doctor_tries_the_bucket_and_says_how_to_mend_it() {
    let bucket = TestBucket::new();
    let host = storage_on(&bucket, "");
    host.ok(&["store", "key", "export"]);
    assert_contains!(diagnosis(&host, "bucket"), "ok | s3://");
    assert!(bucket.list("probes").is_empty());

    bucket.proxy.inject(|request| (request.method == "PUT").then_some(Fault::SlowDown));
    let found = diagnosis(&host, "bucket");
    assert!(found.starts_with("failed | ") && found.contains("writing") && found.contains("AWS_"), "{found}");

    let host = Host::with_env("", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_BUCKET", "/dev/null/bucket")]);
    let output = host.run(&["doctor"]);
    assert_eq!(output.status.code(), Some(1));
    assert_contains!(text(&output.stdout), "SLIPWAY_BUCKET");
}

#[test]
fn doctor_finds_a_damaged_database() {
    let host = Host::storage("");
    host.ok(&["disk", "create", "kept", "1M"]);
    assert_contains!(diagnosis(&host, "daemon"), "ok | running");
    host.ok(&["daemon", "stop"]);
    assert_contains!(diagnosis(&host, "database"), "ok | SQLite");

    let file = host.home.join("slipway.db");
    let mut bytes = std::fs::read(&file).unwrap();
    bytes[8192..].fill(0x55);
    std::fs::write(&file, bytes).unwrap();
    let found = diagnosis(&host, "database");
    assert!(found.starts_with("failed | ") && found.contains("slipway store restore --replace"), "{found}");
    host.ok(&["store", "restore", "--replace"]);
    assert_contains!(diagnosis(&host, "database"), "ok | SQLite");
    assert_contains!(host.ok(&["disk", "ls"]), "kept");
}

#[test]
fn a_database_that_is_away_shows_in_doctor_readiness_and_the_metrics() {
    let database = TestDatabase::new();
    let host = Host::with_env("", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_DATABASE", &database.url())]);
    assert_contains!(diagnosis(&host, "database"), "ok | PostgreSQL 1");
    let monitor = host.ok(&["token", "create", "--action", "monitor"]);
    // A daemon forgets the keys that it trusts when it begins to listen for news.
    let renewed = "SELECT COUNT(*) FROM hosts WHERE seen_at > joined_at + lease / 8";
    eventually("its lease has been renewed", || database.sql(renewed) == "1");
    let healthy = || get(&host, "/daemon/metrics", Some(&monitor)).1;
    assert_contains!(healthy(), "slipway_healthy{check=\"database\"} 1");
    let trusted = Instant::now();

    database.admit(false);
    eventually("it is not ready", || get(&host, "/health/ready", None).0 == 503);
    // Other keys are forgotten after ten seconds.
    std::thread::sleep(Duration::from_secs(11).saturating_sub(trusted.elapsed()));
    assert_contains!(healthy(), "slipway_healthy{check=\"database\"} 0");
    let found = diagnosis(&host, "database");
    assert!(found.starts_with("failed | ") && found.contains("SLIPWAY_DATABASE"), "{found}");

    database.admit(true);
    eventually("it is ready", || get(&host, "/health/ready", None).0 == 200);
}
