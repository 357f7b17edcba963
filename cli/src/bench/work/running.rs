//! The groups that measure running sandboxes, and putting them away.

use serde_json::{Value, json};

use super::{COMMAND, Work, end, greet, greeted, peer_failed};
use crate::Result;
use crate::bench::Shape;
use crate::bench::ours::Ours;
use crate::bench::report::Row;
use crate::client::Call;

const TEN_MIB: &str = "head -c 10485760 /dev/urandom > unsaved";

impl Work {
    pub(super) async fn exec(&self) -> Result<()> {
        let id = self.greet(self.ours.ready(&self.minimal).await?).await?;
        let vm = match &self.peer {
            Some(peer) => Some(greet(peer.restore().await?).await?),
            None => None,
        };
        self.ours.spares(true).await?;
        for () in self.rounds(false) {
            self.time(Row::Exec, self.greet(id.clone())).await;
            if let Some(vm) = &vm {
                self.time(Row::PeerExec, async { greeted(vm.run(COMMAND).await.map_err(peer_failed)?) })
                    .await;
            }
        }
        end(vm).await
    }

    pub(super) async fn stop(&self) -> Result<()> {
        let mut large = self.minimal.clone();
        large["diskGiB"] = 251.into();
        let busy = async |request: &Value| {
            let id = self.ours.ready(request).await?;
            self.ours.run(&id, TEN_MIB).await?;
            self.ours.spares(true).await.map(|()| id)
        };
        self.stopped().await?;
        for () in self.rounds(true) {
            for (row, request) in [(Row::Stop, &self.minimal), (Row::StopLarge, &large)] {
                let id = busy(request).await?;
                self.time(row, self.ours.put_away(&id, "stop")).await;
            }
            for (row, spares) in [(Row::ForkRunning, true), (Row::ForkRunningNoSpares, false)] {
                self.make(row, spares, &["sandboxes", &busy(&self.minimal).await?, "fork"], &json!({}))
                    .await?;
            }
            self.peer_pool().await?;
            self.ours.clear_up().await?;
            if let Some(peer) = &self.peer {
                let vm = peer.boot(self.plan.shape, "Sync", true).await?;
                vm.run(TEN_MIB).await.map_err(peer_failed)?;
                self.time(Row::PeerSnapshot, async {
                    peer.firecracker.snapshot(&vm, "full").await.map_err(peer_failed)
                })
                .await;
                peer.firecracker
                    .remove_snapshot("full")
                    .and(vm.resume().await)
                    .and(vm.end_cleanly().await)
                    .map_err(peer_failed)?;
            }
        }
        Ok(())
    }

    pub(super) async fn pause(&self) -> Result<()> {
        const LIGHT_WORK: &str = "ls -lR /usr/bin > listing";
        let shape = Shape { memory_mib: self.plan.shape.memory_mib.max(1024), ..self.plan.shape };
        let small = self.greet(self.ours.ready(&self.minimal).await?).await?;
        for () in self.rounds(false) {
            self.ours.put_away(&small, "pause").await?;
            self.start(Row::ResumePaused, true, self.resumed(&small)).await?;
            self.peer_restore().await?;
        }
        let id = self.greet(self.ours.ready(&Ours::request("minimal", shape)).await?).await?;
        self.ours.spares(true).await?;
        self.time(Row::FirstPause, self.ours.put_away(&id, "pause")).await;
        for () in self.rounds(true) {
            self.ours.run(&self.resumed(&id).await?, LIGHT_WORK).await?;
            self.make(Row::ForkLive, true, &["sandboxes", &id, "fork"], &json!({"live": true})).await?;
            self.ours.run(&id, LIGHT_WORK).await?;
            self.time(Row::PauseAgain, self.ours.put_away(&id, "pause")).await;
            let Some(peer) = &self.peer else { continue };
            let vm = peer.boot(shape, "Sync", true).await?;
            // The copy shares its source's disk, so neither may have anything left to write.
            vm.run(&format!("{LIGHT_WORK}; sync")).await.map_err(peer_failed)?;
            let copy = async {
                let snapshot = async { peer.firecracker.snapshot(&vm, "live").await.map_err(peer_failed) };
                self.time(Row::PeerLargeSnapshot, snapshot).await;
                greet(peer.firecracker.restore("live").await.map_err(peer_failed)?).await
            };
            end(self.time(Row::PeerCopy, copy).await).await?;
            let cleared = peer.firecracker.remove_snapshot("live").and(vm.resume().await);
            cleared.and(vm.end_cleanly().await).map_err(peer_failed)?;
        }
        Ok(())
    }

    pub(super) async fn disk(&self) -> Result<()> {
        const TIME: &str = "/usr/local/bin/slipway-runner io timed";
        let id = self.ours.ready(&self.minimal).await?;
        let upload = self.ours.client.request(reqwest::Method::PUT, &["sandboxes", &id, "copy"]);
        let upload =
            upload.query(&[("path", "/usr/local/bin/slipway-runner"), ("user", "root"), ("mode", "493")]);
        upload.body(slipway_images::RUNNER).call().await?;
        let record = |rows: [Row; 4], figures: String| {
            for (row, figure) in rows.into_iter().zip(figures.lines()) {
                self.report
                    .borrow_mut()
                    .add(row, figure.parse().map_err(|_| format!("it printed {figure:?}")));
            }
        };
        for () in self.rounds(true) {
            self.ours.spares(true).await?;
            // The first pass is not counted on either side: it makes the file and loads the program.
            self.ours.run(&id, TIME).await?;
            record(Row::DISK, self.ours.run(&id, TIME).await?);
            for (engine, rows) in [("Sync", Row::PEER_SYNC_DISK), ("Async", Row::PEER_ASYNC_DISK)] {
                let Some(peer) = &self.peer else { break };
                let vm = peer.boot(self.plan.shape, engine, false).await?;
                vm.run(TIME).await.map_err(peer_failed)?;
                record(rows, vm.run(TIME).await.map_err(peer_failed)?);
                vm.end_cleanly().await.map_err(peer_failed)?;
            }
        }
        Ok(())
    }
}
