//! The guest's disk (virtio 1.2, 5.2), served by the block store.
//!
//! A save does not wait for requests in flight, since one may be waiting for a bucket. It records them, and
//! a restore submits them again: until the guest has seen a request complete, doing it twice is harmless.
#![allow(unsafe_code, reason = "lends guest memory to the disk")]

use std::collections::BTreeMap;
use std::mem;
use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};
use slipway_blockstore::{BLOCK_SIZE, Disk, Op};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_F_WRITE_ZEROES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::{FromBytes, IntoBytes};

use super::buffers::Buffers;
use super::transport::{Chain, Transport};
use super::{Device, Fault, Model, Slot, features};
use crate::error::{During, Error, Result};
use crate::events::{Events, Source};
use crate::memory::Ram;

const SECTOR: u64 = 512;
const QUEUE: u16 = 256;
/// The size until a disk is attached. Linux announces no change of size to or from zero.
const PLACEHOLDER: u64 = 1 << 20;
/// The most that one request may cover.
const LARGEST: u64 = 1 << 30;

pub(super) const MODEL: Model = Model {
    id: VIRTIO_ID_BLOCK,
    features: features(&[
        VIRTIO_BLK_F_SEG_MAX,
        VIRTIO_BLK_F_BLK_SIZE,
        VIRTIO_BLK_F_FLUSH,
        VIRTIO_BLK_F_DISCARD,
        VIRTIO_BLK_F_WRITE_ZEROES,
    ]),
    queues: &[QUEUE],
    config: || config(PLACEHOLDER),
};

