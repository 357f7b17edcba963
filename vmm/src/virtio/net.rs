//! The guest's network card (virtio 1.2, 5.1), with nothing plugged into it: frames are dropped.

use std::os::fd::OwnedFd;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;

use super::transport::Transport;
use super::{Device, Fault, Model};
use crate::error::{Error, Result};
use crate::events::Events;

const TRANSMIT: usize = 1;

pub(super) const MODEL: Model =
    Model { id: VIRTIO_ID_NET, features: 0, queues: &[512, 256], config: Vec::new };

pub(super) struct Net;

impl Net {
    pub(super) fn new(_: &Events) -> Result<Self> {
        Ok(Self)
    }

    pub(super) fn attach(&mut self, _: OwnedFd) -> Result<()> {
        Err(Error::failed("attaching the network", "this build has no network stack"))
    }

    pub(super) fn save(&self) -> u8 {
        0
    }

    pub(super) fn restore(&mut self, _: u8) {}
}

impl Device for Net {
    fn serve(&mut self, transport: &mut Transport) -> Result<(), Fault> {
        while let Some(frame) = transport.pop(TRANSMIT)? {
            transport.complete_together(TRANSMIT, &[(frame.head, 0)])?;
        }
        Ok(())
    }
}
