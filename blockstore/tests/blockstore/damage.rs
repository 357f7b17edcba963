//! Damage on the host's disk and in the bucket is never served, never copied, and is got over.

#![expect(unsafe_code, reason = "a request lends its buffer to the Disk")]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use slipway_blockstore::*;

use crate::faulty::{Fault, Faulty};
use crate::harness::*;

/// Where a cache file has the second block of its pack, and that block's checksum.
const SECOND: u64 = 33 * BLOCK_SIZE;
const ITS_SUM: u64 = BLOCK_SIZE + 4;

fn largest(files: Vec<PathBuf>) -> PathBuf {
    files.into_iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap()
}

fn cache_file(home: &Home) -> File {
    File::options().read(true).write(true).open(largest(home.files("store/cache"))).unwrap()
}

#[tokio::test]
async fn a_damaged_cache_file_is_fetched_again_whoever_reads_it() {
    let damages: [fn(&File); 5] = [
        |file| file.write_all_at(b"rot", SECOND + 4000).unwrap(),
        |file| file.write_all_at(&[0; BLOCK], SECOND).unwrap(),
        |file| file.write_all_at(b"rot", ITS_SUM).unwrap(),
        |file| file.set_len(SECOND + 600).unwrap(),
        // Another block with its own checksum, in the wrong place.
        |file| {
            for (to, mut bytes) in [(SECOND, vec![0; BLOCK]), (ITS_SUM, vec![0; 4])] {
                let from = to + bytes.len() as u64;
                file.read_exact_at(&mut bytes, from).unwrap();
                file.write_all_at(&bytes, to).unwrap();
            }
        },
    ];
    for damage in damages {
        let home = Home::with(None, |config| config.hydrate = false).await;
        let mut model = noise(1, 40 * BLOCK);
        let (root, original) = (home.import(&model).await, model.clone());
        let (volume, guest) = home.attach("disk", root).await;
        // Each time the blocks have been read before, and found sound.
        for reader in 0..5 {
            // The Disk hears of an eviction before it gets the answer to a switch.
            drop(volume.freeze().await.unwrap());
            assert_same(&guest.read(0, model.len()).await, &model);
            damage(&cache_file(&home));
            match reader {
                0 => assert_same(&guest.read(BLOCK, BLOCK).await, &model[BLOCK..2 * BLOCK]),
                1 => assert_same(&guest.read(BLOCK + 3584, 1024).await, &model[BLOCK + 3584..][..1024]),
                2 => {
                    let scattered = guest.submit(Verb::Read, 100, vec![0; 9 * BLOCK], 1000).await;
                    assert_same(&scattered.unwrap(), &model[100..][..9 * BLOCK]);
                }
                3 => assert_same(&home.contents(root).await, &original),
                _ => {
                    model[BLOCK..][..4].copy_from_slice(b"part");
                    guest.write(BLOCK, b"part").await;
                }
            }
        }
        assert_same(&home.contents(home.save(&volume).await).await, &model);
    }
}

#[tokio::test]
async fn a_reader_that_spoils_its_own_buffer_evicts_nothing() {
    let home = Home::new().await;
    let bytes = noise(1, 8 * BLOCK);
    let (_volume, guest) = home.attach("disk", home.import(&bytes).await).await;
    guest.read(0, bytes.len()).await;
    let cached = home.files("store/cache");
    let read_twice_into_one = |disk: &mut Disk| {
        let mut block = vec![0; BLOCK];
        let buffers = &[libc::iovec { iov_base: block.as_mut_ptr().cast(), iov_len: BLOCK }; 2];
        // SAFETY: the block outlives the drain.
        unsafe { disk.submit(0, Op::Read { offset: 0, buffers }) };
        disk.drain(|_, result| result.unwrap());
        block
    };
    assert_same(&soon(guest.with(read_twice_into_one)).await, &bytes[BLOCK..2 * BLOCK]);
    assert_eq!(home.files("store/cache"), cached);
}

