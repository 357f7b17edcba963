//! Encryption, ownership, and starting again from nothing but the bucket and the key.

use std::sync::Arc;

use slipway_blockstore::*;

use crate::faulty::Faulty;
use crate::harness::*;

fn fresh() -> Arc<MemoryCatalog> {
    Arc::default()
}

#[tokio::test]
async fn a_remote_bucket_and_its_key_are_enough_and_the_bucket_alone_shows_nothing() {
    let (faulty, bucket) = Faulty::remote();
    let home = Home::with(Some(bucket.clone()), |_| {}).await;
    let bytes = noise(1, MIB);
    home.import(&bytes).await;
    let root = home.import(&bytes[MIB / 2..]).await;
    home.collect(&[root]).await;
    home.store.put_record("disks/one", &noise(2, 100)).await.unwrap();
    home.store.put_record("disks/two", b"").await.unwrap();
    home.store.delete_record("disks/two").await.unwrap();
    let hash = blake3::hash(&bytes[MIB / 2..][..BLOCK]);
    let key = hex::decode(home.store.export_key().await.unwrap()).unwrap();
    for (name, object) in faulty.everything().await {
        for secret in [&bytes[MIB / 2..], &noise(2, 100), hash.as_bytes(), &key] {
            assert!(!contains(&object, secret), "{name} is readable");
        }
    }

    let elsewhere = tempfile::tempdir().unwrap();
    let config = config(elsewhere.path(), bucket);
    let restore = || Store::restore(config.clone(), fresh());
    assert!(matches!(restore().await, Err(Error::MissingKey(_))));
    assert!(!config.key_file.exists(), "a lost key must not be replaced");
    std::fs::create_dir_all(config.key_file.parent().unwrap()).unwrap();
    std::fs::write(&config.key_file, "ab".repeat(32)).unwrap();
    assert!(matches!(restore().await, Err(Error::WrongKey(_))));
    std::fs::write(&config.key_file, hex::encode(key)).unwrap();
    assert!(matches!(Store::open(config.clone(), fresh()).await, Err(Error::NotOwner(_))));
    home.store.verify_owner().await.unwrap();

    let restored = restore().await.unwrap();
    assert_eq!(restored.list_records("disks/").await.unwrap(), ["disks/one"]);
    assert_eq!(restored.get_record("disks/one").await.unwrap(), Some(noise(2, 100)));
    assert_eq!(restored.collect(true, async { Ok(vec![root]) }).await.unwrap(), Collected::default());
    assert_same(&restored.reader(root).read_at(0, MIB / 2).await.unwrap(), &bytes[MIB / 2..]);
    let superseded = home.store.collect(true, async { Ok(Vec::new()) }).await;
    assert!(matches!(superseded, Err(Error::NotOwner(_))));
}

#[tokio::test]
async fn a_restore_elsewhere_makes_a_host_set_its_unsaved_writes_aside() {
    let mut home = Home::new().await;
    let root = home.import(&noise(1, MIB)).await;
    let (volume, guest) = home.attach("disk", root).await;
    guest.write(0, &noise(2, BLOCK)).await;
    drop((volume, guest));
    assert!(matches!(Store::open(home.config.clone(), fresh()).await, Err(Error::NotOwner(_))));
    let mistaken = config(home.folder.path(), Faulty::remote().1);
    assert_eq!(Store::open(mistaken, fresh()).await.unwrap().volumes(), [""; 0]);
    home.restart().await;
    assert_eq!(home.store.volumes(), ["disk"]);

    // The same mistake, by a start that was killed once it had moved the layer.
    let is_aside = |path: &std::path::PathBuf| path.to_str().unwrap().contains("/before-restore-");
    let entries = std::fs::read_dir(&home.config.folder).unwrap();
    let aside = entries.map(|entry| entry.unwrap().path()).find(is_aside).unwrap();
    for layer in std::fs::read_dir(home.config.folder.join("overlays")).unwrap().map(Result::unwrap) {
        std::fs::rename(layer.path(), aside.join(layer.file_name())).unwrap();
    }
    home.restart().await;
    assert_eq!(home.store.volumes(), ["disk"]);

    let elsewhere = tempfile::tempdir().unwrap();
    home.catalog = fresh();
    Store::restore(config(elsewhere.path(), home.config.bucket.clone()), home.catalog.clone()).await.unwrap();
    home.restart().await;
    assert_eq!(home.store.volumes(), [""; 0]);
    let aside = home.files("store").into_iter().find(is_aside).unwrap();
    assert!(contains(&std::fs::read(aside).unwrap(), &noise(2, BLOCK)));

    let (volume, guest) = home.attach("disk", root).await;
    guest.write(0, &noise(3, BLOCK)).await;
    drop((volume, guest));
    home.restart().await;
    assert_eq!(home.store.volumes(), ["disk"]);
}

