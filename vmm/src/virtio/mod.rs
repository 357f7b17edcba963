//! The virtio devices: their PCI [`Functions`], which the guest programs, and the [`Devices`] behind them,
//! which the main thread serves.
//!
//! The guest is hostile. A bad request fails; a bad queue takes its device out of service until it is reset.
//! While the machine is paused no device takes a request, completes one or raises an interrupt.

mod balloon;
mod block;
mod buffers;
#[cfg(test)]
mod driver;
mod entropy;
#[cfg(test)]
mod fuzz;
mod msix;
mod net;
mod pci;
#[cfg(test)]
mod tests;
mod transport;
mod vsock;

use std::mem;
use std::os::fd::OwnedFd;

pub(crate) use msix::Interrupts;
pub(crate) use pci::{Functions, MEMORY_WINDOW, PORT_WINDOW};
use serde::{Deserialize, Serialize};
pub(crate) use transport::SavedFunction;
use vmm_sys_util::epoll::EventSet;

use self::block::{Block, SavedBlock};
use self::net::Net;
use self::transport::Transport;
use self::vsock::{SavedVsock, Vsock};
use crate::error::Result;
use crate::events::Events;

/// The devices, in the order of their PCI slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    Block,
    Vsock,
    Net,
    Balloon,
    Entropy,
}

impl Slot {
    pub(crate) const ALL: [Self; 5] = [Self::Block, Self::Vsock, Self::Net, Self::Balloon, Self::Entropy];

    fn model(self) -> &'static Model {
        [&block::MODEL, &vsock::MODEL, &net::MODEL, &balloon::MODEL, &entropy::MODEL][self as usize]
    }
}

/// What a kind of device offers.
struct Model {
    id: u32,
    features: u64,
    /// Each queue's largest size.
    queues: &'static [u16],
    config: fn() -> Vec<u8>,
}

const fn features(bits: &[u32]) -> u64 {
    match bits {
        [] => 0,
        [bit, rest @ ..] => 1 << *bit | features(rest),
    }
}

/// The guest has broken the rules of a queue.
#[derive(Debug)]
struct Fault;

impl From<virtio_queue::Error> for Fault {
    fn from(_: virtio_queue::Error) -> Self {
        Self
    }
}

trait Device {
    /// Does what can be done without waiting.
    fn serve(&mut self, transport: &mut Transport) -> Result<(), Fault>;

    /// Keeps the backend going while the guest's memory is out of bounds.
    fn idle(&mut self) {}

    /// Forgets what the guest's last driver had asked for.
    fn reset(&mut self) {}
}

pub(crate) struct Devices {
    block: Block,
    vsock: Vsock,
    net: Net,
    /// Which devices may have something to do.
    due: [bool; Slot::ALL.len()],
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedDevices {
    block: SavedBlock,
    vsock: SavedVsock,
    net: slipway_net::Connections,
}

impl Devices {
    pub(crate) fn new(events: &Events) -> Result<Self> {
        let (block, net) = (Block::new(events)?, Net::new(events)?);
        Ok(Self { block, vsock: Vsock::new(events.clone()), net, due: [false; _] })
    }

    pub(crate) fn save(&self) -> SavedDevices {
        SavedDevices { block: self.block.save(), vsock: self.vsock.save(), net: self.net.save() }
    }

    pub(crate) fn restore(&mut self, saved: SavedDevices) {
        self.block.restore(saved.block);
        self.vsock.restore(saved.vsock);
        self.net.restore(saved.net);
    }

    /// Gives the greatest length of a file that the disk writes.
    pub(crate) fn attach_disk(&mut self, link: OwnedFd) -> Result<u64> {
        self.wake(Slot::Block);
        self.block.attach(link)
    }

    pub(crate) fn detach_disk(&mut self) {
        self.wake(Slot::Block);
        self.block.detach();
    }

    pub(crate) fn attach_net(&mut self, link: OwnedFd) -> Result<()> {
        self.wake(Slot::Net);
        self.net.attach(link)
    }

    pub(crate) fn connect(&mut self, port: u32, stream: OwnedFd) {
        self.wake(Slot::Vsock);
        self.vsock.connect(port, stream);
    }

    /// Closes the streams to a guest that has ended, once they have delivered what it sent.
    pub(crate) fn hang_up(&mut self) {
        self.vsock.hang_up();
    }

    pub(crate) fn stream_changed(&mut self, port: u32, events: EventSet) {
        self.wake(Slot::Vsock);
        self.vsock.stream_changed(port, events);
    }

    pub(crate) fn wake(&mut self, slot: Slot) {
        self.due[slot as usize] = true;
    }

    /// For a resume or a restore: notifications that came in the meantime were not kept.
    pub(crate) fn wake_all(&mut self) {
        self.due.fill(true);
    }

    /// Gives each device that is due a turn. There are no `functions` unless the machine is running.
    pub(crate) fn serve(&mut self, functions: Option<&Functions>) {
        let devices: [&mut dyn Device; _] =
            [&mut self.block, &mut self.vsock, &mut self.net, &mut balloon::Balloon, &mut entropy::Entropy];
        for (slot, device) in Slot::ALL.into_iter().zip(devices) {
            if !mem::take(&mut self.due[slot as usize]) {
                continue;
            }
            let mut transport = functions.map(|functions| functions.lock(slot));
            if transport.as_mut().is_some_and(|transport| transport.take_reset()) {
                device.reset();
            }
            match transport.filter(|transport| transport.is_live()) {
                Some(mut transport) => {
                    let outcome = device.serve(&mut transport);
                    transport.end_turn(outcome);
                }
                None => device.idle(),
            }
        }
    }
}
