//! A team's real sandbox from its start to its end: who may use it, what it costs, and what a webhook hears.
//! Its home is on PostgreSQL.

use std::io::Read;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use serde_json::{Value, json};
use slipway_rig::{Receiver, TestDatabase};

use super::{User, each};
use crate::assert_contains;
use crate::harness::{Host, eventually};

fn seconds_run(user: &User) -> f64 {
    user.json(&["usage"])["usage"][0]["runningSeconds"].as_f64().unwrap()
}

#[test]
fn a_teams_sandbox_is_shared_metered_announced_and_stopped_when_the_money_ends() {
    let (receiver, unopened) = (Receiver::start(503), Receiver::start(200));
    let settings = format!(
        "spares = 0\n[network]\nopen = [\"127.0.0.1:{}\"]\n[billing]\nseconds_per_dollar = 1\nplans.one = {{ running = 1 }}",
        receiver.port
    );
    let host = Host::with_env(&settings, &[("SLIPWAY_DATABASE", &TestDatabase::new().url())]);
    let (ada, bob) = (User::new(&host, "ada"), User::new(&host, "bob"));
    host.ok(&["org", "create", "acme"]);
    host.ok(&["org", "wallet", "acme", "--balance", "10000"]);
    for (login, user) in [("ada", &ada), ("bob", &bob)] {
        host.ok(&["org", "add", "acme", login]);
        user.ok(&["org", "switch", "acme"]);
    }
    let hook = ada.json(&["webhook", "create", &format!("http://127.0.0.1:{}/hook", receiver.port)]);
    assert_contains!(
        ada.fails(&["webhook", "create", &format!("https://127.0.0.1:{}/", unopened.port)]),
        "has not opened"
    );
    ada.ok(&["webhook", "create", &format!("http://localhost:{}/", unopened.port), "--event", "ready"]);

    let id = ada.minimal(&["--name", "=cost", "--private"]);
    let (ready, path) = (Instant::now(), format!("/sandboxes/{id}"));
    let refused = receiver.wait_for("sandbox.ready", 503);

    // The guest outlives the daemon, and so do the meter and the queue.
    let before = (seconds_run(&ada), Instant::now());
    host.kill_daemon();
    receiver.status.store(200, Ordering::SeqCst);
    std::thread::sleep(Duration::from_secs(3));
    host.ok(&["daemon", "start"]);
    let at_least = before.0 + before.1.elapsed().as_secs_f64();
    assert!(seconds_run(&ada) >= at_least - 0.5 && at_least >= ready.elapsed().as_secs_f64() - 30.0);
    let taken = receiver.wait_for("sandbox.ready", 200);
    assert_eq!(taken.body, refused.body);
    assert_ne!(taken.headers["x-ascii-attempt"], "1");
    let signed = format!(
        "{}.{}.{}",
        taken.headers["x-ascii-delivery"], taken.headers["x-ascii-timestamp"], taken.body
    );
    let key = hmac::Key::new(hmac::HMAC_SHA256, hook["secret"].as_str().unwrap().as_bytes());
    assert_eq!(
        taken.headers["x-ascii-signature"],
        format!("v1={}", hex::encode(hmac::sign(&key, signed.as_bytes())))
    );
    let data =
        json!({"sandbox": {"id": id, "name": "=cost"}, "previousState": "provisioning", "state": "ready"});
    assert_eq!(serde_json::from_str::<Value>(&taken.body).unwrap()["data"], data);
    eventually("the refusal is noted", || {
        ada.json(&["webhook", "ls"])[1]["lastError"].to_string().contains("has not opened")
    });
    assert!(unopened.heard().is_empty());

    // A teammate sees a private sandbox, and uses it once it is shared, under any wallet.
    assert_eq!(each(&bob.get("/sandboxes")["sandboxes"], "access"), json!(["view"]));
    for name in [&id, "=cost"] {
        assert_contains!(bob.fails(&["exec", name, "--", "true"]), "is private: ada can share it");
    }
    ada.ok(&["org", "share", &id]);
    bob.ok(&["org", "switch", "personal"]);
    bob.ok(&["exec", &id, "--", "sh", "-c", "echo kept >note; sync"]);
    assert_contains!(bob.fails(&["delete", &id, "--yes"]), "only ada or an owner");
    bob.is_refused("POST", &format!("{path}/unshare"), Value::Null, 403, "forbidden");
    let mut open = host.command(&["exec", &id, "--", "sh", "-c", "echo up; sleep 600"]);
    let mut open =
        open.env("SLIPWAY_TOKEN", &bob.token).stdout(std::process::Stdio::piped()).spawn().unwrap();
    open.stdout.as_mut().unwrap().read_exact(&mut [0; 3]).unwrap();
    ada.ok(&["org", "unshare", &id]);
    assert_eq!(open.wait().unwrap().code(), Some(125));
    let bound = ada.key(&["--sandbox", &id]);
    bound.ok(&["exec", &id, "--", "true"]);
    assert_contains!(bound.fails(&["fork", &id]), "only on the sandboxes that it names");
    let builder = ada.key(&["--preset", "ci"]);
    assert_contains!(builder.fails(&["delete", &id, "--yes"]), "did not create");

    // A machine that is lost while no daemon watches is not paid for through the outage.
    let vmms = host.holders(&format!("consoles/{id}*"));
    let before = (Instant::now(), seconds_run(&ada));
    host.kill_daemon();
    eventually("no daemon is left", || host.holders("control.lock").is_empty());
    let at_most = before.1 + before.0.elapsed().as_secs_f64();
    host.on_machine(&format!("kill -9 {}", vmms[0]));
    std::thread::sleep(Duration::from_secs(4));
    let metered = seconds_run(&ada);
    assert!(metered <= at_most + 0.5 && metered > before.1 - 15.0, "{metered} against {at_most}");
    receiver.wait_for("sandbox.error", 200);

    // It is small, so a dollar buys it two seconds.
    host.ok(&["org", "wallet", "acme", "--balance", "3"]);
    ada.ok(&["resume", &id]);
    receiver.wait_for("sandbox.archived", 200);
    assert_eq!(ada.get(&path)["sandbox"]["stop"]["reason"], "its wallet was empty");
    ada.is_refused("POST", &format!("{path}/resume"), Value::Null, 402, "wallet_empty");
    ada.is_refused("POST", &format!("{path}/fork"), Value::Null, 402, "wallet_empty");
    let (balance, total) =
        (ada.get("/limits")["wallet"]["balanceDollars"].as_f64().unwrap(), seconds_run(&ada));
    assert!(
        balance <= 0.0 && (3.0 - balance - (total - metered) / 2.0).abs() < 0.1,
        "{balance} after {total} - {metered}"
    );
    let usage = ada.get(&format!("{path}/usage"));
    assert!(
        (usage["seconds"].as_f64().unwrap() - total / 2.0).abs() <= 0.51 && usage["running"] == false,
        "{usage}"
    );

    // That leaves one seat.
    for login in ["bob", "operator"] {
        host.ok(&["org", "remove", "acme", login]);
    }
    host.ok(&["org", "wallet", "acme", "--plan", "one", "--credit", "10000"]);
    ada.ok(&["resume", &id]);
    assert_eq!(ada.ok(&["exec", &id, "--", "cat", "note"]), "kept");
    ada.is_refused("POST", &format!("{path}/fork"), Value::Null, 429, "limit_reached");
    receiver.wait_for("sandbox.hydrated", 200);
    ada.ok(&["delete", &id, "--yes"]);
    assert_contains!(host.ok(&["usage", "--all", "--csv"]), format!("\nacme,ada,{id},'=cost,small,"));
    assert_eq!(bob.json(&["usage"])["usage"], json!([]));
}
