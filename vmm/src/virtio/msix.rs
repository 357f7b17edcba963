//! A PCI function's MSI-X table, masks and pending bits (PCI 3.0, 6.8.2).

use serde::{Deserialize, Serialize};

/// Delivers a message: the two halves of its address, and its data.
pub(crate) trait Interrupts: Send + Sync {
    fn send(&self, message: [u32; 3]);
}

/// One for each queue of any device here, and one for changes of configuration.
pub(super) const VECTORS: usize = 4;
const ENABLED: u16 = 1 << 15;
const ALL_MASKED: u16 = 1 << 14;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Msix {
    control: u16,
    /// Each vector's message, then its mask.
    table: [[u32; 4]; VECTORS],
    pending: u8,
}

impl Default for Msix {
    fn default() -> Self {
        Self { control: 0, table: [[0, 0, 0, 1]; VECTORS], pending: 0 }
    }
}

impl Msix {
    pub(super) fn control(&self) -> u16 {
        self.control | (VECTORS as u16 - 1)
    }

    pub(super) fn set_control(&mut self, control: u16, interrupts: &dyn Interrupts) {
        self.control = control & (ENABLED | ALL_MASKED);
        self.deliver(interrupts);
    }

    pub(super) fn table(&self) -> &[u32] {
        self.table.as_flattened()
    }

    pub(super) fn set_table(&mut self, index: usize, value: u32, interrupts: &dyn Interrupts) {
        if let Some(word) = self.table.as_flattened_mut().get_mut(index) {
            *word = value;
            self.deliver(interrupts);
        }
    }

    pub(super) fn pending(&self) -> u8 {
        self.pending
    }

    /// Sends a vector's message, now or when it is unmasked.
    pub(super) fn raise(&mut self, vector: u16, interrupts: &dyn Interrupts) {
        if usize::from(vector) < VECTORS && self.control & ENABLED != 0 {
            self.pending |= 1 << vector;
            self.deliver(interrupts);
        }
    }

    fn deliver(&mut self, interrupts: &dyn Interrupts) {
        for (vector, &[low, high, data, mask]) in self.table.iter().enumerate() {
            if self.control == ENABLED && mask & 1 == 0 && self.pending & 1 << vector != 0 {
                self.pending &= !(1 << vector);
                interrupts.send([low, high, data]);
            }
        }
    }
}
