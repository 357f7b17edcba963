//! Saves, recovery, imports and bundles.

use std::os::unix::fs::{FileExt, MetadataExt};

use slipway_blockstore::*;

use crate::harness::*;

#[tokio::test]
async fn a_save_is_one_instant_and_a_fork_goes_its_own_way() {
    let home = Home::new().await;
    let (volume, guest) = home.attach("source", Root::empty(MIB as u64).unwrap()).await;
    guest.write(0, b"before").await;
    let frozen = volume.freeze().await.unwrap();
    guest.write(0, b"after.").await;
    let saved = frozen.store(SaveOptions::NOW).await.unwrap();
    let root = saved.root();
    saved.committed().await.unwrap();
    assert_eq!(root.to_string().parse::<Root>().unwrap(), root);

    let (_fork, fork) = home.attach("fork", root).await;
    fork.write(6, b"fork").await;
    assert_eq!(fork.read(0, 10).await, b"beforefork");
    assert_eq!(guest.read(0, 10).await, b"after.\0\0\0\0");
    assert_eq!(&home.contents(root).await[..10], b"before\0\0\0\0");
}

#[tokio::test]
async fn an_idle_or_rewritten_disk_uploads_nothing() {
    let home = Home::new().await;
    let model = noise(1, MIB);
    let base = home.import(&model).await;
    let (volume, guest) = home.attach("disk", base).await;
    let objects = home.files("bucket").len();
    guest.read(0, MIB).await;
    guest.flush().await;
    assert!(!volume.status().borrow().changed);
    assert_eq!(home.save(&volume).await, base);

    guest.write(BLOCK, &model[BLOCK..9 * BLOCK]).await;
    soon(volume.changed()).await;
    assert_eq!(home.save(&volume).await, base);
    assert!(!volume.status().borrow().changed);
    assert_eq!(home.files("bucket").len(), objects);
    assert_eq!(home.files("store/overlays").len(), 1);
}

