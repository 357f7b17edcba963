//! The data path.

use futures::future::try_join_all;
use slipway_blockstore::*;

use crate::harness::*;

#[tokio::test]
async fn random_requests_of_any_alignment_match_a_plain_array() {
    for seed in 0..4 {
        let home = Home::new().await;
        let mut random = Random(seed);
        // It crosses a leaf's edge, and ends inside a block.
        let size = 16 * MIB + 300 * 1024 + 512;
        let mut model = vec![0; size];
        model[15 * MIB..].copy_from_slice(&noise(seed, size - 15 * MIB));
        let (volume, guest) = home.attach("disk", home.import(&model).await).await;
        for step in 0..400 {
            let unit = [1, 512, BLOCK][random.below(3)];
            let offset = (size - 1 - random.below(MIB)) / unit * unit;
            let len = ((random.below(100_000) / unit + 1) * unit).min(size - offset);
            let (range, part) = (offset..offset + len, [usize::MAX, BLOCK, 37][random.below(3)]);
            match random.below(20) {
                0..8 => {
                    model[range.clone()].copy_from_slice(&noise(random.next(), len));
                    guest.submit(Verb::Write, offset as u64, model[range].into(), part).await.unwrap();
                }
                8 => {
                    guest.run(Verb::WriteZeroes(len as u64), offset).await;
                    model[range].fill(0);
                }
                9 => {
                    guest.run(Verb::Discard(len as u64), offset).await;
                    let end = if range.end == size { size } else { range.end / BLOCK * BLOCK };
                    model[offset.next_multiple_of(BLOCK).min(end)..end].fill(0);
                }
                10 => guest.flush().await,
                11 if step % 4 == 0 => drop(home.save_with(&volume, SaveOptions::ROUTINE).await),
                12 if step % 4 == 0 => drop(home.store.evict().await.unwrap()),
                _ => {
                    let read = guest.submit(Verb::Read, offset as u64, vec![0xee; len], part).await.unwrap();
                    assert_same(&read, &model[range]);
                }
            }
        }
        assert_same(&guest.read(0, size).await, &model);
        assert_same(&home.contents(home.save(&volume).await).await, &model);
    }
}

#[tokio::test]
async fn sectors_of_one_block_written_at_once_are_all_kept_across_a_save() {
    let home = Home::new().await;
    let mut model = noise(1, MIB);
    let (volume, guest) = home.attach("disk", home.import(&model).await).await;
    for round in 0..8 {
        home.store.evict().await.unwrap();
        let new = noise(round + 2, MIB);
        let sectors =
            (0..MIB / 512).filter(|sector| sector % 3 != round as usize % 3).map(|sector| sector * 512);
        let writes = sectors.map(|at| {
            model[at..at + 512].copy_from_slice(&new[at..at + 512]);
            guest.submit(Verb::Write, at as u64, new[at..at + 512].into(), 512)
        });
        let (written, _) = tokio::join!(try_join_all(writes.collect::<Vec<_>>()), home.save(&volume));
        written.unwrap();
        assert_same(&guest.read(0, MIB).await, &model);
    }
    assert_same(&home.contents(home.save(&volume).await).await, &model);
}

#[tokio::test]
async fn requests_past_the_end_are_refused() {
    let home = Home::new().await;
    let (volume, guest) = home.attach("disk", Root::empty(MIB as u64).unwrap()).await;
    for offset in [MIB as u64 - 511, u64::MAX - 100] {
        for verb in [Verb::Read, Verb::Write, Verb::Discard(512), Verb::WriteZeroes(u64::MAX)] {
            assert_eq!(guest.submit(verb, offset, vec![1; 512], 512).await, Err(IoError::OutOfRange));
        }
    }
    assert!(!volume.save(SaveOptions::NOW).await.unwrap().changed());
}

