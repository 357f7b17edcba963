//! `apply` and `destroy`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::assert_contains;
use crate::harness::{Host, shared, text};
use crate::history::pull;

const SMALL: &str = "image = 'minimal'\ncpus = 1\nmemory = '1G'";

fn write(host: &Host, file: &str, recipe: &str) {
    std::fs::write(host.folder.join(file), recipe).unwrap();
}

/// Lines like `build tools: it does not exist`.
fn plan(host: &Host, file: &str, more: &[&str]) -> Vec<String> {
    let steps = host.json(&[&["apply", file, "--dry-run"], more].concat());
    let line = |step: &serde_json::Value| {
        format!("{} {}: {}", step["action"], step["name"], step["reason"]).replace('"', "")
    };
    steps.as_array().unwrap().iter().map(line).collect()
}

/// The names of the sandboxes of builds, and of the named snapshots and cached steps, that are for `prefix`.
fn leftovers(host: &Host, prefix: &str) -> Vec<String> {
    let all = [host.json(&["ls", "--all"]), host.json(&["snapshot", "ls", "--all"])];
    let ours = all.iter().flat_map(|list| list.as_array().unwrap()).filter(|one| {
        [&one["name"], &one["labels"]["slipway.step-of"]]
            .iter()
            .any(|name| name.as_str().is_some_and(|name| name.starts_with(prefix)))
    });
    ours.map(|one| one["name"].as_str().unwrap().split('-').next().unwrap().to_owned()).collect()
}

#[test]
fn apply_does_only_what_changed_and_destroy_takes_back_only_its_own() {
    let (host, file) = (shared(), "app.toml");
    let recipe = |last: &str| {
        format!(
            "[snapshot.app-golden]\nfrom = 'app-tools'\ncwd = '/tmp'\nenv = {{ CI = '1' }}\nrun = ['echo $CI $PWD > ~/golden']\n\
             [snapshot.app-tools]\n{SMALL}\nrun = ['echo $RANDOM$RANDOM > first; echo shown', 'echo {last} > last']\n\
             [sandbox.app-box]\nsnapshot = 'app-golden'\n"
        )
    };
    write(&host, file, &recipe("one"));
    let applied = host.run(&["apply", file]);
    assert!(
        applied.status.success() && text(&applied.stderr).contains("\nshown\n"),
        "{}",
        text(&applied.stderr)
    );
    let inside = |line: &str| host.ok(&["exec", "app-box", "--", "sh", "-c", line]);
    assert_eq!(inside("cat golden last; echo $CI; touch mine"), "1 /tmp\none");
    let (first, old) = (inside("cat first"), host.json(&["info", "app-box"])["id"].clone());

    host.ok(&["stop", "app-box"]);
    let idle = host.run(&["apply", file]);
    assert!(text(&idle.stdout).lines().all(|line| line.starts_with("keep")) && idle.stderr.is_empty());
    assert_eq!(host.json(&["info", "app-box"])["state"], "archived");
    assert_eq!(plan(&host, file, &["--rebuild"])[0], "build app-tools: --rebuild was given");

    for (was, now, first) in [
        ("CI = '1'", "CI = '2'", 1),
        ("cwd = '/tmp'", "cwd = '/'", 1),
        ("from = 'app-tools'", "image = 'minimal'", 1),
        ("image = 'minimal'", "image = 'base'", 0),
        ("cpus = 1", "type = 'small'", 0),
    ] {
        write(&host, file, &recipe("one").replace(was, now));
        let builds = plan(&host, file, &[]).iter().filter(|step| step.starts_with("build")).count();
        assert_eq!(builds, 2 - first, "{now}");
    }

    write(&host, file, &(recipe("one") + "env = { MODE = 'test' }"));
    host.ok(&["apply", file]);
    assert_eq!(inside("ls mine; echo $MODE"), "mine\ntest");

    write(&host, file, &recipe("two"));
    let expected = [
        "build app-tools: `run` changed; 1 of 2 commands cached",
        "build app-golden: app-tools is rebuilt",
        "replace app-box: app-golden is rebuilt",
    ];
    assert_eq!(plan(&host, file, &[]), expected);
    assert_contains!(host.fails(2, &["apply", file]), "erase sandbox app-box: pass --yes");
    host.ok(&["apply", file, "--yes"]);
    assert_eq!(inside("cat first last; test ! -e mine"), format!("{first}\ntwo"));
    assert_ne!(host.json(&["info", "app-box"])["id"], old);
    assert_eq!(leftovers(&host, "app-"), ["app", "app", "app", "step", "step", "step"]);

    // Another file may not take these names over, and destroys none of them.
    for entry in ["snapshot.app-tools", "sandbox.app-box"] {
        write(&host, "other.toml", &format!("\n[{entry}]"));
        let refusal = host.fails(1, &["apply", "other.toml", "--yes"]);
        assert!(refusal.contains("line 2") && refusal.contains("this file did not make"), "{refusal}");
        assert_eq!(host.json(&["destroy", "other.toml", "--yes"]), json!([]));
    }
    host.ok(&["snapshot", "save", "app-box", "app-by-hand"]);
    write(&host, file, recipe("two").split("[sandbox").next().unwrap());
    assert_eq!(plan(&host, file, &[])[2], "delete app-box: it is not in the file");
    host.fails(2, &["destroy", file]);
    host.ok(&["destroy", file, "--yes"]);
    assert_eq!(leftovers(&host, "app-"), ["app"]);
    host.ok(&["snapshot", "rm", "app-by-hand"]);
}

#[test]
fn a_build_that_fails_or_is_interrupted_keeps_the_former_disk_and_leaves_no_sandbox() {
    let (host, file) = (shared(), "frail.toml");
    let recipe = |command: &str| format!("[snapshot.frail]\n{SMALL}\nrun = ['{command}']");
    write(&host, file, &recipe("echo good > f"));
    host.ok(&["apply", file]);

    write(&host, file, &recipe("echo bad > f; echo the reason >&2; exit 7"));
    let failure = host.fails(1, &["apply", file]);
    assert_contains!(
        failure,
        "SnapshotSetupFailed: in snapshot frail, `echo bad > f; echo the reason >&2; exit 7` exited with status 7"
    );
    assert!(failure.ends_with("Its output ended:\nthe reason"), "{failure}");

    write(&host, file, &recipe("echo bad > f; echo waiting; sleep 600"));
    let mut apply =
        host.command(&["apply", file]).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    assert!(BufReader::new(apply.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap() == "waiting"));
    assert_contains!(host.fails(1, &["apply", file]), "is being applied already");
    assert!(Command::new("kill").args(["-INT", &apply.id().to_string()]).status().unwrap().success());
    assert_eq!(apply.wait().unwrap().code(), Some(130));

    assert_eq!(pull(&host, "frail", "/home/user/f"), "good");
    assert_eq!(leftovers(&host, "frail"), ["frail", "step"]);
    write(&host, file, &(recipe("true") + "\n[sandbox.frail]\nsnapshot = 'fragile'"));
    assert_contains!(host.fails(1, &["apply", file]), "frail.toml, line 7: \"fragile\" is not a snapshot");
    host.ok(&["destroy", file, "--yes"]);
    assert_eq!(leftovers(&host, "frail"), [""; 0]);
}
