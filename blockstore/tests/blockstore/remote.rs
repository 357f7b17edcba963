//! Hydration, the bounded cache, and a bucket that misbehaves.

use futures::future::try_join_all;
use slipway_blockstore::*;

use crate::faulty::{Fault, Faulty};
use crate::harness::*;

async fn settled(volume: &Volume) -> Hydration {
    *soon(volume.hydration().wait_for(|now| now.state != HydrationState::Running)).await.unwrap()
}

#[tokio::test]
async fn a_cold_disk_hydrates_and_then_needs_no_bucket() {
    let (faulty, bucket) = Faulty::remote();
    let mut home = Home::with(Some(bucket), |_| {}).await;
    let bytes = noise(1, 6 * MIB);
    let root = home.import(&bytes).await;
    let (volume, guest) = home.attach("disk", root).await;
    assert_same(&guest.read(5 * MIB, BLOCK).await, &bytes[5 * MIB..][..BLOCK]);
    let hydration = settled(&volume).await;
    assert_eq!((hydration.percent(), hydration.present_bytes), (100, hydration.total_bytes));
    assert!(faulty.take_reads().1 < bytes.len() as u64 * 103 / 100, "something was fetched twice");

    home.store.close().await;
    drop((volume, guest));
    faulty.set(Fault::Down);
    home.restart().await;
    let (volume, guest) = home.attach("disk", root).await;
    assert_same(&guest.read(0, bytes.len()).await, &bytes);
    assert_eq!(settled(&volume).await.percent(), 100);
}

#[tokio::test]
async fn misses_share_a_fetch_and_reads_in_a_row_are_read_ahead() {
    let (faulty, bucket) = Faulty::remote();
    let home =
        Home::with(Some(bucket), |config| (config.hydrate, config.pack_bytes) = (false, 64 << 20)).await;
    let bytes = noise(1, 16 * MIB);
    let root = home.import(&bytes).await;
    let (one, two) = (home.attach("one", root).await, home.attach("two", root).await);
    one.1.read(15 * MIB, 1).await;
    faulty.take_reads();
    let reads = (0..16).flat_map(|_| [&one.1, &two.1]).map(|guest| guest.try_read(14 * MIB, BLOCK));
    try_join_all(reads).await.unwrap();
    assert!(faulty.take_reads().1 < 400 << 10, "the frame and one read-ahead at most");

    for at in (0..12 * MIB).step_by(4 * BLOCK) {
        assert_same(&one.1.read(at, 4 * BLOCK).await, &bytes[at..at + 4 * BLOCK]);
    }
    let (requests, _) = faulty.take_reads();
    assert!(requests <= 24, "{requests} requests for 192 frames");
}

#[tokio::test]
async fn a_cold_start_fetches_what_the_last_one_read_in_a_few_requests() {
    let (faulty, bucket) = Faulty::remote();
    let mut home = Home::with(Some(bucket), |config| config.hydrate = false).await;
    let mut model = noise(1, 24 * MIB);
    let mut root = home.import(&model).await;
    let mut random = Random(1);
    let wanted: Vec<_> = (0..200).map(|_| random.below(model.len() / BLOCK) * BLOCK).collect();
    for start in 0..3 {
        home.store.evict().await.unwrap();
        home.restart().await;
        faulty.take_reads();
        let (volume, guest) = home.attach("disk", root).await;
        for &at in &wanted {
            assert_same(&guest.read(at, BLOCK).await, &model[at..at + BLOCK]);
        }
        // The key, and at most two sets.
        let (requests, bytes) = faulty.take_reads();
        let read = (wanted.len() * BLOCK) as u64;
        assert!(start == 0 || requests <= 3 && bytes < read * 5 / 4, "{requests} requests for {bytes} bytes");
        volume.started();
        for save in 0..20 {
            let at = wanted[random.below(20)];
            model[at..at + BLOCK].copy_from_slice(&noise(random.next(), BLOCK));
            guest.write(at, &model[at..at + BLOCK]).await;
            let figures;
            (root, figures) = home
                .save_with(
                    &volume,
                    if (save, start) == (19, 0) { SaveOptions::LAST } else { SaveOptions::ROUTINE },
                )
                .await;
            assert!(save == 0 && start == 0 || figures.stored_bytes < read / 2, "{figures:?}");
        }
        // A stop that has nothing new to save brings the set up to date, if it is not.
        let (last, _) = home.save_with(&volume, SaveOptions::LAST).await;
        assert_eq!(last == root, start == 0);
        root = last;
        drop(guest);
        home.store.discard("disk").await.unwrap();
        home.collect(&[root]).await;
    }
    assert_eq!(home.store.check(&[root]).await.unwrap().problems, [""; 0]);
}

