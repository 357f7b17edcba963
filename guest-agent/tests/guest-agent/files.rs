use std::fs;

use slipway_guest_agent::client::{Download, Error};
use slipway_guest_agent::protocol::{Access, Entry, FailureKind};

use crate::{Random, Served};

async fn whole(mut download: Download) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some(piece) = download.next().await.unwrap() {
        bytes.extend_from_slice(&piece);
    }
    bytes
}

async fn write(served: &Served, name: &str, mode: Option<u32>, bytes: &[u8]) -> Result<Entry, Error> {
    let mut upload = served.files().await.write(&served.path(name), mode).await?;
    upload.write(bytes).await?;
    upload.finish().await
}

async fn unpack(served: &Served, name: &str, archive: &[u8]) -> Result<Entry, Error> {
    let mut upload = served.files().await.unpack(&served.path(name)).await?;
    upload.write(archive).await?;
    upload.finish().await
}

fn kind<T: std::fmt::Debug>(result: Result<T, Error>) -> FailureKind {
    result.unwrap_err().kind().unwrap()
}

#[tokio::test]
async fn a_file_comes_back_as_it_was_written() {
    let served = Served::new();
    for bytes in [Vec::new(), Random(2).bytes(3 << 20)] {
        let written = write(&served, "new/folder/file", Some(0o770), &bytes).await.unwrap();
        assert_eq!((written.name(), written.size, written.mode), ("file", bytes.len() as u64, 0o770));
        let (entry, download) = served.files().await.read(&written.path).await.unwrap();
        assert!(entry == written && whole(download).await == bytes);
    }
}

#[tokio::test]
async fn a_write_keeps_the_mode_and_every_link() {
    let served = Served::new();
    served.sh("echo old | tee a b; chmod 700 a; ln -s a soft; ln b hard").await;
    write(&served, "soft", None, b"one").await.unwrap();
    write(&served, "hard", None, b"two").await.unwrap();
    assert_eq!(served.sh("cat a b; stat -c %a a; readlink soft").await, "onetwo700\na\n");
}

#[tokio::test]
async fn an_abandoned_upload_leaves_the_old_file() {
    let served = Served::new();
    served.sh("echo old > file").await;
    let mut upload = served.files().await.write(&served.path("file"), None).await.unwrap();
    upload.write(&[0; 4 << 20]).await.unwrap();
    drop(upload);
    assert_eq!(served.sh("while [ -e .slipway-* ]; do sleep 0.01; done; cat file").await, "old\n");
}

#[tokio::test]
async fn what_is_no_regular_file_is_refused_at_once() {
    let served = Served::new();
    served.sh("mkfifo pipe; mkdir folder").await;
    let missing = served.files().await.read(&served.path("missing")).await.unwrap_err();
    assert!(missing.to_string().ends_with("missing: No such file or directory"), "{missing}");
    for name in ["pipe", "folder", "/dev/zero"] {
        assert_eq!(kind(served.files().await.read(&served.path(name)).await), FailureKind::Invalid);
    }
    assert_eq!(kind(write(&served, "folder", None, &[0; 4 << 20]).await), FailureKind::Invalid);
}

#[tokio::test]
async fn confinement_follows_links() {
    let served = Served::new();
    served.sh("ln -s /usr out; ln -s /usr/no-such-file dangling; ln -s loop loop").await;
    let confined = async || served.agent().await.files(Access { user: None, confined: true });
    for name in ["out/bin", "dangling", "../../usr", "missing/../out", "/tmp-not"] {
        assert_eq!(
            kind(confined().await.list(&served.path(name)).await),
            FailureKind::OutsideConfinement,
            "{name}"
        );
    }
    assert_eq!(kind(confined().await.read(&served.path("loop")).await), FailureKind::Other);
    assert_eq!(
        confined().await.delete(&served.path("dangling"), false).await.unwrap(),
        served.path("dangling")
    );
    assert_eq!(kind(confined().await.delete(&served.path(".."), false).await), FailureKind::Invalid);
}

