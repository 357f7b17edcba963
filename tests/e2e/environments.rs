//! Environments and setup scripts, and that no secret is left where it could be read.

use serde_json::{Value, json};

use crate::assert_contains;
use crate::harness::{Host, SIZE, eventually, shared, text};

/// Every secret of these tests has this in it.
const MARK: &str = "hush-hush";
/// `me:hush-hush-docker`, as Docker writes it.
const DOCKER_LOGIN: &str = "bWU6aHVzaC1odXNoLWRvY2tlcg==";

impl Host {
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.folder.join(name), contents).unwrap();
    }

    #[track_caller]
    fn shell(&self, script: &str) -> String {
        let output = self.program("bash", &["-euc", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", text(&output.stderr));
        text(&output.stdout)
    }
}

#[test]
fn secrets_reach_the_guest_and_neither_its_disk_nor_the_database_nor_the_log() {
    let host = shared();
    host.write("vars", "\u{feff}export TOKEN=\"hush-hush $1\"\r\nOWN=lost\r\n");
    host.write("key", b"hush-hush-file\xff");
    host.write("setup", "\u{feff}cp given seen # hush-hush-script\r\necho \"$TOKEN\"\r\n");
    host.write("given", "given\n");
    assert_eq!(host.ok(&["env", "create", "work"]), "work");
    host.ok(&["env", "set", "work", "--env-file", "vars"]);
    host.ok(&["env", "file", "work", "app/.env", "key"]);
    for (kind, password) in [("git", "hush-hush-git\n"), ("registry", "hush-hush-docker\r\n")] {
        let login = ["env", "login", "work", kind, "example.test", "--username", "me"];
        assert!(host.run_with_input(&login, password.as_bytes()).status.success());
    }

    let more = [
        "--environment",
        "work",
        "--env",
        "OWN=hush-hush-own",
        "--setup-script",
        "setup",
        "--file",
        "given=given",
    ];
    let sandbox = host.create("minimal", &more);
    assert_eq!(
        sandbox.sh(r#"echo "$TOKEN" $OWN; head -c 14 app/.env"#),
        "hush-hush $1 hush-hush-own\nhush-hush-file"
    );
    sandbox.verb("wait", &["--for", "setup"]);
    assert_eq!(sandbox.verb("logs", &["--setup"]), "***");
    // Git runs a helper in this way.
    let read = sandbox.sh(r#"cat seen $DOCKER_CONFIG/config.json; sh -c "${GIT_CONFIG_VALUE_1#!} get""#);
    for part in ["given\n", DOCKER_LOGIN, "username=me\npassword=hush-hush-git"] {
        assert_contains!(read, part);
    }
    sandbox.sh(r"echo on-the-$((1+1))-disk > control; echo saved > .netrc; printf 'a=b\n//r/:_authToken=t\n' > .npmrc");
    sandbox.stop();
    host.ok(&["snapshot", "save", &sandbox.id, "with-secrets"]);

    let listings =
        [&["env", "ls"][..], &["env", "show", "work"], &["info", &sandbox.id], &["snapshot", "ls"]];
    for listing in listings {
        assert!(!(host.json(listing).to_string() + &host.ok(listing)).contains(MARK), "{listing:?}");
    }
    assert_contains!(host.ok(&["env", "show", "work", "--reveal"]), "TOKEN=hush-hush $1");
    let patterns = format!("-e {MARK} -e {} -e {DOCKER_LOGIN} -e on-the-2-disk", hex::encode(MARK));
    let search = |paths: &str| host.shell(&format!("LC_ALL=C grep -raohF {patterns} {paths} | sort -u"));
    assert_eq!(search("home/slipway.db* home/daemon.log home/consoles home/bucket/records"), "");
    host.ok(&["disk", "export", &crate::history::newest(&sandbox), "with-secrets.raw"]);
    // The export is sparse, and tar passes over its holes.
    assert_eq!(search("<(tar --remove-files -cSf - with-secrets.raw)"), "on-the-2-disk");
    host.ok(&["snapshot", "rm", "with-secrets"]);

    let bare = host.sandbox(sandbox.verb("fork", &["--no-env"]));
    assert_eq!(bare.sh("echo $TOKEN$OWN$DOCKER_CONFIG; ls -A app; ls .netrc; cat .npmrc"), "a=b");
    assert_eq!(bare.info()["environment"], Value::Null);
    assert_contains!(
        host.fails(1, &["fork", &bare.id, "--environment", "work"]),
        "never gets an environment"
    );
}

#[test]
fn a_sandbox_stays_on_its_version_until_it_is_upgraded() {
    let host = shared();
    host.write("pinned-start", "echo $STAGE >> starts");
    host.write("pinned-setup", "echo once >> starts; echo kept > .netrc");
    host.ok(&["env", "create", "pinned"]);
    host.ok(&["env", "set", "pinned", "STAGE=one"]);
    host.ok(&["env", "script", "pinned", "pinned-start"]);
    host.ok(&["env", "network", "pinned", "deny"]);
    let sandbox = host.create("minimal", &["--environment", "pinned", "--setup-script", "pinned-setup"]);
    sandbox.verb("wait", &["--for", "setup"]);

    host.ok(&["env", "set", "pinned", "STAGE=two"]);
    host.ok(&["env", "file", "pinned", "/etc/app/key", "pinned-start"]);
    host.ok(&["env", "network", "pinned", "--allow", "example.test"]);
    sandbox.stop();
    sandbox.resume();
    sandbox.verb("wait", &["--for", "setup"]);
    assert_eq!(
        (sandbox.sh("cat starts"), sandbox.verb("network", &[])),
        ("one\nonce\none".into(), "deny".into())
    );

    host.ok(&["env", "upgrade", "pinned"]);
    assert_eq!(sandbox.sh("echo $STAGE; head -c 4 /etc/app/key"), "two\necho");
    assert_eq!(sandbox.verb("network", &[]), "allow example.test");
    assert_eq!(sandbox.info()["environmentVersion"], 7);

    // Its memory has the secrets even once the environment is gone.
    host.ok(&["env", "rm", "pinned"]);
    assert_contains!(host.fails(1, &["resume", &sandbox.id, "--no-env"]), "once it has stopped");
    assert_contains!(
        host.fails(1, &["fork", &sandbox.id, "--live", "--no-env"]),
        "holds variables or secrets"
    );
    sandbox.stop();
    sandbox.verb("resume", &["--no-env", "--keep-files"]);
    assert_eq!(sandbox.sh("echo $STAGE; ls /etc/app; cat .netrc"), "kept");
}

#[test]
fn a_setup_script_delays_nothing_outlives_the_daemon_and_gives_its_result() {
    let host = crate::harness::alone();
    host.write("slow", "mkfifo /tmp/go; echo ran | tee -a runs; read < /tmp/go; echo no $KEY >&2; exit 7");
    let sandbox = host.create("minimal", &["--setup-script", "slow", "--env", "KEY=hush-hush"]);
    eventually("the script waits", || sandbox.verb("logs", &["--setup"]) == "ran");
    assert_eq!(sandbox.info()["setupStatus"], "running");
    host.kill_daemon();
    assert_eq!(sandbox.sh("echo > /tmp/go; cat runs"), "ran");
    assert_contains!(host.fails(7, &["wait", &sandbox.id, "--for", "setup"]), "exit code 7: no ***");
    sandbox.stop();
    host.fails(7, &["wait", &sandbox.id, "--for", "setup"]);
    assert_eq!(sandbox.verb("logs", &["--setup"]), "ran");

    let unwritable = ["run", "--image", "minimal", "--file", ".bashrc/inside=slow", "--setup-script", "slow"];
    assert_contains!(host.fails(125, &[&unwritable, &SIZE[..], &["--", "true"]].concat()), ".bashrc");
}

#[test]
fn boats_routes_keep_environments_and_refuse_bad_ones_whole() {
    let host = Host::storage("");
    let ok = |method, path: &str, body| {
        let (status, reply) = host.call(method, path, body);
        assert_eq!(status, 200, "{method} {path}: {reply}");
        reply
    };
    let base = ok("GET", "/environments", Value::Null)["environments"][0].clone();
    let all = ok("POST", "/environments", json!({"name": "ci"}));
    assert_eq!(
        (&all["environments"][0], &all["environments"][1]["safeForThirdParties"]),
        (&base, &json!(true))
    );
    let ci = format!("/environments/{}", all["environments"][1]["id"].as_str().unwrap());
    let (files, repos, variable) =
        (format!("{ci}/secret-files"), format!("{ci}/repos"), format!("{ci}/vars/B"));

    let text = "# kept\nA=${SLIPWAY_HOME}\n";
    assert_eq!(
        ok("PUT", &ci, json!({"envContents": text, "isDefault": true}))["environment"]["envContents"],
        text
    );
    assert_eq!(ok("PUT", &variable, json!({"value": "two words"}))["versionNumber"], 3);
    ok("PUT", &files, json!({"path": "/home/user/.key", "contents": "k"}));
    ok("POST", &repos, json!({"repositoryId": "https://git.example.test/app", "baseBranch": "main"}));
    ok("DELETE", &format!("{repos}/https%3A%2F%2Fgit.example.test%2Fapp"), Value::Null);
    let secrets = ok("GET", "/secrets", Value::Null);
    assert_eq!(secrets["envContents"], "A=\"\\${SLIPWAY_HOME}\"\nB=\"two words\"\n");
    assert_eq!(secrets["secretFiles"][0]["path"], ".key");

    let file = |path| json!({"path": path, "content": ""});
    let refusals = [
        ("POST", "/environments", json!({"name": "ci"}), "create_failed"),
        ("POST", "/environments", json!({"name": "a b"}), "invalid_name"),
        ("DELETE", &ci, Value::Null, "default_environment"),
        ("PUT", &ci, json!({"name": "renamed", "envContents": "A=1\nhush-hush"}), "invalid_env"),
        ("PUT", &ci, json!({"envContents": "BOAT_ID=hush-hush"}), "invalid_env"),
        ("PUT", &ci, json!({"network": {"mode": "allow"}}), "invalid_network_policy"),
        ("PUT", &files, json!({"path": "../up", "contents": "hush-hush"}), "invalid_secret_path"),
        ("PUT", &files, json!({"path": "/etc/passwd", "contents": "hush-hush"}), "invalid_secret_path"),
        ("POST", &repos, json!({"repositoryId": "12345"}), "not_implemented"),
        ("POST", "/sandboxes", json!({"env": {"ASCII_TOKEN": "hush-hush"}}), "invalid_env"),
        ("POST", "/sandboxes", json!({"setupScript": "#".repeat(65_537)}), "invalid_setup_script"),
        ("POST", "/sandboxes", json!({"files": [file("a"), file("./a")]}), "invalid_files"),
        ("POST", "/sandboxes", json!({"files": [file("/etc/a")]}), "invalid_files"),
    ];
    for (method, path, body, code) in refusals {
        let (_, reply) = host.call(method, path, body);
        assert_eq!(reply["code"], code, "{method} {path}: {reply}");
        assert!(!reply.to_string().contains(MARK), "{reply}");
    }
    assert_eq!(ok("GET", "/secrets", Value::Null), secrets);

    let replaced = ok("POST", "/secrets", json!({"envContents": "C=3", "secretFiles": []}));
    assert_eq!((&replaced["envContents"], &replaced["secretFiles"]), (&json!("C=3"), &json!([])));
    host.ok(&["daemon", "stop"]);
    host.ok(&["store", "restore", "--replace"]);
    assert_eq!(ok("GET", "/secrets", Value::Null)["envContents"], "C=3");
}
