//! What is known of one command, shared between the thread that supervises it and those that ask about it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use rustix::event::{EventfdFlags, PollFd, PollFlags};

use super::cgroup::Cgroup;
use super::clone::Child;
use crate::agent::channel::{Channel, poll};
use crate::agent::failure::{Context, Result};
use crate::agent::{lock, sys};
use crate::protocol::frame::{Kind, MAX_DATA};
use crate::protocol::{Exit, MAX_KEPT_OUTPUT, Offsets, Progress, STOP_GRACE, Status};

pub(super) const OUTPUT_KINDS: [Kind; 2] = [Kind::Data, Kind::Stderr];
/// When all commands together keep this much, an output grows no further than [`MIN_KEPT`].
const TOTAL_KEPT: usize = 128 << 20;
const MIN_KEPT: usize = 64 << 10;

static KEPT: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Job {
    pub(super) pid: i32,
    state: Mutex<State>,
}

struct State {
    /// Until the process is reaped, its pid names nothing else.
    is_reaped: bool,
    exit: Option<Exit>,
    /// Held for as long as it may have processes.
    cgroup: Option<Arc<Cgroup>>,
    outputs: [Tail; 2],
    watchers: Vec<Weak<OwnedFd>>,
}

/// The end of one output.
#[derive(Default)]
struct Tail {
    bytes: VecDeque<u8>,
    written: u64,
}

impl Tail {
    fn start(&self) -> u64 {
        self.written - self.bytes.len() as u64
    }

    fn append(&mut self, bytes: &[u8]) {
        let before = self.bytes.len();
        let limit = if KEPT.load(Relaxed) < TOTAL_KEPT { MAX_KEPT_OUTPUT } else { before.max(MIN_KEPT) };
        self.written += bytes.len() as u64;
        let bytes = &bytes[bytes.len().saturating_sub(limit)..];
        self.bytes.drain(..(before + bytes.len()).saturating_sub(limit));
        if self.bytes.capacity() < self.bytes.len() + bytes.len() {
            self.bytes.reserve_exact((self.bytes.len() + bytes.len()).next_power_of_two() - self.bytes.len());
        }
        self.bytes.extend(bytes);
        KEPT.fetch_add(self.bytes.len() - before, Relaxed);
    }

    /// Some of what is kept between two offsets, both of which are within it.
    fn piece(&self, from: u64, to: u64) -> &[u8] {
        let (skip, (front, back)) = ((from - self.start()) as usize, self.bytes.as_slices());
        let rest = if skip < front.len() { &front[skip..] } else { &back[skip - front.len()..] };
        &rest[..rest.len().min(MAX_DATA).min((to - from) as usize)]
    }

    fn forget(&mut self) {
        KEPT.fetch_sub(std::mem::take(&mut self.bytes).len(), Relaxed);
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.forget();
    }
}

impl State {
    fn wake_watchers(&mut self) {
        let wake = |event: Arc<OwnedFd>| rustix::io::write(event, &1u64.to_ne_bytes());
        self.watchers.drain(..).filter_map(|watcher| watcher.upgrade()).for_each(|event| _ = wake(event));
    }

    /// An event that fires at the next output, or at the exit.
    fn watch(&mut self) -> Result<Arc<OwnedFd>> {
        let event = Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC).context("watching a command")?);
        self.watchers.retain(|watcher| watcher.strong_count() > 0);
        self.watchers.push(Arc::downgrade(&event));
        Ok(event)
    }
}

impl Job {
    pub(super) fn new(pid: i32, cgroup: Option<Arc<Cgroup>>) -> Self {
        let state =
            State { is_reaped: false, exit: None, cgroup, outputs: Default::default(), watchers: Vec::new() };
        Self { pid, state: Mutex::new(state) }
    }

    /// Signals the process group, if the command still runs.
    pub(super) fn signal(&self, signal: i32) -> std::io::Result<()> {
        let state = lock(&self.state);
        if state.is_reaped { Ok(()) } else { sys::kill(-self.pid, signal) }
    }

    pub(super) fn kill_tree(&self) {
        let _ = self.signal(libc::SIGKILL);
        if let Some(cgroup) = &lock(&self.state).cgroup {
            cgroup.kill();
        }
    }

