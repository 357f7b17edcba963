//! The store as a whole, for operators.

use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::extract::{Api, Who};
use crate::reply::{Reply, reply};
use crate::wire::{Damaged, StoreCheck, StoreCollection, StoreEviction, StoreStats, Success};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(store_stats))
        .routes(routes!(check_store))
        .routes(routes!(collect_store))
        .routes(routes!(evict_cache))
}

#[utoipa::path(get, path = "/store", responses((status = 200, body = Success<StoreStats>)))]
async fn store_stats(control: Api, caller: Who) -> Result<Reply<StoreStats>> {
    let slipway_blockstore::Stats { logical_bytes, stored_bytes, cached_bytes, packs } =
        control.store_stats(&caller).await?;
    Ok(reply("store.stats", StoreStats { logical_bytes, stored_bytes, cached_bytes, packs }))
}

/// Reads and verifies everything in the bucket and in this host's cache.
#[utoipa::path(post, path = "/store/check", responses((status = 200, body = Success<StoreCheck>)))]
async fn check_store(control: Api, caller: Who) -> Result<Reply<StoreCheck>> {
    let found = control.check_store(&caller).await?;
    let name =
        |holder: slipway_control::Holder| Damaged { kind: holder.kind, id: holder.id, name: holder.name };
    let check = StoreCheck {
        packs: found.packs,
        checked_bytes: found.bytes,
        problems: found.problems,
        damaged: found.damaged.into_iter().map(name).collect(),
        dropped_cache_files: found.dropped_cache_files,
    };
    Ok(reply("store.checked", check))
}

/// Erases every block that nothing uses.
#[utoipa::path(post, path = "/store/gc", responses((status = 200, body = Success<StoreCollection>)))]
async fn collect_store(control: Api, caller: Who) -> Result<Reply<StoreCollection>> {
    let slipway_blockstore::Collected { freed_bytes, deleted_packs, thinned_packs, skipped_packs } =
        control.collect_now(&caller).await?;
    Ok(reply("store.collected", StoreCollection { freed_bytes, deleted_packs, thinned_packs, skipped_packs }))
}

/// Empties this host's cache. Open disks fetch again what they need.
#[utoipa::path(post, path = "/store/evict", responses((status = 200, body = Success<StoreEviction>)))]
async fn evict_cache(control: Api, caller: Who) -> Result<Reply<StoreEviction>> {
    Ok(reply("store.evicted", StoreEviction { freed_bytes: control.evict_cache(&caller).await? }))
}
