//! The state file: everything about a saved machine but the contents of its memory.
//!
//! Eight bytes of magic, a little-endian `u32` version, the CRC-32 of the rest, then [`State`] in postcard.
//! Postcard does not describe itself, so any change to a type in here is a new version.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use kvm_bindings::{kvm_cpuid_entry2, kvm_irqchip};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bus::SavedBus;
use super::registers::Registers;
use crate::Shape;
use crate::error::{During, Error, Result};
use crate::memory::length;
use crate::virtio::{SavedDevices, SavedFunction};

const MAGIC: &[u8; 8] = b"slipwyVM";
pub(super) const VERSION: u32 = 1;
const LARGEST: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    pub(super) shape: Shape,
    /// The parts of the memory file that are not known to be zeros.
    pub(super) data: Vec<Range<u64>>,
    pub(super) cpuid: Vec<kvm_cpuid_entry2>,
    pub(super) tsc_khz: u32,
    pub(super) vcpus: Vec<Registers>,
    pub(super) interrupt_controllers: Vec<kvm_irqchip>,
    pub(super) clock_ns: u64,
    pub(super) bus: SavedBus,
    pub(super) functions: Vec<SavedFunction>,
    pub(super) devices: SavedDevices,
}

pub(super) fn write(state: &impl Serialize, file: &File) -> Result<()> {
    let step = "writing the state file";
    let body = postcard::to_stdvec(state).during(step)?;
    let bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &crc32fast::hash(&body).to_le_bytes(), &body].concat();
    file.write_all_at(&bytes, 0).during(step)?;
    file.set_len(bytes.len() as u64).during(step)
}

pub(super) fn read<T: DeserializeOwned>(file: &File) -> Result<T> {
    let step = "reading the state file";
    let mut bytes = vec![0; length(file).during(step)?.min(LARGEST) as usize];
    file.read_exact_at(&mut bytes, 0).during(step)?;
    let Some(([v0, v1, v2, v3, checksum @ ..], body)) =
        bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk::<8>)
    else {
        return Err(Error::Damaged("its state file is not one".into()));
    };
    let found = u32::from_le_bytes([*v0, *v1, *v2, *v3]);
    if found != VERSION {
        return Err(Error::StateVersion { found, expected: VERSION });
    }
    if crc32fast::hash(body).to_le_bytes() != *checksum {
        return Err(Error::Damaged("its state file fails its checksum".into()));
    }
    postcard::from_bytes(body).map_err(|error| Error::Damaged(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_told_from_damage() {
        let file = tempfile::tempfile().unwrap();
        assert!(matches!(read::<String>(&file), Err(Error::Damaged(_))));
        write(&"state", &file).unwrap();
        assert_eq!(read::<String>(&file).unwrap(), "state");
        file.write_all_at(b"S", 17).unwrap();
        assert!(matches!(read::<String>(&file), Err(Error::Damaged(_))));
        file.write_all_at(&[9], 8).unwrap();
        assert_eq!(read::<String>(&file), Err(Error::StateVersion { found: 9, expected: VERSION }));
    }
}
