use std::time::Duration;

use slipway_guest_agent::client::{Event, Output};
use slipway_guest_agent::protocol::{
    Command, Exit, FailureKind, MAX_KEPT_OUTPUT, Offsets, Stdin, WindowSize,
};

use crate::{Random, Served};

async fn rest(output: &mut Output) -> (Vec<u8>, Option<Exit>) {
    let (mut stdout, mut exit) = (Vec::new(), None);
    while let Some(event) = output.next().await.unwrap() {
        match event {
            Event::Stdout(bytes) => stdout.extend_from_slice(&bytes),
            Event::Stderr(_) => {}
            Event::Exit(status) => exit = Some(status),
        }
    }
    (stdout, exit)
}

async fn read_until(output: &mut Output, wanted: &str) {
    let mut seen = String::new();
    while !seen.contains(wanted) {
        match output.next().await.unwrap() {
            Some(Event::Stdout(bytes)) => seen += &String::from_utf8_lossy(&bytes),
            other => panic!("{other:?} after {seen:?}, waiting for {wanted:?}"),
        }
    }
}

fn streamed(line: &str) -> Command {
    Command { stdin: Stdin::Stream, ..Command::shell(line) }
}

#[tokio::test]
async fn output_is_bytes_and_the_status_is_kept() {
    let served = Served::new();
    let finished =
        served.run(Command::shell(r"printf '\377\000\376'; echo oops > /dev/stderr; exit 7")).await;
    assert_eq!(
        (&*finished.stdout, &*finished.stderr, finished.exit),
        (&[255, 0, 254][..], &b"oops\n"[..], Exit::Code(7))
    );
    assert_eq!(served.run(Command::shell("kill -9 $$")).await.exit, Exit::Signal(9));
    assert_eq!(served.run(Command::argv(["echo", "$BASE *"])).await.stdout, b"$BASE *\n");
    assert_eq!(served.sh("yes | head -1; echo ${PIPESTATUS[0]}").await, "y\n141\n");
}

#[tokio::test]
async fn cut_output_says_how_much_there_was() {
    let served = Served::new();
    let finished =
        served.agent().await.run(Command::shell("head -c 20971520 /dev/zero"), 1000).await.unwrap();
    assert_eq!((finished.stdout.len(), finished.written.stdout), (1000, 20_971_520));
}

#[tokio::test]
async fn a_command_overrides_the_base_environment() {
    let served = Served::new();
    served.sh("mkdir inner").await;
    let (env, cwd) = (vec![("BASE".into(), "own".into())], Some("inner".into()));
    let finished = served.run(Command { env, cwd, ..Command::shell("echo $BASE $PWD") }).await;
    assert_eq!(finished.stdout, format!("own {}\n", served.path("inner")).as_bytes());
    assert_eq!(served.sh("echo $BASE").await, "base\n");
}

#[tokio::test]
async fn reasons_for_not_starting_are_told_apart() {
    let served = Served::new();
    served.sh("touch plain").await;
    let ok = || Command::argv(["true"]);
    for (command, kind) in [
        (Command::argv(["no-such-program"]), FailureKind::ProgramNotFound),
        (Command::argv(["./plain"]), FailureKind::CannotRun),
        (Command { cwd: Some("missing".into()), ..ok() }, FailureKind::BadCwd),
        (Command { user: Some("no-such-user".into()), ..ok() }, FailureKind::UnknownUser),
        (Command { env: vec![("A=B".into(), String::new())], ..ok() }, FailureKind::Invalid),
        (Command::argv(["echo", "\0"]), FailureKind::Invalid),
        (Command::argv([""; 0]), FailureKind::Invalid),
    ] {
        assert_eq!(
            served.agent().await.exec(command.clone()).await.unwrap_err().kind(),
            Some(kind),
            "{command:?}"
        );
    }
}

#[tokio::test]
async fn input_larger_than_every_buffer_comes_back_whole() {
    let served = Served::new();
    let bytes = Random(1).bytes(5 << 20);
    let (_, mut input, mut output) = served.agent().await.exec(streamed("cat")).await.unwrap();
    let send = async {
        input.write(&bytes).await.unwrap();
        input.close_stdin().await.unwrap();
    };
    let ((), (echoed, exit)) = tokio::join!(send, rest(&mut output));
    assert!(echoed == bytes && exit == Some(Exit::Code(0)));
    let at_once = Command { stdin: Stdin::Bytes(bytes.clone()), ..Command::argv(["cat"]) };
    assert!(served.run(at_once).await.stdout == bytes);
}

#[tokio::test]
async fn the_exit_arrives_though_input_was_left_unread() {
    let served = Served::new();
    let (_, mut input, mut output) = served.agent().await.exec(streamed("head -c 3")).await.unwrap();
    let (_, result) = tokio::join!(input.write(&[b'x'; 4 << 20]), rest(&mut output));
    assert_eq!(result, (b"xxx".to_vec(), Some(Exit::Code(0))));
}

#[tokio::test]
async fn a_timeout_fires_while_the_host_is_not_reading() {
    let served = Served::new();
    served.sh("mkfifo alive").await;
    let command = Command { timeout: Some(Duration::from_secs(2)), ..Command::shell("exec 3>alive; yes") };
    let (_, _input, mut output) = served.agent().await.exec(command).await.unwrap();
    served.sh("cat alive").await;
    assert_eq!(rest(&mut output).await.1, Some(Exit::TimedOut));
}