    /// Says whether there was anything to ask.
    pub(super) fn ask_tree_to_end(&self) -> bool {
        let state = lock(&self.state);
        match &state.cgroup {
            Some(cgroup) if !cgroup.is_empty() => {
                cgroup.terminate();
                true
            }
            _ => !state.is_reaped && sys::kill(-self.pid, libc::SIGTERM).is_ok(),
        }
    }

    pub(super) fn kill_tree_after_grace(&self) {
        let deadline = Instant::now() + STOP_GRACE;
        let cgroup = lock(&self.state).cgroup.clone();
        if !cgroup.map_or_else(|| self.wait_for_exit(deadline), |cgroup| cgroup.wait_until_empty(deadline)) {
            self.kill_tree();
        }
    }

    fn wait_for_exit(&self, deadline: Instant) -> bool {
        while Instant::now() < deadline {
            let mut state = lock(&self.state);
            let (None, Ok(event)) = (state.exit, state.watch()) else { return state.exit.is_some() };
            drop(state);
            let _ = poll(&mut [PollFd::new(&event, PollFlags::IN)], Some(deadline));
        }
        false
    }

    pub(super) fn reap(&self, child: &Child) -> Exit {
        let mut state = lock(&self.state);
        state.is_reaped = true;
        let status = child.reap().ok().flatten();
        match status.and_then(|status| status.terminating_signal()) {
            Some(signal) => Exit::Signal(signal as u8),
            None => {
                Exit::Code(status.and_then(|status| status.exit_status()).map_or(u8::MAX, |code| code as u8))
            }
        }
    }

    pub(super) fn keep(&self, output: usize, bytes: &[u8]) {
        let mut state = lock(&self.state);
        state.outputs[output].append(bytes);
        state.wake_watchers();
    }

    /// Called after the last output.
    pub(super) fn finish(&self, exit: Exit) {
        let mut state = lock(&self.state);
        state.exit = Some(exit);
        state.wake_watchers();
    }

    /// Lets go of the cgroup, unless descendants remain that a later stop should reach.
    pub(super) fn release_empty_cgroup(&self) {
        lock(&self.state).cgroup.take_if(|cgroup| cgroup.is_empty());
    }

    pub(super) fn kept_bytes(&self) -> usize {
        lock(&self.state).outputs.iter().map(|tail| tail.bytes.len()).sum()
    }

    pub(super) fn forget_output(&self) {
        lock(&self.state).outputs.iter_mut().for_each(Tail::forget);
    }

    pub(super) fn status(&self) -> Status {
        let State { exit, outputs: [stdout, stderr], .. } = &*lock(&self.state);
        Status {
            pid: self.pid.cast_unsigned(),
            exit: *exit,
            kept_from: Offsets { stdout: stdout.start(), stderr: stderr.start() },
            written: Offsets { stdout: stdout.written, stderr: stderr.written },
        }
    }

    pub(super) fn attach(&self, from: Offsets, follow: bool, channel: &mut Channel) -> Result {
        let status = self.status();
        channel.queue(&status)?;
        let mut at = [from.stdout, from.stderr];
        let until = if follow { [u64::MAX; 2] } else { [status.written.stdout, status.written.stderr] };
        loop {
            let mut state = lock(&self.state);
            let kept = [0, 1]
                .map(|index| at[index].clamp(state.outputs[index].start(), state.outputs[index].written));
            if std::mem::replace(&mut at, kept) != kept {
                channel.queue(&Progress::Skipped(Offsets { stdout: at[0], stderr: at[1] }))?;
            }
            for (index, tail) in state.outputs.iter().enumerate() {
                if at[index] < until[index].min(tail.written) {
                    let piece = tail.piece(at[index], until[index].min(tail.written));
                    channel.queue_bytes(OUTPUT_KINDS[index], piece);
                    at[index] += piece.len() as u64;
                }
            }
            let is_caught_up = at == kept;
            if is_caught_up && (!follow || state.exit.is_some()) {
                let exit = if follow { state.exit } else { status.exit };
                drop(state);
                return channel.reply(&Progress::End(exit));
            }
            let event = is_caught_up.then(|| state.watch()).transpose()?;
            drop(state);
            channel.flush()?;
            event.map_or(Ok(()), |event| channel.wait_for(event.as_fd()))?;
        }
    }
}