#[tokio::test]
async fn the_largest_disk_costs_only_what_is_written() {
    let home = Home::new().await;
    let (size, far) = (MAX_DISK_SIZE, MAX_DISK_SIZE as usize - BLOCK);
    let small = home.import(&noise(1, BLOCK)).await;
    let (volume, guest) = home.attach("disk", small.grown(size).unwrap()).await;
    guest.write(far, &noise(2, BLOCK)).await;
    let (root, figures) = home.save_with(&volume, SaveOptions::NOW).await;
    assert!(figures.stored_bytes < 6000, "{figures:?}");
    let expected =
        [(0, BLOCK_SIZE, false), (BLOCK_SIZE, size - 2 * BLOCK_SIZE, true), (far as u64, BLOCK_SIZE, false)]
            .map(|(offset, len, hole)| Extent { offset, len, hole });
    assert_eq!(home.store.reader(root).extents(0, size).await.unwrap(), expected);
    let differing = home.store.reader(small).diff(&home.store.reader(root)).await.unwrap();
    assert_eq!(differing, std::slice::from_ref(&(far as u64..size)));

    home.store.evict().await.unwrap();
    let (_fork, fork) = home.attach("fork", root).await;
    fork.run(Verb::LoadMap(size), 0).await;
    assert_eq!(fork.with(move |disk| disk.extents(0, size)).await, expected);
    assert_same(&fork.read(far, BLOCK).await, &noise(2, BLOCK));

    guest.run(Verb::Discard(size), 0).await;
    assert_eq!(home.save(&volume).await, Root::empty(size).unwrap());
}

#[tokio::test]
async fn a_disk_outlives_its_store_and_is_linked_again() {
    let mut home = Home::with(None, |config| config.hydrate = false).await;
    let mut model = noise(1, 4 * MIB);
    let base = home.import(&model).await;
    let (volume, guest) = home.attach("disk", base).await;
    assert_same(&guest.read(0, BLOCK).await, &model[..BLOCK]);
    guest.write(BLOCK, &model[BLOCK..2 * BLOCK]).await;
    guest.flush().await;
    let mut status = volume.status();
    drop(volume);
    soon(status.wait_for(|status| !status.linked)).await.unwrap();

    let missed = guest.try_read(3 * MIB, BLOCK);
    model[MIB..MIB + BLOCK].fill(7);
    guest.write(MIB, &[7; BLOCK]).await;
    guest.flush().await;
    assert_same(&guest.read(0, BLOCK).await, &model[..BLOCK]);
    model[2 * MIB..2 * MIB + BLOCK].fill(8);
    guest.write(2 * MIB, &[8; BLOCK]).await;
    assert_eq!(guest.with(|disk| (disk.is_linked(), disk.in_flight())).await, (false, 1));

    home.restart().await;
    let (other, link) = home.store.attach("other", domain(), base).await.unwrap();
    assert!(matches!(guest.with(|disk| disk.relink(link)).await, Err(LinkError::OtherDisk { .. })));
    drop(other);
    let volume = home.store.volume("disk", domain(), base).await.unwrap();
    let refused = volume.freeze().await.unwrap_err();
    assert!(
        matches!(refused, Error::InUse(_)),
        "its Disk lives, so its overlay must not be taken: {refused}"
    );
    let link = volume.link().await.unwrap();
    guest.with(|disk| disk.relink(link)).await.unwrap();
    assert_same(&missed.await.unwrap(), &model[3 * MIB..][..BLOCK]);
    assert_same(&home.contents(home.save(&volume).await).await, &model);
}

#[tokio::test]
async fn cached_blocks_are_read_without_the_store() {
    let home = Home::new().await;
    let model = noise(1, 3 * MIB);
    let (volume, guest) = home.attach("source", Root::empty(1 << 36).unwrap()).await;
    guest.write(1 << 35, &model).await;
    let (fork, link) = home.store.attach("fork", domain(), home.save(&volume).await).await.unwrap();
    drop(fork);
    assert_same(&Guest::new(link, None).read(1 << 35, 3 * MIB).await, &model);
}

#[tokio::test]
async fn writes_wait_at_the_bound_on_unsaved_bytes_until_a_save() {
    let home = Home::with(None, |config| config.unsaved_bytes = MIB as u64).await;
    let (volume, guest) = home.attach("disk", Root::empty(4 * MIB as u64).unwrap()).await;
    let mut status = volume.status();
    guest.write(0, &noise(1, MIB)).await;
    soon(status.wait_for(|status| status.wants_save)).await.unwrap();
    let held = guest.submit(Verb::Write, MIB as u64, noise(2, BLOCK), BLOCK);
    soon(status.wait_for(|status| status.stalled == Some(Stall::Unsaved))).await.unwrap();
    home.save(&volume).await;
    held.await.unwrap();
    soon(status.wait_for(|status| status.stalled.is_none() && status.changed && !status.wants_save))
        .await
        .unwrap();
}