fn config(size: u64) -> Vec<u8> {
    let (segments, block, sectors) = (u32::from(QUEUE) - 2, BLOCK_SIZE as u32, (LARGEST / SECTOR) as u32);
    let limits = [0, segments, 0, block, 0, 0, 0];
    let (discard, write_zeroes) = ([sectors, 1, block / SECTOR as u32], [sectors, 1, 1]);
    [(size / SECTOR).as_bytes(), limits.as_bytes(), discard.as_bytes(), write_zeroes.as_bytes()].concat()
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    _reserved: u32,
    sector: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Extent {
    sector: u64,
    sectors: u32,
    _flags: u32,
}

#[derive(Clone, Serialize, Deserialize)]
enum Action {
    Read { offset: u64, data: Buffers },
    Write { offset: u64, data: Buffers },
    Flush,
    Discard { offset: u64, len: u64 },
    WriteZeroes { offset: u64, len: u64 },
}

#[derive(Clone, Serialize, Deserialize)]
struct Request {
    head: u16,
    status: Buffers,
    /// What to do, or the status with which it is refused.
    action: Result<Action, u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Medium {
    Placeholder,
    /// Restored with a disk that has not been attached yet.
    Awaited,
    Attached,
}

pub(super) struct Block {
    /// Made before the jail closes, and so the only one that this process can have.
    disk: Option<Disk>,
    medium: Medium,
    /// Restored, and not submitted yet.
    held: Vec<Request>,
    /// By token. A request is taken out of its entry if the guest resets the device.
    in_flight: BTreeMap<u64, Option<Request>>,
    /// Tokens and statuses that the guest has not been told.
    finished: Vec<(u64, u32)>,
    next_token: u64,
    size_told: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedBlock {
    has_disk: bool,
    requests: Vec<Request>,
}

impl Block {
    pub(super) fn new(events: &Events) -> Result<Self> {
        let disk = Disk::new().during("preparing the disk")?;
        events.watch(&disk, Source::Device(Slot::Block)).during("watching the disk")?;
        Ok(Self {
            disk: Some(disk),
            medium: Medium::Placeholder,
            held: Vec::new(),
            in_flight: BTreeMap::new(),
            finished: Vec::new(),
            next_token: 0,
            size_told: None,
        })
    }

    pub(super) fn save(&self) -> SavedBlock {
        let requests = self.in_flight.values().flatten().chain(&self.held).cloned().collect();
        SavedBlock { has_disk: self.medium != Medium::Placeholder, requests }
    }

    pub(super) fn restore(&mut self, saved: SavedBlock) {
        self.medium = if saved.has_disk { Medium::Awaited } else { Medium::Placeholder };
        self.held = saved.requests;
    }

    pub(super) fn attach(&mut self, link: OwnedFd) -> Result<u64> {
        let step = "attaching the disk";
        let disk = self.disk.as_mut().ok_or_else(|| Error::failed(step, "one has been detached before"))?;
        disk.relink(link).during(step)?;
        self.medium = Medium::Attached;
        Ok(disk.largest_file())
    }

    pub(super) fn detach(&mut self) {
        if mem::replace(&mut self.medium, Medium::Placeholder) == Medium::Attached {
            self.idle();
            self.disk = None;
            // Whatever has finished comes first, and a second status for it is ignored.
            self.finished.extend(self.in_flight.keys().map(|&token| (token, VIRTIO_BLK_S_IOERR)));
        }
    }

    fn attached(&mut self) -> Option<&mut Disk> {
        self.disk.as_mut().filter(|_| self.medium == Medium::Attached)
    }

    fn start(&mut self, ram: Ram, request: Request) {
        let token = self.next_token;
        self.next_token += 1;
        match (&request.action, self.attached()) {
            (Err(status), _) => self.finished.push((token, *status)),
            (Ok(action), Some(disk)) => submit(disk, ram, token, action),
            (Ok(action), None) => self.finished.push((token, placeholder(ram, action))),
        }
        self.in_flight.insert(token, Some(request));
    }
}

impl Device for Block {
    fn serve(&mut self, transport: &mut Transport) -> Result<(), Fault> {
        if self.medium == Medium::Awaited {
            self.idle();
            return Ok(());
        }
        let size = self.attached().map_or(PLACEHOLDER, |disk| disk.size());
        if self.size_told.replace(size) != Some(size) {
            transport.set_config(config(size));
        }
        let ram = transport.ram;
        mem::take(&mut self.held).into_iter().for_each(|request| self.start(ram, request));
        while self.in_flight.len() < QUEUE.into()
            && let Some(chain) = transport.pop(0)?
        {
            self.start(ram, parse(ram, chain)?);
        }
        let was_full = self.in_flight.len() >= QUEUE.into();
        self.idle();
        if was_full && !self.finished.is_empty() {
            transport.notify();
        }
        let mut outcome = Ok(());
        for (token, status) in self.finished.drain(..) {
            let Some(Some(request)) = self.in_flight.remove(&token) else { continue };
            request.status.copy_from(ram, &[status as u8]);
            let read = match &request.action {
                Ok(Action::Read { data, .. }) if status == VIRTIO_BLK_S_OK => data.len(),
                _ => 0,
            };
            outcome = outcome.and(transport.complete(0, request.head, read + 1));
        }
        outcome
    }

    fn idle(&mut self) {
        if let Some(disk) = &mut self.disk {
            disk.drive(|token, result| {
                self.finished
                    .push((token, if result.is_ok() { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR }));
            });
        }
    }

    fn reset(&mut self) {
        self.held.clear();
        self.in_flight.values_mut().for_each(|request| *request = None);
    }
}

fn parse(ram: Ram, Chain { head, mut readable, mut writable }: Chain) -> Result<Request, Fault> {
    let header: Header = readable.read(ram).ok_or(Fault)?;
    let data = writable.take(writable.len().checked_sub(1).ok_or(Fault)?);
    // The disk checks a range against its size; this keeps the arithmetic there from overflowing.
    let place = |sector: u64, len: u64| {
        let offset = sector.checked_mul(SECTOR).filter(|offset| offset.checked_add(len).is_some());
        offset.filter(|_| len <= LARGEST && len.is_multiple_of(SECTOR)).ok_or(VIRTIO_BLK_S_IOERR)
    };
    let mut extent = || {
        let extent =
            readable.read::<Extent>(ram).filter(|_| readable.len() == 0).ok_or(VIRTIO_BLK_S_UNSUPP)?;
        let len = u64::from(extent.sectors) * SECTOR;
        Ok((place(extent.sector, len)?, len))
    };
    let action = match header.kind {
        VIRTIO_BLK_T_IN => {
            place(header.sector, data.len() as u64).map(|offset| Action::Read { offset, data })
        }
        VIRTIO_BLK_T_OUT => {
            place(header.sector, readable.len() as u64).map(|offset| Action::Write { offset, data: readable })
        }
        VIRTIO_BLK_T_FLUSH => Ok(Action::Flush),
        VIRTIO_BLK_T_DISCARD => extent().map(|(offset, len)| Action::Discard { offset, len }),
        VIRTIO_BLK_T_WRITE_ZEROES => extent().map(|(offset, len)| Action::WriteZeroes { offset, len }),
        _ => Err(VIRTIO_BLK_S_UNSUPP),
    };
    Ok(Request { head, status: writable, action })
}

fn submit(disk: &mut Disk, ram: Ram, token: u64, action: &Action) {
    let buffers: &[_] = &match action {
        Action::Read { data, .. } | Action::Write { data, .. } => data.iovecs(ram).collect(),
        _ => Vec::new(),
    };
    let op = match *action {
        Action::Read { offset, .. } => Op::Read { offset, buffers },
        Action::Write { offset, .. } => Op::Write { offset, buffers },
        Action::Flush => Op::Flush,
        Action::Discard { offset, len } => Op::Discard { offset, len },
        Action::WriteZeroes { offset, len } => Op::WriteZeroes { offset, len },
    };
    // SAFETY: the buffers are guest memory, which is never unmapped or borrowed.
    unsafe { disk.submit(token, op) };
}

/// Reads zeros, and refuses to take anything that it would lose.
fn placeholder(ram: Ram, action: &Action) -> u32 {
    match action {
        Action::Read { offset, data } if offset + data.len() as u64 <= PLACEHOLDER => {
            data.copy_from(ram, &vec![0; data.len()]);
            VIRTIO_BLK_S_OK
        }
        Action::Flush => VIRTIO_BLK_S_OK,
        _ => VIRTIO_BLK_S_IOERR,
    }
}