#[tokio::test]
async fn a_damaged_cache_file_does_not_reach_a_start_up_set() {
    let (faulty, bucket) = Faulty::remote();
    let home = Home::with(Some(bucket), |config| config.hydrate = false).await;
    let bytes = noise(1, MIB / 2);
    let (volume, guest) = home.attach("disk", home.import(&bytes).await).await;
    guest.read(0, 4 * BLOCK).await;
    volume.started();
    cache_file(&home).write_all_at(b"rot", SECOND).unwrap();
    guest.write(100 * BLOCK, &[1; BLOCK]).await;
    let (root, _) = home.save_with(&volume, SaveOptions::LAST).await;
    drop((volume, guest));

    home.store.evict().await.unwrap();
    faulty.take_reads();
    let (_volume, guest) = home.attach("again", root).await;
    assert_same(&guest.read(0, 4 * BLOCK).await, &bytes[..4 * BLOCK]);
    assert_eq!(faulty.take_reads().0, 1, "the set was not used");
}

#[tokio::test]
async fn a_pack_that_was_found_damaged_is_not_reused_even_after_a_restart() {
    for by_a_check in [false, true] {
        let mut home = Home::new().await;
        let bytes = noise(1, MIB / 2);
        let damaged = home.import(&bytes).await;
        let path = largest(home.files("bucket/packs"));
        let sound = std::fs::read(&path).unwrap();
        File::options().write(true).open(&path).unwrap().write_all_at(b"rot", 300_000).unwrap();
        if by_a_check {
            // No root names it, but a save could bring it back into use.
            assert_eq!(home.store.check(&[]).await.unwrap().problems.len(), 1);
        } else {
            home.store.reader(damaged).read_at(0, bytes.len()).await.unwrap_err();
        }
        home.restart().await;
        let (again, figures) = home.import_to(domain(), &bytes).await;
        assert_eq!(figures.new_bytes, bytes.len() as u64);
        assert_same(&home.contents(again).await, &bytes);

        std::fs::write(&path, sound).unwrap();
        home.store.check(&[damaged]).await.unwrap();
        assert_eq!(home.catalog.damaged().await.unwrap(), []);
    }
}

#[tokio::test]
async fn hydration_brings_what_is_sound_and_the_rest_once_it_is_mended() {
    let home = Home::new().await;
    let root = home.import(&noise(1, 12 * MIB + BLOCK)).await;
    let path = largest(home.files("bucket/packs"));
    let hidden = home.folder.path().join("hidden");
    std::fs::rename(&path, &hidden).unwrap();
    let (volume, _guest) = home.attach("disk", root).await;
    let mut hydration = volume.hydration();
    let failed = *soon(hydration.wait_for(|now| now.state == HydrationState::Failed)).await.unwrap();
    assert_eq!(failed.total_bytes - failed.present_bytes, MIB as u64);
    std::fs::rename(&hidden, &path).unwrap();
    soon(hydration.wait_for(|now| now.state == HydrationState::Complete)).await.unwrap();
}

#[tokio::test]
async fn saves_that_fail_again_and_again_do_not_use_up_the_overlays() {
    let (faulty, bucket) = Faulty::remote();
    let home = Home::with(Some(bucket), |_| {}).await;
    let model = noise(1, 200 * BLOCK);
    let (volume, guest) = home.attach("disk", Root::empty(model.len() as u64).unwrap()).await;
    faulty.set(Fault::ReadOnly);
    for (at, block) in model.chunks(BLOCK).enumerate() {
        guest.write(at * BLOCK, block).await;
        assert_eq!(volume.save(SaveOptions::ROUTINE).await.unwrap_err().kind(), ErrorKind::Unavailable);
    }
    assert_eq!(home.files("store/overlays").len(), 17);
    faulty.set(Fault::None);
    assert_same(&home.contents(home.save(&volume).await).await, &model);
}
