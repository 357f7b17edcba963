//! Sees one command through to its exit, moving its input and output.
//!
//! Nothing here blocks but the one `poll`, so a timeout or a hang-up is acted on even while the host is
//! not reading or the command is not. Each side is read only when the other has taken what came before.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::job::{Job, OUTPUT_KINDS};
use super::launch::{self, Launched};
use super::orphans;
use crate::agent::channel::{Channel, poll};
use crate::agent::failure::{Result, invalid};
use crate::agent::sys;
use crate::protocol::frame::{self, Kind, MAX_DATA};
use crate::protocol::{Control, Exit, Progress, Stdin};

const USUAL_PIPE: usize = 64 << 10;
/// The most that an unprivileged process can make a pipe hold.
const LARGEST_PIPE: usize = 1 << 20;
const END_OF_FILE_KEY: u8 = 4;

/// When output goes to the host.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::agent) enum Delivery {
    Prompt,
    /// At the exit, or when there is much of it.
    Gathered,
}

pub(super) enum Sink<'c, 'b> {
    Host(&'c mut Channel<'b>, Delivery),
    Kept,
    Nowhere,
}

pub(super) struct Supervisor<'j, 'c, 'b> {
    job: &'j Job,
    process: Launched,
    sink: Sink<'c, 'b>,
    deadline: Option<Instant>,
    timed_out: bool,
    input: Vec<u8>,
    input_written: usize,
    input_has_ended: bool,
    scratch: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Source {
    Host,
    Stdin,
    Output(usize),
    Exit,
}

impl<'j, 'c, 'b> Supervisor<'j, 'c, 'b> {
    pub(super) fn new(
        job: &'j Job,
        process: Launched,
        stdin: Stdin,
        deadline: Option<Instant>,
        sink: Sink<'c, 'b>,
    ) -> Self {
        let (input, input_has_ended) = match stdin {
            Stdin::Bytes(bytes) => (bytes, true),
            Stdin::Stream if matches!(sink, Sink::Host(_, Delivery::Prompt)) => (Vec::new(), false),
            // A terminal stays open for typing.
            _ => (Vec::new(), !process.is_terminal),
        };
        let scratch = Vec::new();
        Self {
            job,
            process,
            sink,
            deadline,
            timed_out: false,
            input,
            input_written: 0,
            input_has_ended,
            scratch,
        }
    }

