//! `exec` and `shell`, and Boat's command route.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::assert_contains;
use crate::harness::{BINARY, eventually, noise, shared, text};

#[test]
fn streams_pass_through_as_bytes_without_limit() {
    let host = shared();
    let sandbox = host.minimal();
    let exec = |argv: &[&str]| host.run(&[&["exec", &sandbox.id, "--"], argv].concat());

    let output = exec(&["sh", "-c", r"printf '\377\000\376'; printf '\200' >&2"]);
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"\xff\x00\xfe"[..], &b"\x80"[..]));
    assert!(exec(&["head", "-c", "20971520", "/dev/zero"]).stdout == vec![0; 20_971_520]);
    assert_eq!(exec(&["printf", "%s|", "a b", "$HOME", "*", ""]).stdout, b"a b|$HOME|*||");

    let input = noise("stdin", 5 << 20);
    assert!(host.run_with_input(&["exec", &sandbox.id, "--", "cat"], &input).stdout == input);
    let unread = host.run_with_input(&["exec", &sandbox.id, "--", "sh", "-c", "echo done; exit 3"], &input);
    assert_eq!((text(&unread.stdout).as_str(), unread.status.code()), ("done", Some(3)));
}

#[test]
fn the_exit_status_says_how_a_command_ended() {
    let host = shared();
    let sandbox = host.minimal();
    let fails = |status, args: &[&str]| host.fails(status, &[&["exec", &sandbox.id], args].concat());

    fails(7, &["--", "sh", "-c", "exit 7"]);
    fails(137, &["--", "sh", "-c", "kill -9 $$"]);
    fails(124, &["--timeout", "1s", "--", "sh", "-c", "sleep 301 & sleep 301"]);
    assert_eq!(sandbox.sh("grep -l '^sleep.301' /proc/[0-9]*/cmdline; true"), "");
    assert_contains!(fails(127, &["--", "no-such-program"]), "no-such-program");
    assert_contains!(fails(126, &["--", "/etc/passwd"]), "/etc/passwd");
    assert_contains!(fails(125, &["--user", "nobody-at-all", "--", "true"]), "nobody-at-all");
    assert_contains!(fails(125, &["--cwd", "/no/such", "--", "true"]), "/no/such");
    fails(125, &["--no-such-flag", "--", "true"]);
}

#[test]
fn a_command_has_its_user_folder_and_variables() {
    let host = shared();
    let file = host.folder.join("saved-on-windows.env");
    std::fs::write(&file, "\u{feff}export A=\"from file\"\r\n# comment\r\nB='lost'\r\n").unwrap();
    let sandbox = host.create("minimal", &["--env-file", file.to_str().unwrap(), "--env", "B=from=flag"]);

    assert_eq!(
        sandbox.sh("echo $(id -un) $PWD $HOME $A $B"),
        "user /home/user /home/user from file from=flag"
    );
    let line = "echo $(id -un) $PWD $A";
    assert_eq!(
        sandbox.verb("exec", &["--user", "root", "--cwd", "/etc", "--env", "A=own", "--", "sh", "-c", line]),
        "root /etc own"
    );
}

#[test]
fn a_background_child_does_not_hold_the_command_open() {
    let host = shared();
    let sandbox = host.minimal();
    assert_eq!(
        sandbox.verb("exec", &["--timeout", "100s", "--", "sh", "-c", "sleep 300 & echo $! > pid; echo hi"]),
        "hi"
    );
    assert_eq!(sandbox.sh("cat /proc/$(cat pid)/comm"), "sleep");
}

#[test]
fn ctrl_c_reaches_the_command_and_a_lost_client_hangs_it_up() {
    let host = shared();
    let sandbox = host.minimal();
    let signalled = |signal: &str, line: &str| {
        let mut client = host
            .command(&["exec", &sandbox.id, "--", "bash", "-c", line])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        Command::new("kill").args([signal, &client.id().to_string()]).status().unwrap();
        client.wait().unwrap().code()
    };

    assert_eq!(signalled("-INT", "trap 'exit 42' INT; echo up; while :; do sleep 1; done"), Some(42));
    assert_eq!(signalled("-KILL", "echo $$ > pid; echo up; exec sleep 300"), None);
    eventually("the command is gone", || sandbox.sh("test -e /proc/$(cat pid); echo $?") == "1");
}

#[test]
fn shell_gives_a_terminal_of_the_callers_size() {
    let host = shared();
    let sandbox = host.minimal();
    let keys = host.folder.join(format!("{}.keys", sandbox.id));
    std::fs::write(&keys, "echo size=$(stty size) on=$(tty)\nexit 5\n").unwrap();
    let line = format!("stty rows 31 cols 99; {BINARY} shell {}", sandbox.id);
    let mut script = host.program("script", &["-qec", &line, "/dev/null"]);
    let output = script.stdin(std::fs::File::open(keys).unwrap()).output().unwrap();

    assert_contains!(text(&output.stdout), "size=31 99 on=/dev/pts/");
    assert_eq!(output.status.code(), Some(5));
    assert_eq!(text(&host.run_with_input(&["shell", &sandbox.id], b"echo $((6 * 7))\n").stdout), "42");
}

#[test]
fn a_detached_command_runs_on_and_its_output_is_kept() {
    let host = shared();
    let sandbox = host.minimal();
    let number = sandbox.verb(
        "exec",
        &["--detach", "--", "sh", "-c", "echo early; until [ -e go ]; do sleep 1; done; exit 4"],
    );
    let status = || host.json(&["logs", &sandbox.id, "--command", &number]);
    assert_eq!(status()["running"], true);

    sandbox.root("touch /home/user/go; echo 'to the console' > /dev/console");
    eventually("it has ended", || status()["exitCode"] == 4);
    assert_eq!(status()["stdout"], "early\n");
    sandbox.stop();
    assert_contains!(sandbox.verb("logs", &[]), "to the console");
}

#[test]
fn boats_route_blocks_or_streams_and_says_when_it_cut_the_output() {
    let host = shared();
    let sandbox = host.minimal();
    let path = format!("/sandboxes/{}/commands", sandbox.id);

    let (status, reply) = host.call(
        "POST",
        &path,
        json!({"command": "cat; echo $X >&2; exit 3", "stdin": "in", "env": {"X": "y"}}),
    );
    let seen = [
        &reply["type"],
        &reply["success"],
        &reply["exitCode"],
        &reply["stdout"],
        &reply["stderr"],
        &reply["stdoutTruncated"],
    ];
    assert_eq!((status, json!(seen)), (200, json!(["command.finished", false, 3, "in", "y\n", false])));

    let (_, reply) =
        host.call("POST", &path, json!({"command": "yes | head -c 9000000", "timeoutSeconds": 300}));
    assert_eq!((reply["stdout"].as_str().unwrap().len(), &reply["stdoutTruncated"]), (8 << 20, &json!(true)));

    let lines = host
        .api("POST", &path)
        .json(&json!({"command": "printf hi", "stream": true}))
        .send()
        .unwrap()
        .text()
        .unwrap();
    let frames: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        json!([frames[0]["type"], frames[1]["data"], frames[2]["exitCode"]]),
        json!(["started", "hi", 0])
    );
}
