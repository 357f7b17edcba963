//! The store against a Disk that does not keep to the protocol.

use std::fs::File;
use std::os::unix::fs::FileExt;

use slipway_blockstore::*;
use slipway_ipc::NO_DESCRIPTORS;

use crate::harness::*;

/// The first message that a Disk can send: number, block, count, and whether data is wanted.
fn miss(block: u64, count: u64) -> (u8, u32, u64, u64, bool) {
    (0, 0, block, count, true)
}

#[tokio::test]
async fn a_disk_gets_only_its_own_packs_and_only_to_read() {
    let home = Home::new().await;
    let (neighbour, guest) = home.attach("neighbour", Root::empty(MIB as u64).unwrap()).await;
    guest.write(0, &noise(1, BLOCK)).await;
    home.save(&neighbour).await;

    let root = home.import(&noise(2, 8 * BLOCK)).await;
    let (_volume, link) = home.store.attach("hostile", domain(), root).await.unwrap();
    let (mut sender, mut receiver) = slipway_ipc::asynchronous(link).unwrap();
    let ((), mut files) = receiver.recv().await.unwrap();
    files.remove(0);
    sender.send(&miss(0, 8), NO_DESCRIPTORS).await.unwrap();
    loop {
        let (kind, more): (u8, _) = soon(receiver.recv()).await.unwrap();
        files.extend(more);
        if kind == 0 {
            break;
        }
    }
    assert_eq!(files.len(), 1);
    let (file, mut block) = (File::from(files.remove(0)), vec![0; BLOCK]);
    file.read_exact_at(&mut block, 32 * BLOCK_SIZE).unwrap();
    assert_same(&block, &noise(2, BLOCK));
    assert!(file.write_all_at(b"x", BLOCK_SIZE).is_err() && file.set_len(0).is_err());
}

#[tokio::test]
async fn a_disk_that_oversteps_is_cut_off() {
    let home = Home::new().await;
    let volume = home.store.volume("hostile", domain(), home.import(&noise(1, MIB)).await).await.unwrap();
    let unknown = (99, 0, 0, 0, false);
    // The last asks for ever, and reads no answer.
    for (message, times) in
        [(miss(256, 1), 1), (miss(u64::MAX, 2), 1), (miss(0, 256), 1), (unknown, 1), (miss(0, 1), 100_000)]
    {
        let (mut sender, _receiver) = slipway_ipc::asynchronous(volume.link().await.unwrap()).unwrap();
        for _ in 0..times {
            if sender.send(&message, NO_DESCRIPTORS).await.is_err() {
                break;
            }
        }
        soon(volume.status().wait_for(|status| !status.linked)).await.unwrap();
    }
}

#[tokio::test]
async fn a_disk_that_keeps_its_saved_overlays_gets_no_more() {
    const SWITCH: u8 = 2;
    let home = Home::new().await;
    let (volume, link) =
        home.store.attach("hostile", domain(), Root::empty(MIB as u64).unwrap()).await.unwrap();
    let (mut sender, mut receiver) = slipway_ipc::asynchronous(link).unwrap();
    let ((), mut kept) = receiver.recv().await.unwrap();
    let hoard = async {
        for layer in 2u64.. {
            kept.extend(loop {
                if let (SWITCH, files) = receiver.recv::<u8>().await.unwrap() {
                    break files;
                }
            });
            let (switched, sealed) = ((2u8, layer), (3u8, layer, None::<i32>));
            sender.send(&switched, NO_DESCRIPTORS).await.unwrap();
            sender.send(&sealed, NO_DESCRIPTORS).await.unwrap();
        }
    };
    let save = async {
        for _ in 0..4 {
            home.save(&volume).await;
        }
        soon(volume.freeze()).await.unwrap_err()
    };
    let refused = tokio::select! { () = hoard => unreachable!(), refused = save => refused };
    assert!(matches!(refused, Error::Hoarding(_)) && kept.len() == 5, "{refused}");
}

#[tokio::test]
async fn an_overlay_that_was_tampered_with_is_refused_and_kept() {
    let tamperings: [fn(&File); 3] = [
        |file| file.set_len(4096).unwrap(),
        |file| file.write_all_at(&[0xff], 17).unwrap(),
        |file| file.write_all_at(&[2], 6).unwrap(),
    ];
    for tamper in tamperings {
        let home = Home::new().await;
        let (volume, guest) = home.attach("disk", Root::empty(MIB as u64).unwrap()).await;
        for block in 0..2 {
            guest.write(block * BLOCK, b"flushed").await;
            guest.flush().await;
        }
        drop(guest);
        soon(volume.status().wait_for(|status| !status.linked)).await.unwrap();
        tamper(&File::options().write(true).open(&home.files("store/overlays")[0]).unwrap());
        assert!(volume.save(SaveOptions::NOW).await.is_err());
        assert_eq!(home.files("store/overlays").len(), 1);
    }
}
