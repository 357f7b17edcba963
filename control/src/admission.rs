//! Keeping the host from running out of memory. A start is admitted by what is really free, not by nominal
//! sizes; when guests then grow into the reserve, the largest is saved and stopped before the kernel kills one.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::memory::private_bytes;
use crate::slot::Slot;
use crate::units::{GIB, MIB, format_size};
use crate::{Control, Error, Refusal, Result, Sandbox, State, StopRequest, describe};

/// What a start that is under way is about to touch.
const START_COST: u64 = 64 * MIB;
/// The fastest that guests fill memory, in bytes a second. It sets how soon to look again.
const FILL_RATE: f64 = (8 * GIB) as f64;
const SHORTEST_ROUND: Duration = Duration::from_millis(10);
const LONGEST_ROUND: Duration = Duration::from_secs(5);
pub(crate) const PRESSURE: &str = "the host was running out of memory";

/// The starts that are under way, and when one last began or ended.
pub(crate) struct Starts(watch::Sender<(u64, Instant)>);

pub(crate) struct Starting(watch::Sender<(u64, Instant)>);

impl Default for Starts {
    fn default() -> Self {
        Self(watch::Sender::new((0, Instant::now())))
    }
}

impl Starts {
    pub(crate) fn begin(&self) -> Starting {
        self.0.send_modify(|starts| *starts = (starts.0 + 1, Instant::now()));
        Starting(self.0.clone())
    }

    /// Waits until there has been no start for `quiet`.
    pub(crate) async fn lull(&self, quiet: Duration) {
        let mut starts = self.0.subscribe();
        loop {
            let (count, since) = *starts.borrow_and_update();
            tokio::select! {
                () = tokio::time::sleep_until(since + quiet), if count == 0 => return,
                _ = starts.changed() => {}
            }
        }
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        self.0.send_modify(|starts| *starts = (starts.0 - 1, Instant::now()));
    }
}

impl Control {
    pub(crate) fn memory_reserve(&self) -> u64 {
        self.config.settings.memory_reserve.unwrap_or((self.memory.total() / 20).max(512 * MIB))
    }

    /// Lets one more machine start. It is counted for as long as the result is kept.
    pub(crate) fn admit(&self) -> Result<Starting> {
        self.launcher()?;
        self.has_room()?;
        Ok(self.starts.begin())
    }

    pub(crate) fn has_room(&self) -> Result<()> {
        let refuse = |message: String| Err(Error::refused(Refusal::Unavailable, "out_of_capacity", message));
        if self.closing.load(Ordering::SeqCst) {
            return refuse("the daemon is stopping".into());
        }
        if self.is_draining() {
            return refuse("the host is draining, until `slipway hosts undrain`".into());
        }
        let (available, reserve) = (self.memory.available()?, self.memory_reserve());
        let needed = START_COST * (self.starts.0.borrow().0 + 1);
        if available < reserve.saturating_add(needed) {
            if self.memories.clear() {
                return self.has_room();
            }
            let [available, needed, reserve] = [available, needed, reserve].map(format_size);
            return refuse(format!(
                "the host has too little memory: {available} is available, and starting needs {needed} beyond the \
                 reserve of {reserve}. Stop a sandbox, or lower memory_reserve in config.toml"
            ));
        }
        Ok(())
    }

    pub(crate) async fn guard_memory(self: Arc<Self>) {
        let mut starts = self.starts.0.subscribe();
        loop {
            if self.slots.all().is_empty() && starts.borrow_and_update().0 == 0 {
                let _ = starts.changed().await;
            }
            let headroom =
                self.relieve().await.inspect_err(|error| tracing::error!("{}", describe(error))).unwrap_or(0);
            let round = Duration::from_secs_f64(headroom as f64 / FILL_RATE);
            tokio::time::sleep(round.clamp(SHORTEST_ROUND, LONGEST_ROUND)).await;
        }
    }

    /// Returns when the last quarter of what [`Control::relieve`] defends is all that is left.
    pub(crate) async fn memory_runs_out(&self) {
        while self.memory.available().is_ok_and(|available| available >= self.memory_reserve() / 8) {
            tokio::time::sleep(SHORTEST_ROUND).await;
        }
    }

    /// Acts once half the reserve is gone, and returns how far off that is.
    async fn relieve(self: &Arc<Self>) -> Result<u64> {
        let (available, floor) = (self.memory.available()?, self.memory_reserve() / 2);
        if available >= floor {
            return Ok(available - floor);
        }
        self.spares.clear().await;
        if self.memories.clear() && self.memory.available()? >= floor {
            return Ok(0);
        }
        let slots = self.slots.all();
        let leaving =
            |slot: &Slot| slot.read(|held| matches!(held.record.state, State::Archiving | State::Archived));
        // One stop at a time, unless the shortage deepens meanwhile.
        if available >= floor / 2 && slots.iter().any(leaving) {
            return Ok(0);
        }
        let running = |slot: &Slot| {
            slot.read(|held| {
                let guest = held.guest.as_ref().filter(|_| held.record.state == State::Ready)?;
                let Sandbox { id, epoch, .. } = &held.record;
                Some((private_bytes(guest.machine.pid()), id.clone(), *epoch, guest.machine.clone()))
            })
        };
        if let Some((bytes, id, epoch, machine)) =
            slots.iter().filter_map(running).max_by_key(|found| found.0)
        {
            // It must not go on growing while the stop is committed. The stop lets it run again, to flush.
            drop(machine.pause());
            tracing::warn!(sandbox = id, "stopping it, which frees {}: {PRESSURE}", format_size(bytes));
            let stop = |sandbox: &mut Sandbox| sandbox.request_stop(StopRequest::default(), PRESSURE);
            self.apply_held(&id, epoch, stop).await.inspect_err(|_| drop(machine.resume()))?;
        }
        Ok(0)
    }
}