    pub(super) fn run(mut self) -> Exit {
        loop {
            if self.exchange().is_err() {
                self.hang_up();
            }
            if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                self.timed_out = true;
                self.job.kill_tree();
            }
            for (source, events) in self.wait() {
                match source {
                    Source::Host if self.hear_host(events).is_err() => self.hang_up(),
                    Source::Host | Source::Stdin => {}
                    Source::Output(index) => _ = self.read_output(index),
                    Source::Exit => return self.finish(),
                }
            }
        }
    }

    fn must_send(&self) -> bool {
        match &self.sink {
            Sink::Host(channel, Delivery::Prompt) => channel.queued() > 0,
            Sink::Host(channel, Delivery::Gathered) => channel.queued() >= USUAL_PIPE,
            _ => false,
        }
    }

    fn wait(&self) -> Vec<(Source, PollFlags)> {
        let mut waits = vec![(Source::Exit, PollFd::new(&self.process.child.pidfd, PollFlags::IN))];
        if let Sink::Host(channel, _) = &self.sink {
            let mut events = PollFlags::RDHUP;
            events.set(PollFlags::IN, self.input.is_empty());
            events.set(PollFlags::OUT, self.must_send());
            waits.push((Source::Host, PollFd::new(&**channel, events)));
        }
        if let Some(stdin) = self.process.stdin.as_ref().filter(|_| !self.input.is_empty()) {
            waits.push((Source::Stdin, PollFd::new(stdin, PollFlags::OUT)));
        }
        for (index, output) in self.process.outputs.iter().enumerate().filter(|_| !self.must_send()) {
            waits.extend(
                output.as_ref().map(|output| (Source::Output(index), PollFd::new(output, PollFlags::IN))),
            );
        }
        let (sources, mut fds): (Vec<_>, Vec<_>) = waits.into_iter().unzip();
        // It fails only for want of memory, and then reports no events and is tried again.
        let _ = poll(&mut fds, self.deadline);
        sources
            .into_iter()
            .zip(fds.iter().map(PollFd::revents))
            .filter(|(_, events)| !events.is_empty())
            .collect()
    }

    fn hear_host(&mut self, events: PollFlags) -> Result {
        match &mut self.sink {
            Sink::Host(channel, _) if events.contains(PollFlags::IN) => channel.fill(),
            _ if events == PollFlags::OUT => Ok(()),
            _ => Err(invalid("the host closed the stream")),
        }
    }

    /// Passes on whatever can be passed on without waiting, in both directions.
    fn exchange(&mut self) -> Result {
        let must_send = self.must_send();
        if let (Sink::Host(channel, _), true) = (&mut self.sink, must_send) {
            channel.try_flush()?;
        }
        while self.write_input() {
            let Sink::Host(channel, _) = &mut self.sink else { break };
            let Some((kind, payload)) = channel.buffered()? else { break };
            match kind {
                Kind::Data => self.input.extend_from_slice(channel.payload(payload)),
                Kind::Message => match frame::decode(channel.payload(payload))? {
                    Control::CloseStdin => self.input_has_ended = true,
                    Control::Signal(signal) => _ = self.job.signal(signal),
                    Control::Resize(size) => {
                        _ = self.process.outputs[0]
                            .as_ref()
                            .map(|terminal| launch::resize(terminal.as_fd(), size));
                    }
                },
                other => return Err(frame::Error::Unexpected(other).into()),
            }
        }
        Ok(())
    }

    /// Says whether all input so far has been dealt with. What the command no longer reads is dropped.
    fn write_input(&mut self) -> bool {
        if self.process.is_terminal && std::mem::take(&mut self.input_has_ended) {
            self.input.push(END_OF_FILE_KEY);
        }
        while let Some(stdin) = self.process.stdin.as_ref().filter(|_| self.input_written < self.input.len())
        {
            match rustix::io::write(stdin, &self.input[self.input_written..]) {
                Ok(written) => self.input_written += written,
                Err(Errno::AGAIN) => {
                    let _ = rustix::pipe::fcntl_setpipe_size(stdin, MAX_DATA);
                    return false;
                }
                Err(_) => self.process.stdin = None,
            }
        }
        self.input.clear();
        self.input_written = 0;
        if self.input_has_ended {
            self.process.stdin = None;
        }
        true
    }

    /// Returns how much was there.
    fn read_output(&mut self, index: usize) -> usize {
        let Some(output) = &self.process.outputs[index] else { return 0 };
        let result = match &mut self.sink {
            Sink::Host(channel, _) => channel.queue_from(OUTPUT_KINDS[index], output.as_fd()),
            sink => {
                self.scratch.clear();
                self.scratch.reserve(USUAL_PIPE);
                let result = sys::read_onto(output.as_fd(), &mut self.scratch, USUAL_PIPE);
                if matches!(sink, Sink::Kept) && !self.scratch.is_empty() {
                    self.job.keep(index, &self.scratch);
                }
                result
            }
        };
        match result {
            // A command that fills its pipe is a fast writer, and larger pieces mean fewer wake-ups.
            Ok(USUAL_PIPE) => _ = rustix::pipe::fcntl_setpipe_size(output, MAX_DATA),
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.process.outputs[index] = None,
        }
        result.unwrap_or(0)
    }

    /// What a dropped line does to a login. A command that ignores it runs on, until its timeout.
    fn hang_up(&mut self) {
        self.sink = Sink::Nowhere;
        let _ = self.job.signal(libc::SIGHUP).and_then(|()| self.job.signal(libc::SIGCONT));
        self.process.stdin = None;
        self.input.clear();
        if self.process.is_terminal {
            self.process.outputs[0] = None;
        }
    }

    fn finish(mut self) -> Exit {
        let exit = self.job.reap(&self.process.child);
        let exit = if self.timed_out { Exit::TimedOut } else { exit };
        self.process.far_ends.clear();
        self.process.stdin = None;
        for index in 0..2 {
            // All that the command wrote is in the pipe by now. A child of it may go on writing for ever.
            let mut left = LARGEST_PIPE;
            while let length @ 1.. = self.read_output(index).min(left) {
                left -= length;
            }
        }
        let held_open = std::mem::take(&mut self.process.outputs).into_iter().flatten();
        held_open.filter(|_| !self.process.is_terminal).for_each(|pipe: OwnedFd| orphans::discard(pipe));
        self.job.finish(exit);
        if let Sink::Host(channel, _) = self.sink {
            let _ = channel.reply(&Progress::End(Some(exit)));
        }
        exit
    }
}
