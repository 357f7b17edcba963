//! The groups that time starts.

use std::time::Duration;

use futures::future::{try_join, try_join_all};
use serde_json::json;
use slipway_api::wire::Goal;

use super::{SANDBOXES, Work, end, greet, peer_failed};
use crate::Result;
use crate::bench::Shape;
use crate::bench::firecracker::Boot;
use crate::bench::ours::Ours;
use crate::bench::report::Row;
use crate::client::Call;

const BURST: usize = 20;

impl Work {
    pub(super) async fn create(&self) -> Result<()> {
        self.warm_up(&self.minimal).await?;
        for () in self.rounds(false) {
            self.make(Row::CreateNoSpares, false, SANDBOXES, &self.minimal).await?;
            self.peer_restore().await?;
            self.make(Row::Create, true, SANDBOXES, &self.minimal).await?;
            self.peer_pool().await?;
        }
        Ok(())
    }

    pub(super) async fn named(&self) -> Result<()> {
        let save = json!({"sandboxId": self.stopped().await?, "name": self.ours.run, "wait": true});
        self.ours.client.post(&["saved-snapshots"]).json(&save).call().await?;
        let from = json!({"from": self.ours.run});
        // Its template is made after a few uses, once starts have paused.
        for _ in 0..30 {
            let id = self.greet(self.ours.make(SANDBOXES, &from).await?).await?;
            let warm = self.ours.last_start(&id).await?.is_some_and(|start| start.warm);
            self.ours.delete(&id).await?;
            if warm {
                break;
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        for () in self.rounds(false) {
            self.make(Row::NamedNoSpares, false, SANDBOXES, &from).await?;
            self.peer_restore().await?;
            self.make(Row::Named, true, SANDBOXES, &from).await?;
            self.peer_pool().await?;
        }
        Ok(())
    }

    pub(super) async fn resume(&self) -> Result<()> {
        let id = self.stopped().await?;
        for () in self.rounds(false) {
            for (spares, resume, fork) in
                [(true, Row::Resume, Row::Fork), (false, Row::ResumeNoSpares, Row::ForkNoSpares)]
            {
                self.start(resume, spares, self.resumed(&id)).await?;
                self.ours.put_away(&id, "stop").await?;
                self.make(fork, spares, &["sandboxes", &id, "fork"], &json!({})).await?;
            }
            self.peer_restore().await?;
            self.peer_pool().await?;
            if let Some(peer) = &self.peer
                && let Some(vm) = self
                    .time(Row::PeerBoot, async {
                        greet(peer.boot(self.plan.shape, "Sync", false).await?).await
                    })
                    .await
            {
                vm.end_cleanly().await.map_err(peer_failed)?;
            }
        }
        Ok(())
    }

    pub(super) async fn cold(&self) -> Result<()> {
        let id = self.stopped().await?;
        for () in self.rounds(true) {
            for (row, spares) in [(Row::ResumeCold, true), (Row::ResumeColdNoSpares, false)] {
                self.ours.client.post(&["store", "evict"]).call().await?;
                self.start(row, spares, self.resumed(&id)).await?;
                self.ours.client.wait(&id, Goal::Hydrated).await?;
                self.ours.put_away(&id, "stop").await?;
            }
            self.peer_pool().await?;
        }
        Ok(())
    }

    pub(super) async fn burst(&self) -> Result<()> {
        self.warm_up(&self.minimal).await?;
        let one = async |_| self.greet(self.ours.make(SANDBOXES, &self.minimal).await?).await;
        for () in self.rounds(true) {
            for (row, spares) in [(Row::Burst, true), (Row::BurstNoSpares, false)] {
                self.ours.spares(spares).await?;
                self.time(row, try_join_all((0..BURST).map(one))).await;
                self.ours.clear_up().await?;
            }
            for (row, spares) in [(Row::Series, true), (Row::SeriesNoSpares, false)] {
                self.ours.spares(spares).await?;
                // It ends only when the spares that it used up are back.
                self.time(row, async { in_turn(one).await.and(self.ours.spares(spares).await) }).await;
                self.ours.clear_up().await?;
            }
            if let Some(peer) = &self.peer {
                let one = async |_| greet(peer.restore().await?).await;
                end(self.time(Row::PeerBurst, try_join_all((0..BURST).map(one))).await.unwrap_or_default())
                    .await?;
                let pooled = self.ours.daemon.spares_per_template.min(BURST);
                let pool = try_join_all((0..pooled).map(one)).await?;
                let all = try_join(
                    try_join_all(pool.into_iter().map(greet)),
                    try_join_all((pooled..BURST).map(one)),
                );
                let (pool, rest) = self.time(Row::PeerBurstPool, all).await.unwrap_or_default();
                end(pool.into_iter().chain(rest)).await?;
                end(self.time(Row::PeerSeries, in_turn(one)).await.unwrap_or_default()).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn size(&self) -> Result<()> {
        let default = json!({"image": "minimal"});
        self.warm_up(&default).await?;
        self.warm_up(&self.minimal).await?;
        for () in self.rounds(false) {
            for (spares, large, small) in [
                (true, Row::CreateDefault, Row::Create),
                (false, Row::CreateDefaultNoSpares, Row::CreateNoSpares),
            ] {
                self.make(large, spares, SANDBOXES, &default).await?;
                self.make(small, spares, SANDBOXES, &self.minimal).await?;
            }
            self.peer_pool().await?;
        }
        Ok(())
    }

    pub(super) async fn environment(&self) -> Result<()> {
        let (mut bare, mut full) = (self.minimal.clone(), self.minimal.clone());
        bare["noEnv"] = true.into();
        full["environment"] = self.ours.environment(100, 20).await?.into();
        self.warm_up(&full).await?;
        for () in self.rounds(false) {
            self.make(Row::CreateSecrets, true, SANDBOXES, &full).await?;
            self.make(Row::CreateBare, true, SANDBOXES, &bare).await?;
            self.make(Row::CreateSecretsNoSpares, false, SANDBOXES, &full).await?;
            self.make(Row::CreateBareNoSpares, false, SANDBOXES, &bare).await?;
            self.peer_pool().await?;
        }
        Ok(())
    }

    pub(super) async fn base(&self) -> Result<()> {
        let shape = Shape { memory_mib: self.plan.shape.memory_mib.max(1024), ..self.plan.shape };
        let base = Ours::request("base", shape);
        let services =
            async || self.ours.client.wait(&self.ours.make(SANDBOXES, &base).await?, Goal::Services).await;
        self.warm_up(&base).await?;
        self.warm_up(&self.minimal).await?;
        services().await?;
        self.ours.clear_up().await?;
        let mut disk = None;
        if let Some(peer) = &self.peer {
            disk = Some(peer.firecracker.disk("base.ext4", true).await.map_err(peer_failed)?);
        }
        for () in self.rounds(true) {
            for (spares, from_base, from_minimal, to_services) in [
                (true, Row::CreateBase, Row::Create, Row::Services),
                (false, Row::CreateBaseNoSpares, Row::CreateNoSpares, Row::ServicesNoSpares),
            ] {
                self.make(from_base, spares, SANDBOXES, &base).await?;
                self.make(from_minimal, spares, SANDBOXES, &self.minimal).await?;
                self.ours.spares(spares).await?;
                self.time(to_services, services()).await;
                self.ours.clear_up().await?;
            }
            self.peer_pool().await?;
            if let (Some(peer), Some(disk)) = (&self.peer, &disk) {
                let boot = async {
                    let vm = peer
                        .firecracker
                        .boot(Boot { disk, shape, engine: "Sync", init: true }, false)
                        .await?;
                    vm.run(":services").await.map(|_| vm)
                };
                if let Some(vm) =
                    self.time(Row::PeerServices, async { boot.await.map_err(peer_failed) }).await
                {
                    vm.end_cleanly().await.map_err(peer_failed)?;
                }
            }
        }
        Ok(())
    }
}

async fn in_turn<T>(one: impl AsyncFn(usize) -> Result<T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for number in 0..BURST {
        all.push(one(number).await?);
    }
    Ok(all)
}
