//! The block store through its public API, with real files and a real io_uring.

mod collection;
mod damage;
mod disk;
mod fairness;
mod faulty;
mod full_disk;
mod harness;
mod hostile;
mod keys;
mod nbd;
mod power_cut;
mod remote;
mod saving;

use slipway_blockstore::*;

/// Compiles only if a caller can use each call in a spawned task.
#[expect(dead_code, reason = "it is checked, not run")]
fn every_call_can_be_spawned(
    home: harness::Home,
    volume: Volume,
    disk: Disk,
    root: Root,
    file: std::fs::File,
) {
    tokio::spawn(async move {
        let (store, domain) = (&home.store, Domain::PUBLIC);
        Store::open(home.config.clone(), home.catalog.clone()).await?;
        Store::restore(home.config.clone(), home.catalog.clone()).await?;
        store.attach("", domain, root).await?;
        volume.save(SaveOptions::NOW).await?.committed().await?;
        store.import(domain, file, drop).await?;
        store.copy(root, domain, Some(&[])).await?;
        store.compact(domain, root).await?;
        store.adopt(home.folder.path()).await?;
        store.collect(true, async { Ok(Vec::new()) }).await?;
        store.check(&[root]).await?;
        store.stats(&[root]).await?;
        store.copy_to(home.config.bucket.clone(), |_, _| {}).await?;
        let reader = store.reader(root);
        reader.read_at(0, 0).await?;
        reader.extents(0, 0).await?;
        reader.diff(&reader).await?;
        store.discard("").await.map(|()| disk)
    });
}
