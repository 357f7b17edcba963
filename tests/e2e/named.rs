//! Named snapshots and share codes.

use serde_json::{Value, json};

use crate::assert_contains;
use crate::harness::{Host, Sandbox, eventually, files_under, shared};
use crate::history::pull;

fn from<'a>(host: &'a Host, name: &str, more: &[&str]) -> Sandbox<'a> {
    host.sandbox(host.ok(&[&["new", "--from", name], more].concat()))
}

#[test]
fn a_name_outlives_its_source_and_its_copies_outlive_it() {
    let host = shared();
    let source = host.create("minimal", &["--label", "a=b", "--env", "WORD=inherited"]);
    source.sh("echo one > f");
    assert_eq!(host.ok(&["snapshot", "save", &source.id, "outliving"]), "outliving");
    source.sh("echo two > f");
    let first = from(&host, "outliving", &[]);
    assert_eq!(first.sh("cat f; echo $WORD"), "one\ninherited");
    let info = first.info();
    assert_eq!((&info["labels"], &info["vcpu"], &info["memoryMiB"]), (&json!({}), &json!(1), &json!(1024)));
    assert_ne!(first.sh("cat /etc/machine-id"), source.sh("cat /etc/machine-id"));

    source.stop();
    host.ok(&["snapshot", "save", &source.id, "outliving"]);
    drop(source);
    assert_contains!(host.ok(&["snapshot", "ls"]), "outliving");
    assert_eq!(pull(&host, "outliving", "/home/user/f"), "two");
    assert_contains!(host.fails(1, &["new", "--from", "outliving", "--disk", "2G"]), "cannot shrink");
    let larger = from(&host, "outliving", &["--disk", "53G", "--no-env"]);

    host.ok(&["snapshot", "rm", "outliving"]);
    assert_eq!(larger.sh("cat f; echo $WORD; df -BG --output=size / | tail -1 | tr -dc 0-9"), "two\n\n53");
    assert_contains!(host.fails(1, &["new", "--from", "outliving"]), "there is no named snapshot or image");
    assert_contains!(host.fails(1, &["snapshot", "save", &first.id, "Bad_Name"]), "lower-case letters");
}