#[tokio::test]
async fn folders_are_made_listed_moved_and_deleted() {
    let served = Served::new();
    let (a, b) = (served.path("top/a"), served.path("top/b"));
    assert_eq!(served.files().await.make_folder(&a, Some(0o700)).await.unwrap().mode, 0o700);
    served.sh("touch top/b; ln -s a top/c").await;
    assert_eq!(served.files().await.set_mode(&b, 0o600).await.unwrap().mode, 0o600);
    let listing = served.files().await.list(&served.path("top")).await.unwrap();
    let seen: Vec<_> =
        listing.items.iter().map(|entry| (entry.name(), entry.is_folder, entry.is_symlink)).collect();
    assert_eq!(seen, [("a", true, false), ("b", false, false), ("c", true, true)]);
    assert_eq!(
        kind(served.files().await.rename(&b, &served.path("top/c"), false).await),
        FailureKind::AlreadyExists
    );
    assert_eq!(served.files().await.rename(&b, &served.path("top/d/e"), false).await.unwrap().name(), "e");
    assert_eq!(kind(served.files().await.delete(&served.path("top"), false).await), FailureKind::Invalid);
    served.files().await.delete(&served.path("top"), true).await.unwrap();
    assert_eq!(kind(served.files().await.stat(&a).await), FailureKind::NotFound);
}

#[tokio::test]
async fn text_is_found_and_replaced() {
    let served = Served::new();
    served
        .sh(r"mkdir -p t/d; printf 'one\ntwo 22\n\377two' > t/d/a.rs; printf '\0two' > t/b.bin; seq 2000 > n")
        .await;
    let (top, file) = (served.path("t"), served.path("t/d/a.rs"));
    assert_eq!(served.files().await.search(&top, "*.rs").await.unwrap().items, [file.as_str()]);
    let lines = async |pattern, regex| {
        let found = served.files().await.find(&top, pattern, regex).await.unwrap();
        found.items.iter().map(|found| found.line).collect::<Vec<_>>()
    };
    assert_eq!(
        (lines("two", false).await, lines(r"\d+$", true).await, lines(".", false).await),
        (vec![2, 3], vec![2], vec![])
    );
    assert_eq!(kind(served.files().await.find(&top, "(", true).await), FailureKind::Invalid);
    let many = served.files().await.find(&served.path("n"), "", false).await.unwrap();
    assert!(many.truncated && many.items.len() == 1000);
    let results =
        served.files().await.replace(vec![served.path("missing"), file.clone()], "two", "2").await.unwrap();
    assert!(results[0].outcome.is_err() && results[1].outcome == Ok(2));
    assert_eq!(fs::read(file).unwrap(), b"one\n2 22\n\xff2");
}

#[tokio::test]
async fn a_folder_keeps_modes_times_and_links_both_ways() {
    let served = Served::new();
    let long = "n".repeat(200);
    served
        .sh(&format!(
            "mkdir -p from/ro from/empty; cd from; seq 99999 > ro/{long}; echo x > run; chmod 4777 run"
        ))
        .await;
    served
        .sh("cd from; ln -s /nowhere link; ln run same; chmod 555 ro; find . -exec touch -hd 2001-02-03 {} +")
        .await;
    let describe = async |name| {
        served.sh(&format!("cd {name}; find * -printf '%p %y %m %T@ %l\n' | sort; cat ro/* same")).await
    };
    let archive =
        whole(served.files().await.pack(&served.path("from"), Some("copy".into())).await.unwrap().1).await;
    for _ in 0..2 {
        served.sh("chmod -Rf u+w to/copy/ro; true").await;
        unpack(&served, "to", &archive).await.unwrap();
        assert_eq!(describe("to/copy").await, describe("from").await);
    }
    served.sh("tar -C from -cf gnu.tar .").await;
    unpack(&served, "gnu", &fs::read(served.path("gnu.tar")).unwrap()).await.unwrap();
    assert_eq!(describe("gnu").await, describe("from").await);
    served.sh("chmod u+w {from,gnu,to/copy}/ro").await;
}

#[tokio::test]
async fn an_archive_cannot_leave_its_destination_or_end_early() {
    let served = Served::new();
    served.sh("mkdir in outside; echo x > outside/f; cd in; ln -s ../outside link; seq 9999 > big").await;
    served
        .sh("cd in; tar -Pcf ../up.tar ../outside/f; tar -cf ../link.tar link link/f; rm ../outside/f")
        .await;
    served.sh("tar -C in -c big | head -c 9000 > cut.tar").await;
    for name in ["up.tar", "link.tar", "cut.tar"] {
        assert_eq!(
            kind(unpack(&served, "to", &fs::read(served.path(name)).unwrap()).await),
            FailureKind::Invalid,
            "{name}"
        );
    }
    assert_eq!(served.sh("ls outside").await, "");
}
