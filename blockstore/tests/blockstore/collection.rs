//! Collection, thinning, compaction and checks.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use slipway_blockstore::*;
use tokio::sync::oneshot;

use crate::faulty::{Fault, Faulty};
use crate::harness::*;

/// Every third block of `bytes`.
fn thirds(bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(BLOCK).step_by(3).flatten().copied().collect()
}

#[tokio::test]
async fn nothing_that_only_a_deleted_disk_used_is_left_anywhere() {
    let home = Home::new().await;
    let all = noise(1, 2 * MIB);
    let (volume, guest) = home.attach("deleted", Root::empty(2 * MIB as u64).unwrap()).await;
    guest.write(0, &all).await;
    home.save(&volume).await;
    guest.write(0, &noise(2, BLOCK)).await;
    let kept = home.import(&thirds(&all)).await;
    let (_open, reader) = home.attach("kept", kept).await;
    assert_same(&reader.read(0, kept.size() as usize).await, &thirds(&all));
    assert!(home.holds(&all[BLOCK..]) && home.holds(&noise(2, BLOCK)));

    drop(guest);
    home.store.discard("deleted").await.unwrap();
    let collected = home.collect(&[kept]).await;
    assert_eq!((collected.thinned_packs, collected.deleted_packs, collected.skipped_packs), (2, 1, 0));
    for gone in [&all[BLOCK..], &all[all.len() - BLOCK..], &noise(2, BLOCK)] {
        assert!(!home.holds(gone));
    }
    assert_same(&reader.read(0, kept.size() as usize).await, &thirds(&all));
    assert_eq!(home.collect(&[kept]).await, Collected::default());

    let stats = home.store.stats(&[kept, kept]).await.unwrap();
    let in_bucket: u64 = home.files("bucket/packs").iter().map(|path| path.metadata().unwrap().len()).sum();
    assert_eq!((stats.logical_bytes, stats.stored_bytes), (2 * kept.size(), in_bucket));

    // The index still has the thinned blocks, and must not be believed.
    let (again, figures) = home.import_to(domain(), &all).await;
    assert_eq!(figures.new_bytes, all.len() as u64 - kept.size());
    home.store.evict().await.unwrap();
    assert_same(&home.contents(again).await, &all);
    assert_eq!(home.store.check(&[kept, again]).await.unwrap().problems, [""; 0]);
}

#[tokio::test]
async fn a_routine_collection_leaves_a_pack_that_is_mostly_alive() {
    let home = Home::new().await;
    let bytes = noise(1, MIB / 2);
    home.import(&bytes).await;
    let kept = home.import(&bytes[BLOCK..]).await;
    assert_eq!(home.store.collect(false, async { Ok(vec![kept]) }).await.unwrap(), Collected::default());
    assert_eq!(home.collect(&[kept]).await.thinned_packs, 1);
}

#[tokio::test]
async fn a_save_that_reuses_blocks_after_a_collector_has_read_its_roots_keeps_them() {
    let bytes = noise(1, 2 * MIB);
    for partly_alive in [false, true] {
        let home = Home::new().await;
        home.import(&bytes).await;
        let roots = Vec::from_iter(partly_alive.then_some(home.import(&thirds(&bytes)).await));
        let ((read, was_read), (resume, resumed)) = (oneshot::channel(), oneshot::channel());
        let held = async move {
            read.send(()).unwrap();
            Ok(resumed.await.map(|()| roots)?)
        };
        let save = async {
            was_read.await.unwrap();
            let saved = home.import_to(domain(), &bytes).await;
            resume.send(()).unwrap();
            saved
        };
        let (collected, (root, figures)) = tokio::join!(home.store.collect(true, held), save);
        assert_eq!((collected.unwrap().skipped_packs, figures.new_bytes), (2, 0));
        home.store.evict().await.unwrap();
        assert_same(&home.contents(root).await, &bytes);
    }
}

#[tokio::test]
async fn a_collector_held_at_its_first_change_to_the_bucket_harms_no_save_on_another_host() {
    let bytes = noise(1, MIB / 2);
    for partly_alive in [false, true] {
        let (faulty, bucket) = Faulty::remote();
        let home = Home::with(Some(bucket), |_| {}).await;
        home.import(&bytes).await;
        let roots = Vec::from_iter(partly_alive.then_some(home.import(&thirds(&bytes)).await));
        let mut other =
            config(&home.folder.path().join("other"), Bucket::custom(faulty.objects.clone(), true));
        other.key_file = home.config.key_file.clone();
        let other = Store::open(other, home.catalog.clone()).await.unwrap();
        other.writer(domain(), Root::empty(0).unwrap()).finish().await.unwrap();

        faulty.set(Fault::Held);
        let save = async {
            faulty.touched(1).await;
            let mut writer = other.writer(domain(), Root::empty(bytes.len() as u64).unwrap());
            writer.write(0, bytes.clone().into()).await.unwrap();
            let stored = writer.finish().await.unwrap();
            home.catalog.verify(&stored.ticket).unwrap();
            faulty.set(Fault::None);
            stored
        };
        let (_, stored) = tokio::join!(home.collect(&roots), save);
        assert_eq!(stored.figures.new_bytes == 0, partly_alive);
        home.store.evict().await.unwrap();
        assert_same(&home.contents(stored.root).await, &bytes);
    }
}

