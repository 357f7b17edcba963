use std::sync::Arc;

use slipway_blockstore::{Bucket, Config, Disk, Domain, MemoryCatalog, Root, SaveOptions, Store};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let home = tempfile::tempdir()?;
    let config = Config::new(home.path().join("store"), Bucket::folder(&home.path().join("bucket"))?);
    let store = Store::open(config, Arc::new(MemoryCatalog::default())).await?;
    let domain = Domain::named("example");

    // A Disk lives on a thread, or in a process, of its own.
    let (volume, link) = store.attach("first", domain, Root::empty(1 << 30)?).await?;
    let mut disk = Disk::attach(link)?;
    let writer = move || disk.write_at(4096, b"hello").and_then(|()| disk.flush());
    tokio::task::spawn_blocking(writer).await??;

    // Save it. A real caller records the root in its database before it says `committed`.
    let saved = volume.save(SaveOptions::NOW).await?;
    let root = saved.root();
    saved.committed().await?;

    // A fork is another volume on the same root.
    let (_fork, link) = store.attach("second", domain, root).await?;
    let mut disk = Disk::attach(link)?;
    let mut bytes = [0; 5];
    let bytes = tokio::task::spawn_blocking(move || disk.read_at(4096, &mut bytes).map(|()| bytes)).await??;
    println!("the fork reads {:?}", std::str::from_utf8(&bytes)?);
    Ok(())
}
