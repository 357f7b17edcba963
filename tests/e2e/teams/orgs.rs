//! Organizations, seats and wallets, as far as they need no guest.

use serde_json::{Value, json};

use super::{User, each};
use crate::assert_contains;
use crate::harness::{Host, noise};

const PLANS: &str = r#"[billing.plans.team]
dollars_per_month = 20
included_hours = 100
running = 3
storage = "1M"
"#;

fn disks(user: &User) -> Value {
    each(&user.json(&["disk", "ls"]), "name")
}

#[test]
fn members_share_what_the_organization_owns_until_they_leave() {
    let host = Host::storage("");
    let (ada, bob) = (User::new(&host, "ada"), User::new(&host, "bob"));
    let org = host.ok(&["org", "create", "Acme & Co", "--owner", "ada"]);
    assert_contains!(host.fails(1, &["org", "create", "Acme & Co"]), "has that name");
    assert_contains!(bob.fails(&["org", "switch", &org]), "no organization");
    ada.ok(&["org", "add", "Acme & Co", "bob"]);
    assert_contains!(bob.fails(&["org", "remove", &org, "ada"]), "only an owner");

    std::fs::write(host.folder.join("image"), noise("image", 1 << 20)).unwrap();
    bob.ok(&["disk", "import", "image", "mine"]);
    bob.ok(&["org", "switch", "Acme & Co"]);
    bob.ok(&["disk", "import", "image", "ours"]);
    assert_eq!((disks(&bob), disks(&ada)), (json!(["ours"]), json!([])));
    assert_eq!(each(&ada.get("/disks?org=Acme+%26+Co&limit=5")["disks"], "name"), json!(["ours"]));
    // The same bytes are stored once for each owner: nothing is shared across domains.
    for wallet in ["personal", &org] {
        assert!(
            bob.get(&format!("/limits?org={wallet}"))["standing"]["storedBytes"].as_u64().unwrap() >= 1 << 20
        );
    }

    ada.ok(&["org", "remove", &org, "bob"]);
    assert_eq!(disks(&bob), json!(["mine"]));
    bob.is_refused("GET", &format!("/disks?org={org}"), Value::Null, 404, "not_found");
    host.ok(&["account", "rm", "bob", "--yes"]);
    bob.is_refused("GET", "/me", Value::Null, 401, "unauthorized");
    ada.ok(&["org", "switch", &org]);
    ada.ok(&["disk", "export", "ours", "back"]);
    assert!(std::fs::read(host.folder.join("back")).unwrap() == noise("image", 1 << 20));

    host.ok(&["org", "rm", &org, "--yes"]);
    assert_eq!(each(&ada.json(&["org", "ls"]), "active"), json!([true]));
    host.ok(&["store", "gc"]);
    assert!(host.json(&["store", "stats"])["storedBytes"].as_u64().unwrap() < 1 << 19);
}

#[test]
fn each_seat_adds_the_plans_price_time_and_limits_and_a_restore_keeps_them() {
    let host = Host::storage(PLANS);
    let (ada, _bob) = (User::new(&host, "ada"), User::new(&host, "bob"));
    assert_eq!(ada.get("/limits")["unlimited"], true);
    host.ok(&["org", "create", "acme", "--owner", "ada"]);
    assert_contains!(host.fails(1, &["org", "wallet", "acme", "--plan", "taem"]), "billing.plans.taem");
    assert_contains!(ada.fails(&["org", "wallet", "acme", "--unlimited"]), "only an operator");
    host.ok(&["org", "wallet", "acme", "--plan", "team", "--balance", "50"]);
    ada.ok(&["org", "switch", "acme"]);
    let terms = |user: &User| {
        let limits = user.get("/limits");
        json!([
            limits["wallet"]["balanceDollars"],
            limits["planIncluded"]["vmHours"],
            limits["maxActiveSandboxes"],
            limits["startBlockedReason"]
        ])
    };
    assert_eq!(terms(&ada), json!([30.0, 100.0, 3, null]));

    std::fs::write(host.folder.join("image"), noise("image", 3 << 19)).unwrap();
    ada.ok(&["disk", "import", "image", "big"]);
    assert_contains!(ada.fails(&["disk", "create", "more", "1M"]), "the plan allows 1 MiB");
    assert_eq!(terms(&ada), json!([30.0, 100.0, 3, "storage_limit_reached"]));
    ada.ok(&["org", "add", "acme", "bob"]);
    assert_eq!(terms(&ada), json!([10.0, 200.0, 6, null]));
    ada.ok(&["disk", "create", "more", "1M"]);
    // This host has no sandboxes, so nothing is ever sent to it.
    let webhook = ada.ok(&["webhook", "create", "https://localhost:1/hook"]);

    host.ok(&["daemon", "stop"]);
    let new = Host::with_env(
        PLANS,
        &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_BUCKET", host.home.join("bucket").to_str().unwrap())],
    );
    // The webhook's secret is under the master key.
    new.ok(&["store", "restore", "--key", &crate::bucket::exported_key(&host)]);
    let ada = User::with_token(&new, ada.token);
    assert_eq!(terms(&ada), json!([10.0, 200.0, 6, null]));
    assert_eq!(disks(&ada).as_array().unwrap().len(), 2);
    assert_eq!(each(&ada.json(&["webhook", "ls"]), "id"), json!([webhook]));
}
