//! A host disk that really is full: a small tmpfs, in a mount namespace of the test's own.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use slipway_blockstore::*;

use crate::harness::*;

fn fill(path: &Path) {
    let mut file = std::fs::File::options().append(true).create(true).open(path).unwrap();
    while file.write_all(&[1; BLOCK]).is_ok() {}
}

#[tokio::test]
async fn a_full_disk_stalls_writes_loses_nothing_and_still_saves_and_deletes() {
    const INSIDE: &str = "SLIPWAY_TEST_SMALL_DISK";
    if std::env::var_os(INSIDE).is_none() {
        let folder = tempfile::tempdir().unwrap();
        let inside = Command::new("unshare")
            .args([
                "--map-root-user",
                "--mount",
                "sh",
                "-c",
                r#"mount -t tmpfs -o size=24m small "$TMPDIR" && exec "$@""#,
                "sh",
            ])
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .envs([(INSIDE, folder.path()), ("TMPDIR", folder.path())])
            .output()
            .expect("this test needs unshare, from util-linux");
        let said = String::from_utf8_lossy(&[inside.stdout, inside.stderr].concat()).into_owned();
        return assert!(inside.status.success() && said.contains("1 passed"), "{said}");
    }
    let home = Home::with(None, |config| config.reserve_bytes = 3 * MIB as u64).await;
    let filler = home.folder.path().join("filler");
    let mut model = vec![0; 8 * MIB];
    let (volume, guest) = home.attach("disk", Root::empty(model.len() as u64).unwrap()).await;
    let mut status = volume.status();
    model[..MIB].copy_from_slice(&noise(1, MIB));
    guest.write(0, &model[..MIB]).await;

    fill(&filler);
    let stalled = guest.submit(Verb::Write, MIB as u64, noise(2, 5 * MIB), BLOCK);
    soon(status.wait_for(|status| status.stalled == Some(Stall::NoSpace))).await.unwrap();
    assert_same(&guest.read(0, MIB).await, &model[..MIB]);
    // The reserve has room for this save, and the stalled write does not get it.
    assert_same(&home.contents(home.save(&volume).await).await, &model);
    assert_eq!(guest.with(|disk| disk.in_flight()).await, 1);

    std::fs::remove_file(&filler).unwrap();
    stalled.await.unwrap();
    model[MIB..6 * MIB].copy_from_slice(&noise(2, 5 * MIB));
    guest.flush().await;
    home.store.evict().await.unwrap();
    fill(&filler);
    let failed = volume.save(SaveOptions::LAST).await.unwrap_err();
    assert!(failed.kind() == ErrorKind::NoSpace && failed.report().contains("No space left"), "{failed:?}");

    std::fs::remove_file(&filler).unwrap();
    assert_same(&home.contents(home.save(&volume).await).await, &model);
    fill(&filler);
    drop(guest);
    home.store.discard("disk").await.unwrap();
    home.collect(&[]).await;
    assert!(
        ["bucket/packs", "store/overlays", "store/cache"].iter().all(|folder| home.files(folder).is_empty())
    );
}