#[tokio::test]
async fn a_save_in_flight_is_safe_until_it_expires_and_then_cannot_commit() {
    for (save_limit, survives) in [(Duration::from_secs(3600), true), (Duration::ZERO, false)] {
        let home = Home::with(None, |config| config.save_limit = save_limit).await;
        let (volume, guest) = home.attach("disk", Root::empty(MIB as u64).unwrap()).await;
        guest.write(0, &noise(1, MIB)).await;
        let saved = volume.save(SaveOptions::NOW).await.unwrap();
        assert_eq!(home.collect(&[]).await.deleted_packs == 0, survives);
        assert_eq!(home.catalog.verify(saved.ticket()).is_ok(), survives);
        drop(saved);
        let root = home.save(&volume).await;
        home.store.evict().await.unwrap();
        assert_same(&home.contents(root).await, &noise(1, MIB));
    }
}

#[tokio::test]
async fn an_old_backup_of_the_catalog_collects_nothing() {
    let home = Home::new().await;
    home.import(&noise(1, MIB)).await;
    let backup = Arc::new(home.catalog.backup());
    let unknown = home.import(&noise(1, 2 * MIB)).await;
    let stale = Store::open(home.config.clone(), backup.clone()).await.unwrap();
    let refused = stale.collect(true, async { Ok(Vec::new()) }).await.unwrap_err();
    assert!(refused.kind() == ErrorKind::Refused && refused.to_string().contains("old backup"), "{refused}");

    let restored = Store::restore(home.config.clone(), backup).await.unwrap();
    restored.collect(true, async { Ok(vec![unknown]) }).await.unwrap();
    assert_same(&restored.reader(unknown).read_at(0, 2 * MIB).await.unwrap(), &noise(1, 2 * MIB));
}

#[tokio::test]
async fn a_disk_that_is_saved_often_stays_in_few_packs() {
    let home = Home::with(Some(Faulty::remote().1), |config| config.pack_bytes = 64 << 20).await;
    let mut model = vec![0; 40 * MIB];
    let (volume, guest) = home.attach("disk", Root::empty(model.len() as u64).unwrap()).await;
    let mut random = Random(1);
    for _ in 0..100 {
        let at = random.below(model.len() / BLOCK) * BLOCK;
        model[at..at + BLOCK].copy_from_slice(&noise(random.next(), BLOCK));
        guest.write(at, &model[at..at + BLOCK]).await;
        home.save_with(&volume, SaveOptions::ROUTINE).await;
    }
    let root = volume.base();
    drop(volume);
    home.collect(&[root]).await;
    assert!(home.store.stats(&[]).await.unwrap().packs <= 18);

    let compacted = home.store.compact(domain(), root).await.unwrap();
    compacted.ticket.release().await;
    home.collect(&[compacted.root]).await;
    assert_eq!(home.store.stats(&[]).await.unwrap().packs, 1);
    home.store.evict().await.unwrap();
    assert_same(&home.contents(compacted.root).await, &model);
}

fn flip(path: &std::path::Path, offset: u64) {
    let (file, mut byte) = (std::fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 3], offset).unwrap();
}

#[tokio::test]
async fn a_check_names_the_snapshots_that_damage_touches() {
    let home = Home::new().await;
    let bytes = noise(1, MIB / 2);
    let whole = home.import(&bytes).await;
    let pack = home.files("bucket/packs").pop().unwrap();
    let (start, other) = (home.import(&bytes[..MIB / 8]).await, home.import(&noise(2, BLOCK)).await);
    let roots = [whole, start, other];

    home.contents(start).await;
    let cached = home.files("store/cache").into_iter().max_by_key(|path| path.metadata().unwrap().len());
    flip(&cached.unwrap(), 33 * BLOCK_SIZE);
    let checked = home.store.check(&roots).await.unwrap();
    assert_eq!((checked.dropped_cache_files, checked.problems.len(), checked.damaged_roots.len()), (1, 0, 0));
    assert_same(&home.contents(start).await, &bytes[..MIB / 8]);

    flip(&pack, 300_000);
    let checked = home.store.check(&roots).await.unwrap();
    assert_eq!((checked.problems.len(), checked.damaged_roots), (1, vec![whole]));
    let refused = home.store.reader(whole).read_at(0, MIB / 2).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Damaged);

    flip(&pack, 6);
    home.store.evict().await.unwrap();
    let refused = home.store.reader(whole).read_at(0, 1).await.unwrap_err().to_string();
    assert!(refused.contains("has format version 2, and this release reads version 1"), "{refused}");

    std::fs::remove_file(&pack).unwrap();
    let checked = home.store.check(&roots).await.unwrap();
    assert_eq!(checked.damaged_roots, [whole, start]);
    assert!(checked.problems[0].contains("missing"), "{checked:?}");
    // With a tree unreadable, nobody knows what is dead.
    assert!(home.store.collect(true, async { Ok(vec![whole]) }).await.is_err());
    assert_same(&home.contents(other).await, &noise(2, BLOCK));
}

#[tokio::test]
async fn a_copy_to_another_domain_needs_nothing_of_the_first() {
    let home = Home::new().await;
    let (image, _) = home.import_to(Domain::PUBLIC, &noise(1, MIB)).await;
    let (volume, guest) = home.attach("disk", image.grown(2 * MIB as u64).unwrap()).await;
    guest.write(MIB, &noise(2, MIB)).await;
    let root = home.save(&volume).await;
    drop(volume);
    let used = [0..(MIB + 10) as u64, (2 * MIB - BLOCK) as u64..u64::MAX];
    let copy = home.store.copy(root, Domain::named("other"), Some(&used)).await.unwrap();
    assert_eq!(copy.figures.new_bytes, 2 * BLOCK_SIZE);

    home.collect(&[]).await;
    let mut expected = [noise(1, MIB), noise(2, MIB)].concat();
    assert!(!home.holds(&expected[MIB + BLOCK..]));
    expected[MIB + BLOCK..2 * MIB - BLOCK].fill(0);
    assert_same(&home.contents(copy.root).await, &expected);
}
