//! The client against an agent that says anything, and the agent against a host that it cannot understand.

use std::io::Write;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use slipway_guest_agent::client::{Agent, Error};
use slipway_guest_agent::protocol::frame::{self, Kind};
use slipway_guest_agent::protocol::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::{Random, Served};

fn framed(kind: Kind, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(&mut bytes, kind, value).unwrap();
    bytes
}

fn message(value: &impl Serialize) -> Vec<u8> {
    framed(Kind::Message, value)
}

/// An agent that has said `reply` and will say no more, and its end of the stream.
fn scripted(reply: &[u8]) -> (Agent, std::os::unix::net::UnixStream) {
    let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    theirs.write_all(reply).unwrap();
    theirs.shutdown(std::net::Shutdown::Write).unwrap();
    ours.set_nonblocking(true).unwrap();
    (Agent::new(UnixStream::from_std(ours).unwrap()), theirs)
}

fn honest_replies() -> [Vec<u8>; 8] {
    let entry =
        Entry { path: "/a".into(), is_folder: false, is_symlink: false, size: 3, mode: 0, modified_ms: 0 };
    let data = [&frame::header(Kind::Data, 3)[..], b"abc"].concat();
    let output = [&data[..], &message(&Progress::End(Some(Exit::Signal(255))))].concat();
    let far = Offsets { stdout: u64::MAX, stderr: u64::MAX };
    let status = Status { pid: 1, exit: None, kept_from: far, written: far };
    let ready = Ready {
        has_init: true,
        phases: vec![(Phase::Mount, Duration::MAX); 3],
        warnings: vec!["\x1b[2J".into()],
        unwritten: Some("\x1b[2J".into()),
    };
    [
        [message(&ready), message(&())].concat(),
        [&message(&Progress::Skipped(far))[..], &output].concat(),
        [&message(&Started { id: 1, pid: 1 })[..], &output].concat(),
        [message(&status), output].concat(),
        [&message(&entry)[..], &data, &frame::header(Kind::End, 0)].concat(),
        message(&Listing { path: "/".into(), items: vec![entry; 2], truncated: false }),
        message(&Processes { total: 0, processes: Vec::new() }),
        message(&()),
    ]
}

/// Runs the operation that `honest_replies()[which]` answers.
async fn operate(which: usize, agent: Agent) -> Result<(), Error> {
    let mut output = match which {
        0 => {
            let (sandbox, hostname, now) = (String::new(), String::new(), SystemTime::now());
            let identity =
                Identity { sandbox, hostname, machine_id: [0; 16], entropy: [0; 32], now, network: None };
            let start =
                Start { identity, disk_bytes: 0, environment: Environment::default(), files: Vec::new() };
            let ready = agent.start(start).await?;
            assert!(
                ready.phases.iter().map(|(_, time)| time).sum::<Duration>() < Duration::from_secs(86_400)
            );
            assert!(!ready.warnings.concat().contains(char::is_control));
            return Ok(());
        }
        1 => {
            return agent
                .run(Command::shell(""), 2)
                .await
                .map(|finished| assert!(finished.stdout.len() <= 2));
        }
        2 => agent.exec(Command::shell("")).await?.2,
        3 => agent.attach(1, Offsets::default(), true).await?.1,
        4 => {
            let (_, mut download) = agent.files(Access::default()).read("a").await?;
            while download.next().await?.is_some() {}
            return Ok(());
        }
        5 => return agent.files(Access::default()).list("/").await.map(drop),
        6 => return agent.processes().await.map(drop),
        _ => return agent.connect(1, true).await.map(drop),
    };
    while output.next().await?.is_some() {}
    Ok(())
}

#[tokio::test]
async fn mangled_replies_end_in_a_result_or_an_error() {
    let (replies, mut random) = (honest_replies(), Random(4));
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..10_000 {
        let which = random.below(replies.len());
        let mut reply = replies[which].clone();
        for _ in 0..=random.below(3) {
            let at = random.below(reply.len());
            match random.below(4) {
                0 => reply[at] = random.below(256) as u8,
                1 => reply[at] ^= 1 << random.below(8),
                2 => drop(reply.splice(at..at, replies[random.below(replies.len())].clone())),
                _ => drop(reply.splice(at..=at, [0xff; 9])),
            }
        }
        let (agent, _theirs) = scripted(&reply);
        *if operate(which, agent).await.is_ok() { &mut accepted } else { &mut refused } += 1;
    }
    assert!(accepted > 500 && refused > 500, "{accepted} accepted, {refused} refused");
}

#[tokio::test]
async fn a_reply_that_is_cut_short_is_never_taken_for_whole() {
    for (which, reply) in honest_replies().iter().enumerate().skip(1) {
        for length in 0..=reply.len() {
            let (agent, _theirs) = scripted(&reply[..length]);
            assert_eq!(operate(which, agent).await.is_ok(), length == reply.len(), "{which} cut at {length}");
        }
    }
}

#[tokio::test]
async fn oversized_replies_are_refused_before_they_are_held() {
    let (agent, _theirs) = scripted(&frame::header(Kind::Message, 1 << 20));
    assert!(matches!(agent.ping().await, Err(Error::Protocol(frame::Error::TooLarge { .. }))));
    let items = vec![""; MAX_ENTRIES + 1];
    let (agent, _theirs) = scripted(&message(&Listing { path: String::new(), items, truncated: false }));
    assert!(matches!(agent.files(Access::default()).search("", "").await, Err(Error::Protocol(_))));
    let (agent, _theirs) =
        scripted(&framed(Kind::Failure, &Failure::new(FailureKind::Other, "\x1b\n".repeat(9999))));
    assert_eq!(agent.ping().await.unwrap_err().to_string(), " ".repeat(1024));
}

#[tokio::test]
async fn another_version_is_told_both_numbers() {
    let served = Served::new();
    let mut stream = UnixStream::connect(served.socket()).await.unwrap();
    stream.write_all(b"SWA\x63").await.unwrap();
    stream.shutdown().await.unwrap();
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).await.unwrap();
    let expected =
        Failure::new(FailureKind::Version, format!("the agent speaks protocol {VERSION} and the host 99"));
    assert_eq!(reply, framed(Kind::Failure, &expected));
    served.agent().await.ping().await.unwrap();
}

#[tokio::test]
async fn outside_a_guest_the_machine_is_left_alone() {
    let served = Served::new();
    assert_eq!(served.agent().await.wait_services().await.unwrap_err().kind(), Some(FailureKind::Invalid));
    let status = std::process::Command::new(env!("CARGO_BIN_EXE_slipway-agent")).output().unwrap().status;
    assert_eq!(status.code(), Some(2));
}