#[tokio::test]
async fn a_disk_larger_than_the_cache_works() {
    let home = Home::with(None, |config| config.cache_bytes = 3 * MIB as u64).await;
    let mut model = noise(1, 12 * MIB);
    let (volume, guest) = home.attach("disk", home.import(&model).await).await;
    assert_eq!(settled(&volume).await.state, HydrationState::CacheFull);
    model[..6 * MIB].copy_from_slice(&noise(2, 6 * MIB));
    guest.write(0, &model[..6 * MIB]).await;
    home.save(&volume).await;
    assert_same(&guest.read(0, model.len()).await, &model);
    let mut random = Random(1);
    for at in (0..300).map(|_| random.below(model.len() - BLOCK)) {
        assert_same(&guest.read(at, BLOCK).await, &model[at..at + BLOCK]);
    }
    soon(async {
        while home.store.stats(&[]).await.unwrap().cached_bytes > 3 * MIB as u64 {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_block_that_is_missing_or_altered_is_an_error_and_is_never_cached() {
    for remote in [false, true] {
        let faulty = Faulty::remote().0;
        let bucket = Bucket::custom(faulty.clone(), remote);
        let home = Home::with(Some(bucket), |config| config.hydrate = false).await;
        let bytes = noise(1, MIB / 2);
        let (_volume, guest) = home.attach("disk", home.import(&bytes).await).await;
        for fault in [Fault::Missing, Fault::Empty, Fault::Altered] {
            home.store.evict().await.unwrap();
            // The Disk hears of the eviction before it gets the answer to a switch.
            drop(_volume.freeze().await.unwrap());
            faulty.set(fault);
            assert_eq!(guest.try_read(0, MIB / 2).await, Err(IoError::Unavailable), "{fault:?}");
            faulty.set(Fault::None);
            assert_same(&guest.read(0, MIB / 2).await, &bytes);
        }
    }
}

#[tokio::test]
async fn in_an_outage_a_miss_waits_and_saves_queue() {
    let (faulty, bucket) = Faulty::remote();
    let home = Home::with(Some(bucket), |config| config.hydrate = false).await;
    let mut model = noise(1, 2 * MIB);
    let base = home.import(&model).await;
    let (volume, guest) = home.attach("disk", base).await;
    guest.read(0, BLOCK).await;

    faulty.set(Fault::Down);
    let missed = guest.try_read(2 * MIB - BLOCK, BLOCK);
    // By the sixth try it has waited far longer than it would for damage.
    faulty.touched(6).await;
    for minute in 1..40 {
        model[minute * BLOCK..][..BLOCK].copy_from_slice(&noise(100 + minute as u64, BLOCK));
        guest.write(minute * BLOCK, &model[minute * BLOCK..][..BLOCK]).await;
        guest.flush().await;
        assert_eq!(volume.save(SaveOptions::ROUTINE).await.unwrap_err().kind(), ErrorKind::Unavailable);
    }
    assert_same(&guest.read(0, 40 * BLOCK).await, &model[..40 * BLOCK]);
    assert_eq!((volume.base(), guest.with(|disk| disk.in_flight()).await), (base, 1));
    assert_eq!(home.files("store/overlays").len(), 17);

    faulty.set(Fault::None);
    assert_same(&missed.await.unwrap(), &model[2 * MIB - BLOCK..]);
    let root = home.save(&volume).await;
    home.collect(&[root]).await;
    home.store.evict().await.unwrap();
    assert_same(&home.contents(root).await, &model);
}
