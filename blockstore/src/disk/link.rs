//! The Disk's end of the link.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use slipway_ipc::{NO_DESCRIPTORS, Receiver, Sender};

use super::layer::Layer;
use super::{Disk, LinkError};
use crate::format::link::{LINK_VERSION, Open, Opening, ToDisk, ToStore, Usage};

pub(super) struct Link {
    sender: Sender,
    receiver: Receiver,
}

impl Disk {
    /// Takes a first link, or a new one after the store's process has restarted. Requests in flight go on.
    /// Call [`Disk::drive`] afterwards.
    pub fn relink(&mut self, link: OwnedFd) -> Result<(), LinkError> {
        let (sender, mut receiver) = slipway_ipc::split(link);
        let (Open { version, body }, descriptors) = receiver.recv()?;
        if version != LINK_VERSION {
            return Err(LinkError::Version { theirs: version, ours: LINK_VERSION });
        }
        let opening: Opening = postcard::from_bytes(&body).map_err(|_| LinkError::Malformed)?;
        let first = self.layers.is_empty();
        let complete = descriptors.len() == opening.layers.len() + opening.grants.len();
        let Some(&newest) = opening.layers.last().filter(|_| complete) else {
            return Err(LinkError::Malformed);
        };
        // A store that lacks the layer being written has lost track of this disk's writes.
        let lost = self
            .layers
            .last()
            .is_some_and(|layer| !opening.layers.contains(&layer.number) || layer.number == newest);
        if !first && (opening.volume != self.volume || lost) {
            return Err(LinkError::OtherDisk { theirs: opening.volume, ours: self.volume.clone() });
        }

        let known = self.next_layers.back().or(self.layers.last()).map_or(0, |layer| layer.number);
        let mut descriptors = descriptors.into_iter();
        let mut added = Vec::new();
        for (&number, file) in opening.layers.iter().zip(descriptors.by_ref().map(File::from)) {
            if number == newest {
                added.push(Layer::new(number, file));
            } else if number > known {
                added.push(Layer::recover(number, file).map_err(LinkError::Recovery)?);
            }
        }
        if first {
            self.layers = added;
            self.writes.max_unsaved_bytes = u64::MAX;
            self.misses.recording = opening.record_reads.then(Default::default);
        } else {
            self.layers.retain(|layer| opening.layers.contains(&layer.number));
            self.next_layers.extend(added);
        }
        (self.volume, self.size) = (opening.volume, opening.size);
        self.writes.max_unsaved_bytes = self.writes.max_unsaved_bytes.min(opening.max_unsaved_bytes);
        self.base.set_top(opening.top);
        // The new store does not know who holds the old files, so it could never ask for them back.
        self.base.close_all();
        self.base.accept(opening.grants, descriptors);

        self.ring.poll(receiver.as_fd());
        self.link = Some(Link { sender, receiver });
        self.reported = Usage::default();
        self.retry_misses();
        self.ring.submit(false);
        Ok(())
    }

    pub(super) fn send(&mut self, message: &ToStore) {
        if self.link.as_mut().is_some_and(|link| link.sender.send(message, NO_DESCRIPTORS).is_err()) {
            self.unlink();
        }
    }

    fn unlink(&mut self) {
        self.ring.stop_polling();
        self.link = None;
    }

    pub(super) fn serve_link(&mut self) {
        while let Some(link) = &mut self.link {
            match link.receiver.try_recv() {
                Ok(Some((message, descriptors))) => self.obey(message, descriptors),
                Ok(None) => return self.ring.poll(link.receiver.as_fd()),
                Err(_) => self.unlink(),
            }
        }
    }

    fn obey(&mut self, message: ToDisk, descriptors: Vec<OwnedFd>) {
        match message {
            ToDisk::Filled { miss, grants } => {
                let filled = grants.is_some();
                self.base.accept(grants.unwrap_or_default(), descriptors);
                self.miss_answered(miss, filled);
            }
            ToDisk::Evict(pack) => self.base.close(pack),
            ToDisk::Switch { layer } => {
                self.report_reads();
                self.report_served(1);
                self.next_layers
                    .extend(descriptors.into_iter().next().map(|file| Layer::new(layer, file.into())));
            }
            ToDisk::Named { layer, errno } => {
                self.flushes.named = self.flushes.named.max(layer);
                self.flushes.errno = self.flushes.errno.or(errno);
                self.start_round();
            }
            ToDisk::Rebase { top, through, grants } => {
                let newest = self.layers.last().map_or(0, |layer| layer.number);
                self.layers.retain(|layer| layer.number > through || layer.number == newest);
                self.base.set_top(top);
                self.base.accept(grants, descriptors);
                self.release_writes();
            }
            ToDisk::Retry { writes } => {
                self.retry_flush();
                self.writes.out_of_space &= !writes;
                self.release_writes();
            }
            ToDisk::Report => self.report_reads(),
        }
    }

    fn report_reads(&mut self) {
        if let Some((reads, _)) = self.misses.recording.take() {
            self.send(&ToStore::Reads(reads));
        }
    }
}