#[tokio::test]
async fn a_killed_disk_keeps_what_it_flushed() {
    let mut home = Home::new().await;
    let base = Root::empty(MIB as u64).unwrap();
    let (volume, guest) = home.attach("disk", base).await;
    guest.write(0, b"first").await;
    guest.flush().await;
    drop(guest);

    let guest = Guest::new(volume.link().await.unwrap(), None);
    guest.write(5, b" second").await;
    guest.flush().await;
    drop((guest, volume));
    home.restart().await;
    assert_eq!(home.store.volumes(), ["disk"]);
    let volume = home.store.volume("disk", domain(), base).await.unwrap();
    soon(volume.changed()).await;
    assert_eq!(&home.contents(home.save(&volume).await).await[..12], b"first second");
    assert!(home.store.volumes().is_empty() && home.files("store/overlays").is_empty());

    let guest = Guest::new(volume.link().await.unwrap(), None);
    guest.write(0, b"third").await;
    soon(volume.changed()).await;
    home.store.discard("disk").await.unwrap();
    assert!(home.files("store/overlays").is_empty());
    assert_eq!(volume.freeze().await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_save_that_is_dropped_at_any_step_is_part_of_the_next() {
    let home = Home::new().await;
    let (volume, guest) = home.attach("disk", Root::empty(MIB as u64).unwrap()).await;
    guest.write(0, b"a").await;
    drop(futures::FutureExt::now_or_never(volume.freeze()));
    guest.write(BLOCK, b"b").await;
    drop(volume.freeze().await.unwrap());
    guest.write(2 * BLOCK, b"c").await;
    drop(volume.save(SaveOptions::NOW).await.unwrap());
    guest.write(3 * BLOCK, b"d").await;
    let saved = home.contents(home.save(&volume).await).await;
    assert_eq!(saved.iter().step_by(BLOCK).take(4).copied().collect::<Vec<_>>(), b"abcd");
}

#[tokio::test]
async fn blocks_are_stored_once_in_a_domain_and_never_shared_between_two() {
    let mut home = Home::new().await;
    let (large, small) = (noise(1, 9 * MIB), noise(2, 8 * BLOCK));
    assert_eq!(home.import_to(domain(), &large.repeat(2)).await.1.new_bytes, large.len() as u64);
    home.import(&small).await;
    home.restart().await;
    let moved = [&small, &large[MIB..], &large[..MIB]].concat();
    let (root, figures) = home.import_to(domain(), &moved).await;
    assert_eq!((figures.new_bytes, figures.written_bytes), (0, moved.len() as u64));
    assert_same(&home.contents(root).await, &moved);
    assert_eq!(home.import_to(Domain::named("other"), &small).await.1.new_bytes, small.len() as u64);
}

#[tokio::test]
async fn a_bundle_is_adopted_by_links_and_shared_by_every_domain() {
    let scratch = tempfile::tempdir().unwrap();
    let (raw, built, bundle) =
        (scratch.path().join("raw"), scratch.path().join("built"), scratch.path().join("bundle"));
    let mut model = vec![0; 40 * MIB + 100];
    let file = std::fs::File::create(&raw).unwrap();
    for (offset, len) in [(5, MIB), (20 * MIB, 3 * BLOCK), (40 * MIB, 100)] {
        model[offset..offset + len].copy_from_slice(&noise(offset as u64, len));
        file.write_all_at(&model[offset..offset + len], offset as u64).unwrap();
    }
    let root = Bundle::build(&raw, &built).unwrap();
    std::fs::rename(built, &bundle).unwrap();

    for encrypt in [false, true] {
        let mut home = Home::with(None, |config| config.encrypt = encrypt).await;
        assert_eq!(home.store.adopt(&bundle).await.unwrap().root, root);
        assert_eq!(home.store.adopt(&bundle).await.unwrap().figures.stored_bytes, 0);
        let linked = |path: &std::path::PathBuf| path.metadata().unwrap().nlink() > 1;
        assert!(home.files("store/cache").iter().all(linked));
        assert_eq!(home.files("bucket/packs").iter().all(linked), !encrypt);

        home.restart().await;
        let (_volume, guest) = home.attach("disk", root).await;
        assert_same(&guest.read(0, model.len()).await, &model);
        assert_eq!(home.import_to(domain(), &model[BLOCK..MIB]).await.1.new_bytes, 0);
        home.store.evict().await.unwrap();
        assert_same(&home.contents(root).await, &model);

        let imported = home.store.import(domain(), std::fs::File::open(&raw).unwrap(), drop).await.unwrap();
        assert_same(&home.contents(imported.root).await, &model);
    }
}

#[tokio::test]
async fn bad_input_is_refused_by_name() {
    let home = Home::new().await;
    let root = Root::empty(MIB as u64).unwrap();
    for id in ["", "..", "a/b", &"x".repeat(129)] {
        assert_eq!(home.store.attach(id, domain(), root).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    let _open = home.store.volume("disk", domain(), root).await.unwrap();
    assert_eq!(home.store.attach("disk", domain(), root).await.unwrap_err().kind(), ErrorKind::Conflict);
    assert!(Root::empty(MAX_DISK_SIZE + 1).is_err() && root.grown(1).is_err());
    assert!(home.store.writer(domain(), root).write(1, vec![0; BLOCK].into()).await.is_err());
    assert!(home.store.reader(root).read_at(MIB as u64, 1).await.is_err());
    assert!(home.store.put_record("../keys/check", b"").await.is_err());

    let newer = root.to_string().replace("v1-", "v2-").parse::<Root>().unwrap_err();
    assert_eq!(
        newer.to_string(),
        "the snapshot's root has format version 2, and this release reads version 1"
    );
    let refused = Bucket::open("s3://bucket/prefix", [], &Default::default()).unwrap_err().to_string();
    assert!(refused.contains("AWS_ACCESS_KEY_ID"), "{refused}");
}
