//! The one epoll on which a machine's main thread sleeps, with no timeout.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;

use crate::virtio::Slot;

const STREAM: EventSet = EventSet::from_bits_truncate(
    EventSet::IN.bits() | EventSet::READ_HANG_UP.bits() | EventSet::EDGE_TRIGGERED.bits(),
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Listener,
    Client,
    /// A vCPU has seen the guest end.
    Ended,
    /// The guest has notified a device, or its backend has news.
    Device(Slot),
    /// The host's end of the vsock stream with this port.
    Stream(u32),
}

impl Source {
    fn token(self) -> u64 {
        let (kind, detail) = match self {
            Self::Listener => (0, 0),
            Self::Client => (1, 0),
            Self::Ended => (2, 0),
            Self::Device(slot) => (3, slot as u32),
            Self::Stream(port) => (4, port),
        };
        kind << 32 | u64::from(detail)
    }

    fn from_token(token: u64) -> Self {
        match (token >> 32, token as u32) {
            (0, _) => Self::Listener,
            (1, _) => Self::Client,
            (2, _) => Self::Ended,
            (3, slot) => Self::Device(Slot::ALL[slot as usize]),
            (_, port) => Self::Stream(port),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Events(Arc<Epoll>);

impl Events {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(Epoll::new()?)))
    }

    /// Reports a descriptor for as long as it is readable.
    pub(crate) fn watch(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        self.add(&fd.as_fd(), EventSet::IN, source)
    }

    /// Reports each write to an eventfd, which then never needs reading.
    pub(crate) fn watch_edges(&self, fd: &EventFd, source: Source) -> io::Result<()> {
        self.add(fd, EventSet::IN | EventSet::EDGE_TRIGGERED, source)
    }

    /// Reports each time that a socket gets something to read, or is closed.
    pub(crate) fn watch_stream(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        self.add(&fd.as_fd(), STREAM, source)
    }

    /// Whether to report room in a watched socket as well. That is a wake-up for each of its peer's reads.
    pub(crate) fn watch_room(&self, fd: impl AsFd, source: Source, wanted: bool) -> io::Result<()> {
        let event = EpollEvent::new(if wanted { STREAM | EventSet::OUT } else { STREAM }, source.token());
        self.0.ctl(ControlOperation::Modify, fd.as_fd().as_raw_fd(), event)
    }

    /// Closing a descriptor is enough, unless another process may still hold it.
    pub(crate) fn forget(&self, fd: impl AsFd) {
        let _ = self.0.ctl(ControlOperation::Delete, fd.as_fd().as_raw_fd(), EpollEvent::default());
    }

    fn add(&self, fd: &impl AsRawFd, events: EventSet, source: Source) -> io::Result<()> {
        self.0.ctl(ControlOperation::Add, fd.as_raw_fd(), EpollEvent::new(events, source.token()))
    }

    /// What has happened, after sleeping until something does.
    pub(crate) fn next(&self) -> io::Result<impl Iterator<Item = (Source, EventSet)> + use<>> {
        let mut ready = [EpollEvent::default(); 32];
        let count = match self.0.wait(-1, &mut ready) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            count => count?,
        };
        Ok(ready.into_iter().take(count).map(|event| (Source::from_token(event.data()), event.event_set())))
    }
}
