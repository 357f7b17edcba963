//! A balloon that is never inflated, and only takes reports of free pages (virtio 1.2, 5.5.6.7).

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::transport::Transport;
use super::{Device, Fault, Model, features};
use crate::memory;

const PAGE_REPORTING: u32 = 5;
/// After the queues for inflating and deflating.
const REPORTS: usize = 2;

pub(super) const MODEL: Model = Model {
    id: VIRTIO_ID_BALLOON,
    features: features(&[PAGE_REPORTING]),
    queues: &[2, 2, 32],
    config: Vec::new,
};

pub(super) struct Balloon;

impl Device for Balloon {
    fn serve(&mut self, transport: &mut Transport) -> Result<(), Fault> {
        while let Some(report) = transport.pop(REPORTS)? {
            report.writable.slices(transport.ram).for_each(memory::release);
            transport.complete(REPORTS, report.head, 0)?;
        }
        Ok(())
    }
}