#[test]
fn both_of_boats_paths_serve_one_set_of_names_and_a_count_makes_all_or_none() {
    let host = shared();
    let (status, created) =
        host.call("POST", "/sandboxes", json!({ "from": "minimal", "vcpu": 1, "memoryMiB": 1024 }));
    assert_eq!(status, 202);
    let source = host.sandbox(created["sandbox"]["id"].as_str().unwrap());
    source.sh("echo saved > f");
    let (status, saving) =
        host.call("POST", "/named-snapshots", json!({ "sandboxId": source.id, "name": "boats" }));
    assert_eq!(
        (status, &saving["type"], &saving["status"]),
        (202, &json!("snapshot.named.saving"), &json!("saving"))
    );
    eventually("it is ready", || {
        host.call("GET", "/saved-snapshots/boats", Value::Null).1["snapshot"]["status"] == "ready"
    });
    let listed = host.call("GET", "/named-snapshots?namePrefix=boa", Value::Null).1;
    assert_eq!(listed["snapshots"][0]["sourceSandboxId"], source.id);

    let create = |body: Value| host.call("POST", "/sandboxes", body).1;
    assert_eq!(create(json!({ "count": 2 }))["code"], "count_requires_from");
    assert_eq!(
        create(json!({ "from": "boats", "count": 2, "failFast": true }))["code"],
        "count_with_fail_fast"
    );
    assert_eq!(create(json!({ "from": "nothing" }))["code"], "snapshot_not_found");
    host.call("PATCH", &format!("/sandboxes/{}", source.id), json!({ "name": "boats-2" }));
    assert_eq!(
        create(json!({ "from": "boats", "count": 2, "name": "boats", "uniqueName": true }))["code"],
        "name_taken"
    );
    host.fails(1, &["info", "boats-1"]);
    let made = create(json!({ "from": "boats", "count": 2 }));
    let made: Vec<_> = made["sandboxes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| host.sandbox(one["id"].as_str().unwrap()))
        .collect();
    assert_eq!(made.iter().map(|sandbox| sandbox.sh("cat f")).collect::<Vec<_>>(), ["saved", "saved"]);

    assert_eq!(
        host.call("DELETE", "/named-snapshots/boats", Value::Null).1["type"],
        "snapshot.named.deleted"
    );
    assert_eq!(host.call("GET", "/saved-snapshots/boats", Value::Null).0, 404);
}

#[test]
fn a_much_used_name_gets_a_warm_template_that_goes_with_it() {
    let host = crate::harness::alone();
    let source = host.minimal();
    source.sh("echo warm > f");
    host.ok(&["snapshot", "save", &source.id, "popular"]);
    let templates = || {
        files_under(&host.home.join("templates")).into_iter().filter(|file| file.ends_with("/state")).count()
    };
    let before = templates();
    (0..3).for_each(|_| assert_eq!(from(&host, "popular", &[]).info()["lastStart"]["warm"], false));
    eventually("it has a template", || templates() > before);
    eventually("a start is warm", || {
        let copy = from(&host, "popular", &[]);
        assert_eq!(copy.sh("cat f; hostname"), format!("warm\n{}", copy.id.replace('_', "-")));
        copy.info()["lastStart"]["warm"] == true
    });
    host.ok(&["snapshot", "rm", "popular"]);
    assert_eq!(templates(), before);
}

#[test]
fn a_share_code_gives_another_account_the_disk_and_nothing_else() {
    let host = Host::new("spares = 0");
    host.ok(&["org", "create", "givers"]);
    host.ok(&["org", "switch", "givers"]);
    let source = host.create("minimal", &["--env", "SECRET=mine"]);
    source.sh("echo shared > f");
    host.ok(&["snapshot", "save", &source.id, "gift"]);
    let code = host.ok(&["snapshot", "share", "gift"]);
    drop(source);
    host.ok(&["account", "create", "other"]);
    let token = host.ok(&["token", "create", "--account", "other"]);
    let other = |args: &[&str]| {
        let output = host.command(args).env("SLIPWAY_TOKEN", &token).output().unwrap();
        crate::harness::text(&[output.stdout, output.stderr].concat())
    };
    let owners_packs = files_under(&host.home.join("bucket/packs"));

    assert_contains!(other(&["new", "--from", "gift"]), "there is no named snapshot");
    assert_contains!(other(&["snapshot", "files", "gift"]), "there is no snapshot");
    host.ok(&["account", "wallet", "other", "--balance", "0"]);
    assert_contains!(other(&["new", "--from", &code]), "the wallet is empty");
    let shown: Value = serde_json::from_str(&other(&["account", "show", "--json"])).unwrap();
    assert_eq!(shown["standing"]["storedBytes"], 0);
    host.ok(&["account", "wallet", "other", "--unlimited"]);
    assert_contains!(other(&["new", "--from", &code, "--name", "copy"]), "bx_");
    assert_eq!(other(&["exec", "copy", "--", "sh", "-c", "cat f; echo $SECRET"]), "shared");
    other(&["stop", "copy"]);
    let shares = host.json(&["snapshot", "shares", "gift"]);
    assert!(shares[0]["useCount"] == 1 && !shares.to_string().contains(&code));

    host.ok(&["snapshot", "unshare", "gift", &code]);
    assert_contains!(other(&["new", "--from", &code]), "wrong, or has been revoked");
    host.ok(&["org", "rm", "givers", "--yes"]);
    host.ok(&["store", "gc"]);
    host.ok(&["store", "evict"]);
    let left = files_under(&host.home.join("bucket/packs"));
    assert!(owners_packs.iter().all(|pack| pack.starts_with("0000") || !left.contains(pack)), "{left:?}");
    other(&["resume", "copy"]);
    assert_eq!(other(&["exec", "copy", "--", "cat", "f"]), "shared");
}
