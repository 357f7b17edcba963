//! Disks that share a host's link to the bucket.

use slipway_blockstore::*;

use crate::faulty::{Fault, Faulty};
use crate::harness::*;

#[tokio::test]
async fn disks_that_are_flooded_leave_their_neighbours_saving() {
    const LANES: u64 = 8;
    let (faulty, bucket) = Faulty::remote();
    let home = Home::with(Some(bucket), |config| config.pack_bytes = MIB as u64 / 2).await;
    let written = async |id: u64, len: usize| {
        let (volume, guest) = home.attach(&id.to_string(), Root::empty(len as u64).unwrap()).await;
        guest.write(0, &noise(id, len)).await;
        (volume, guest)
    };
    let mut floods = Vec::new();
    for id in 0..5 {
        floods.push(written(id, 8 * MIB).await);
    }
    let (small, large) = (written(5, BLOCK).await, written(6, MIB / 4).await);

    faulty.set(Fault::Narrow);
    let save = |volume: Volume| tokio::spawn(async move { volume.save(SaveOptions::ROUTINE).await });
    let flooding: Vec<_> = floods.iter().map(|(volume, _)| save(volume.clone())).collect();
    faulty.touched(LANES).await;
    // With every lane stuck, a small save goes through.
    home.save_with(&small.0, SaveOptions::ROUTINE).await;
    assert_eq!(faulty.touches(), LANES);

    // One that needs a lane waits for a turn of each of the others, and not for their 80 packs.
    let mut saving = save(large.0.clone());
    let has_packed = || {
        let is_its_pack = |bytes: Vec<u8>| bytes.get(32 * BLOCK..33 * BLOCK) == Some(&noise(6, BLOCK));
        home.files("store/cache").iter().any(|path| std::fs::read(path).is_ok_and(is_its_pack))
    };
    soon(async {
        while !has_packed() {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    })
    .await;
    let turns = async {
        for passed in 1..=40 {
            faulty.let_through();
            faulty.touched(LANES + passed).await;
        }
        std::future::pending().await
    };
    let saved = tokio::select! { saved = soon(&mut saving) => saved, never = turns => never };
    assert!(flooding.iter().any(|save| !save.is_finished()));
    assert_same(&home.contents(saved.unwrap().unwrap().root()).await, &noise(6, MIB / 4));

    (0..100).for_each(|_| faulty.let_through());
    for (id, save) in (0..).zip(flooding) {
        assert_same(&home.contents(soon(save).await.unwrap().unwrap().root()).await, &noise(id, 8 * MIB));
    }
}