#[tokio::test]
async fn a_store_that_moves_to_a_folder_still_knows_its_key() {
    let home = Home::with(Some(Faulty::remote().1), |_| {}).await;
    home.import(&noise(1, BLOCK)).await;
    let (folder, other) = (home.folder.path().join("moved"), home.folder.path().join("other-key"));
    home.store.copy_to(Bucket::folder(&folder).unwrap(), |_, _| {}).await.unwrap();
    std::fs::write(&other, "ab".repeat(32)).unwrap();
    assert!(matches!(Bucket::folder(&folder).unwrap().verify_key(&other).await, Err(Error::WrongKey(_))));
}

#[tokio::test]
async fn a_secret_domain_is_encrypted_in_a_plain_folder_and_stays_out_of_the_cache() {
    let home = Home::new().await;
    let mut memory = noise(1, MIB);
    let (first, _) = home.import_to(domain().secret(), &memory).await;
    let mut writer = home.store.writer(domain().secret(), first);
    memory[..BLOCK].copy_from_slice(&noise(2, BLOCK));
    writer.write(0, memory[..4 * BLOCK].to_vec().into()).await.unwrap();
    let second = writer.finish().await.unwrap();
    assert_eq!(second.figures.new_bytes, BLOCK_SIZE);

    home.store.evict().await.unwrap();
    assert_same(&home.store.reader(second.root).read_at(0, BLOCK).await.unwrap(), &memory[..BLOCK]);
    assert_same(&home.contents(second.root).await, &memory);
    assert!(!home.holds(&memory) && !home.holds(&memory[MIB - BLOCK..]));
}

#[tokio::test]
async fn a_folder_store_moves_to_a_remote_bucket() {
    let mut home = Home::new().await;
    let root = home.import(&noise(1, 2 * MIB)).await;
    let (memory, _) = home.import_to(domain().secret(), &noise(2, BLOCK)).await;
    home.store.put_record("one", b"record").await.unwrap();
    let (faulty, bucket) = Faulty::remote();
    for _ in 0..2 {
        home.store.copy_to(bucket.clone(), |done, total| assert!(done <= total)).await.unwrap();
    }
    assert!(faulty.everything().await.iter().all(|(_, object)| !contains(object, &noise(1, BLOCK))));

    std::fs::remove_dir_all(home.folder.path().join("bucket")).unwrap();
    let emptied = Bucket::folder(&home.folder.path().join("bucket")).unwrap();
    let mistaken = Store::open(config(home.folder.path(), emptied), home.catalog.clone()).await;
    assert!(matches!(mistaken, Err(Error::NotOwner(_))));
    home.config.bucket = bucket;
    home.restart().await;
    assert_same(&home.contents(root).await, &noise(1, 2 * MIB));
    assert_same(&home.contents(memory).await, &noise(2, BLOCK));
    assert_eq!(home.store.get_record("one").await.unwrap().unwrap(), b"record");
}
