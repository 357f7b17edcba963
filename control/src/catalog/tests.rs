//! The SQL catalog on SQLite and on PostgreSQL, against the one in memory.

use std::path::Path;
use std::sync::Arc;

use slipway_blockstore::{Bucket, Config, MemoryCatalog, Root, Store};

use super::*;
use crate::testing::{Site, on_both};

on_both!(the_catalog_is_right);

/// Makes one call, which depends only on `step` and on what the catalog lists, and describes all that follows.
async fn call(catalog: &dyn Catalog, step: u64) -> Result<String, BoxError> {
    let random = *blake3::hash(&step.to_le_bytes()).as_bytes();
    let domain = |number: u8| [Domain::PUBLIC, Domain::named("one")][usize::from(number % 2)];
    let pack = |number: u8| {
        let id = format!("{:032x}", number % 6).parse().unwrap();
        PackInfo { id, domain: domain(number), generation: step % 3, bytes: step << 33, blocks: 16384 }
    };
    let (one, other) = (pack(random[1] % 6), pack(random[1] % 6 + 1));
    let (save, host) = (|step: u64| SaveId(i64::MIN + step as i64), HostId(i64::from(random[2] % 3) - 1));
    let known = catalog.packs(None).await?.into_iter().find(|listed| listed.info.id == one.id);
    let stamp = known.map_or(0, |listed| listed.stamp) + u64::from(random[3].is_multiple_of(4));
    let mut pinned = Vec::new();
    match random[0] % 13 {
        0..3 => pinned = catalog.pin(save(step), host, &[one], &[other.id]).await?,
        3 => catalog.release(save(step.saturating_sub(2))).await?,
        4 => catalog.release_host(host).await?,
        5 => catalog.expire(Duration::from_secs(u64::from(random[3] % 2) * 3600)).await?,
        6 => return Ok(catalog.condemn(one.id, stamp).await?.to_string()),
        7 => return Ok(catalog.switch(one, stamp).await?.to_string()),
        8 => return Ok(catalog.next_generation(step / 2).await?.to_string()),
        9 => return catalog.identity(&step.to_string()).await,
        10 => catalog.set_damaged(one.id, random[3] > 80).await?,
        _ => catalog.remove(one.id, one.generation).await?,
    }
    let (mut all, mut some) = (catalog.packs(None).await?, catalog.packs(Some(one.domain)).await?);
    [&mut all, &mut some].into_iter().for_each(|packs| packs.sort_by_key(|listed| listed.info.id));
    pinned.sort_by_key(|info| info.id);
    let mut damaged = catalog.damaged().await?;
    damaged.sort();
    Ok(format!("{:?}", (pinned, all, some, damaged, catalog.pack(one.id).await?)))
}

async fn a_save_commits_only_with_all_its_pins(pool: &AnyPool, folder: &Path) {
    let mut config = Config::new(folder.join("store"), Bucket::folder(&folder.join("bucket")).unwrap());
    (config.reserve_bytes, config.save_limit) = (0, Duration::ZERO);
    let store = Store::open(config, Arc::new(SqlCatalog::new(pool.clone()))).await.unwrap();
    for collected in [false, true] {
        let mut writer = store.writer(Domain::named("one"), Root::empty(4096).unwrap());
        writer.write(0, vec![7; 4096].into()).await.unwrap();
        let stored = writer.finish().await.unwrap();
        if collected {
            assert_eq!(store.collect(true, async { Ok(Vec::new()) }).await.unwrap().deleted_packs, 2);
        }
        let mut transaction = pool.begin().await.unwrap();
        assert_eq!(commit(&mut transaction, &stored.ticket).await.is_err(), collected);
        transaction.commit().await.unwrap();
    }
}

async fn the_catalog_is_right(site: Site) {
    let (pool, folder) = (site.database().await, site.folder.path());
    let (catalog, model) = (SqlCatalog::new(pool.clone()), MemoryCatalog::default());
    a_save_commits_only_with_all_its_pins(&pool, folder).await;
    model.identity(&catalog.identity("").await.unwrap()).await.unwrap();
    for step in 0..200 {
        assert_eq!(call(&catalog, step).await.unwrap(), call(&model, step).await.unwrap(), "step {step}");
    }
    // Of a save and a collector that race for a pack, exactly one gets it.
    for race in 100..120 {
        let id = format!("{race:032x}").parse().unwrap();
        let info = PackInfo { id, domain: Domain::PUBLIC, generation: 0, bytes: 1, blocks: 1 };
        catalog.pin(SaveId(race), HostId(0), &[info], &[]).await.unwrap();
        let ids = [id];
        let (pinned, condemned) =
            tokio::join!(catalog.pin(SaveId(-race), HostId(0), &[], &ids), catalog.condemn(id, 1));
        assert_eq!(pinned.unwrap().is_empty(), condemned.unwrap());
    }
}