#[tokio::test]
async fn a_background_child_neither_holds_the_command_nor_dies_of_it() {
    let served = Served::new();
    let line = "mkfifo go done; (read < go; head -c 1000000 /dev/zero; echo $? > done) & echo hi";
    assert_eq!(served.sh(line).await, "hi\n");
    assert_eq!(served.sh("echo > go; cat done").await, "0\n");
}

#[tokio::test]
async fn signals_arrive_by_either_way() {
    let served = Served::new();
    let (_, mut input, mut output) =
        served.agent().await.exec(Command::argv(["sleep", "600"])).await.unwrap();
    input.signal(2).await.unwrap();
    assert_eq!(rest(&mut output).await.1, Some(Exit::Signal(2)));
    let (started, _, mut output) = served.agent().await.exec(Command::argv(["sleep", "600"])).await.unwrap();
    served.agent().await.signal(started.id, 15).await.unwrap();
    assert_eq!(rest(&mut output).await.1, Some(Exit::Signal(15)));
}

#[tokio::test]
async fn a_dropped_stream_hangs_the_command_up() {
    let served = Served::new();
    let line = "mkfifo heard; trap 'echo hangup > heard; exit' HUP; sleep 600 & echo up; wait";
    let (_, input, mut output) = served.agent().await.exec(Command::shell(line)).await.unwrap();
    read_until(&mut output, "up").await;
    drop((input, output));
    assert_eq!(served.sh("cat heard").await, "hangup\n");
}

#[tokio::test]
async fn a_terminal_has_a_size_and_takes_control_keys() {
    let served = Served::new();
    let terminal = Some(WindowSize { rows: 24, columns: 80 });
    let command = Command { terminal, ..streamed("stty size; read; stty size >&2; exec cat") };
    let (_, mut input, mut output) = served.agent().await.exec(command).await.unwrap();
    read_until(&mut output, "24 80\r\n").await;
    input.resize(WindowSize { rows: 50, columns: 132 }).await.unwrap();
    input.write(b"\nagain\n").await.unwrap();
    read_until(&mut output, "50 132\r\nagain\r\n").await;
    input.write(b"\x03").await.unwrap();
    assert_eq!(rest(&mut output).await.1, Some(Exit::Signal(2)));
    let last_words = served.run(Command { terminal, ..Command::shell("seq 20000") }).await;
    assert!(last_words.stdout.ends_with(b"\n20000\r\n"));
}

#[tokio::test]
async fn a_detached_command_is_read_from_any_offset() {
    let served = Served::new();
    let command = Command {
        id: Some(7),
        ..Command::shell("mkfifo go; printf first; read < go; printf second; exit 3")
    };
    assert_eq!(served.agent().await.spawn(command.clone()).await.unwrap().id, 7);
    assert_eq!(
        served.agent().await.spawn(command).await.unwrap_err().kind(),
        Some(FailureKind::AlreadyExists)
    );
    let (_, mut following) = served.agent().await.attach(7, Offsets::default(), true).await.unwrap();
    read_until(&mut following, "first").await;
    let (status, mut so_far) =
        served.agent().await.attach(7, Offsets { stdout: 2, stderr: 9 }, false).await.unwrap();
    assert_eq!((status.exit, rest(&mut so_far).await), (None, (b"rst".to_vec(), None)));
    served.sh("echo > go").await;
    assert_eq!(rest(&mut following).await, (b"second".to_vec(), Some(Exit::Code(3))));
    assert_eq!(following.offsets(), served.agent().await.status(7).await.unwrap().written);
    assert_eq!(served.agent().await.status(8).await.unwrap_err().kind(), Some(FailureKind::UnknownCommand));
}

#[tokio::test]
async fn only_the_end_of_a_long_output_is_kept() {
    let served = Served::new();
    let id = served.agent().await.spawn(Command::shell("seq 1500000 | tee all")).await.unwrap().id;
    rest(&mut served.agent().await.attach(id, Offsets::default(), true).await.unwrap().1).await;
    let (status, mut output) = served.agent().await.attach(id, Offsets::default(), false).await.unwrap();
    let all = std::fs::read(served.path("all")).unwrap();
    assert_eq!(status.kept_from.stdout as usize, all.len() - MAX_KEPT_OUTPUT);
    assert!(rest(&mut output).await.0 == all[all.len() - MAX_KEPT_OUTPUT..]);
    assert_eq!(output.offsets().stdout as usize, all.len());
}

#[tokio::test]
async fn stop_asks_first_and_then_kills() {
    let served = Served::new();
    for (line, signal) in [("echo up; exec sleep 600", 15), ("trap '' TERM; echo up; exec sleep 600", 9)] {
        let id = served.agent().await.spawn(Command::shell(line)).await.unwrap().id;
        let (_, mut output) = served.agent().await.attach(id, Offsets::default(), true).await.unwrap();
        read_until(&mut output, "up").await;
        assert!(served.agent().await.stop(id).await.unwrap());
        assert_eq!(rest(&mut output).await.1, Some(Exit::Signal(signal)));
        assert!(!served.agent().await.stop(id).await.unwrap());
    }
}

#[tokio::test]
async fn processes_are_listed_with_their_arguments() {
    let served = Served::new();
    let listed = served.agent().await.processes().await.unwrap();
    let own = listed.processes.iter().find(|process| process.pid == std::process::id()).unwrap();
    assert_eq!(own.command, std::env::args().collect::<Vec<_>>().join(" "));
    assert!(own.resident_bytes > 0 && listed.total as usize >= listed.processes.len());
}
