//! Random bytes from the host's kernel (virtio 1.2, 5.4).

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::transport::Transport;
use super::{Device, Fault, Model};

pub(super) const MODEL: Model = Model { id: VIRTIO_ID_RNG, features: 0, queues: &[8], config: Vec::new };

pub(super) struct Entropy;

impl Device for Entropy {
    fn serve(&mut self, transport: &mut Transport) -> Result<(), Fault> {
        while let Some(request) = transport.pop(0)? {
            // Up to this size the call is never cut short. A device may give fewer bytes than were asked for.
            let mut random = [0; 256];
            let got = getrandom(&mut random, GetRandomFlags::empty()).map_err(|_| Fault)?;
            transport.complete(0, request.head, request.writable.copy_from(transport.ram, &random[..got]))?;
        }
        Ok(())
    }
}
