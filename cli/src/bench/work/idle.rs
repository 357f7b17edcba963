//! The groups that measure what an idle sandbox costs its host.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use slipway_control::HostMemory;

use super::{SANDBOXES, Work, end, greet};
use crate::bench::report::Row;
use crate::client::Call;
use crate::{Error, Result};

const IDLE: usize = 50;
/// A guest begins to report its free pages after five seconds, and a small one needs three passes of two.
const SETTLING: Duration = Duration::from_secs(14);
const WATCH: Duration = Duration::from_secs(10);
/// Sets `n` to how often the threads of the shell's parent, the agent, have gone to sleep.
const AGENT_SLEEPS: &str = r#"n=0; for file in /proc/$PPID/task/*/status; do
    while read -r key count; do [ "$key" != voluntary_ctxt_switches: ] || n=$((n + count)); done <$file; done"#;

impl Work {
    fn ensure_beside_daemon(&self) -> Result<()> {
        let elsewhere = || Error::Usage("it has to be measured on the daemon's host".into());
        self.plan.beside_daemon.then_some(()).ok_or_else(elsewhere)
    }

    pub(super) async fn memory(&self) -> Result<()> {
        self.ensure_beside_daemon()?;
        let available = async || {
            tokio::time::sleep(SETTLING).await;
            Result::<f64>::Ok(HostMemory::find()?.available()? as f64 / f64::from(1 << 20))
        };
        self.warm_up(&self.minimal).await?;
        self.ours.spares(false).await?;
        let before = available().await?;
        for _ in 0..IDLE {
            self.greet(self.ours.make(SANDBOXES, &self.minimal).await?).await?;
        }
        self.ours.spares(true).await?;
        let each = (before - available().await?) / IDLE as f64;
        self.report.borrow_mut().add(Row::Memory, Ok(each));
        self.ours.clear_up().await?;
        let Some(peer) = &self.peer else { return Ok(()) };
        let (before, mut vms) = (available().await?, Vec::new());
        for _ in 0..IDLE {
            vms.push(greet(peer.restore().await?).await?);
        }
        let each = (before - available().await?) / IDLE as f64;
        self.report.borrow_mut().add(Row::PeerMemory, Ok(each));
        end(vms).await
    }

    /// Of the VMM it counts the thread that serves the devices. A vCPU's wakes for the guest kernel's timers.
    pub(super) async fn wake_ups(&self) -> Result<()> {
        self.ensure_beside_daemon()?;
        self.warm_up(&self.minimal).await?;
        self.ours.spares(false).await?;
        let others = vmms();
        let id = self.greet(self.ours.ready(&self.minimal).await?).await?;
        let crowded = || Error::Daemon("other sandboxes were starting at the same time".into());
        let new: Vec<PathBuf> = vmms().difference(&others).cloned().collect();
        let [vmm] = &new[..] else { return Err(crowded()) };
        // What the start wrote reaches the disk, and is saved, before the count begins.
        self.ours.client.post(&["sandboxes", &id, "snapshots"]).call().await?;
        let (settling, watch) = (SETTLING.as_secs(), WATCH.as_secs());
        // It prints only once the VMM's count is over too, since output wakes both.
        let line = format!(
            "sleep {settling}; {AGENT_SLEEPS}; before=$n; sleep {watch}; {AGENT_SLEEPS}; sleep 1; echo $((n - before))"
        );
        let of_vmm = async {
            tokio::time::sleep(SETTLING).await;
            let before = sleeps(vmm);
            tokio::time::sleep(WATCH).await;
            Some(sleeps(vmm)? - before?)
        };
        let (of_agent, of_vmm) = tokio::join!(self.ours.run(&id, &line), of_vmm);
        let of_agent = of_agent?.trim().parse::<f64>().ok();
        for (row, count) in [(Row::VmmWakeUps, of_vmm), (Row::AgentWakeUps, of_agent)] {
            let rate = count.map(|count| count / WATCH.as_secs_f64());
            self.report.borrow_mut().add(row, rate.ok_or_else(|| "its counters could not be read".into()));
        }
        Ok(())
    }
}

/// The folders in `/proc` of the processes that are a VMM, or their parent.
fn vmms() -> HashSet<PathBuf> {
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let is_vmm = |process: &PathBuf| {
        std::fs::read(process.join("cmdline")).is_ok_and(|line| line.ends_with(b"\0vmm\0"))
    };
    processes.filter(is_vmm).collect()
}

fn sleeps(process: &std::path::Path) -> Option<f64> {
    let status = std::fs::read_to_string(process.join("status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
}
