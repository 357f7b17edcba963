//! The size of a sandbox: Boat's four types, and anything between.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use slipway_vmm::{MAX_MEMORY_MIB, MAX_VCPUS, MIN_MEMORY_MIB, Shape};

use crate::units::{GIB, MIB};
use crate::{Error, Result};

const DISK_GIB: RangeInclusive<u32> = 1..=251;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SandboxType {
    Small,
    Default,
    Large,
    Xlarge,
}

impl SandboxType {
    pub const ALL: [Self; 4] = [Self::Small, Self::Default, Self::Large, Self::Xlarge];

    pub fn size(self) -> Size {
        let (vcpus, memory_gib, disk_gib) = match self {
            Self::Small => (2, 4, 51),
            Self::Default => (4, 8, 51),
            Self::Large => (8, 16, 111),
            Self::Xlarge => (16, 32, 251),
        };
        Size { vcpus, memory_mib: memory_gib * 1024, disk_gib }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Small => "small",
            Self::Default => "default",
            Self::Large => "large",
            Self::Xlarge => "xlarge",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_gib: u32,
}

impl Size {
    /// The smallest type that has this many vCPUs and this much memory.
    pub fn sandbox_type(self) -> SandboxType {
        let holds =
            |kind: &SandboxType| kind.size().vcpus >= self.vcpus && kind.size().memory_mib >= self.memory_mib;
        SandboxType::ALL.into_iter().find(holds).unwrap_or(SandboxType::Xlarge)
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_gib) * GIB
    }

    pub(crate) fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) * MIB
    }

    pub(crate) fn shape(self) -> Shape {
        Shape { vcpus: self.vcpus, memory_mib: self.memory_mib }
    }
}

/// A size as a request gives it: a type, single figures that override the type's, both or neither.
#[derive(Debug, Clone, Copy, Default)]
pub struct SizeRequest {
    pub sandbox_type: Option<SandboxType>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_gib: Option<u32>,
}

impl SizeRequest {
    pub fn for_new_disk(self) -> Result<Size> {
        self.over(self.sandbox_type.unwrap_or(SandboxType::Default).size())
    }

    /// A disk never shrinks: under a smaller type it stays as it is.
    pub(crate) fn for_disk_of(self, present: Size) -> Result<Size> {
        let typed = self.sandbox_type.map_or(present, SandboxType::size);
        let size = self.over(Size { disk_gib: typed.disk_gib.max(present.disk_gib), ..typed })?;
        if size.disk_gib < present.disk_gib {
            let message =
                format!("a disk of {} GiB cannot shrink to {} GiB", present.disk_gib, size.disk_gib);
            return Err(Error::invalid("type_too_small", message));
        }
        Ok(size)
    }

    fn over(self, base: Size) -> Result<Size> {
        let within = |asked: Option<u32>, default: u32, range: RangeInclusive<u32>, unit: &str| {
            let value = asked.unwrap_or(default);
            let message =
                || format!("a sandbox has {} to {} {unit}, not {value}", range.start(), range.end());
            if range.contains(&value) { Ok(value) } else { Err(Error::invalid("invalid_size", message())) }
        };
        Ok(Size {
            vcpus: within(self.vcpus, base.vcpus.into(), 1..=MAX_VCPUS.into(), "vCPUs")? as u8,
            memory_mib: within(
                self.memory_mib,
                base.memory_mib,
                MIN_MEMORY_MIB..=MAX_MEMORY_MIB,
                "MiB of memory",
            )?,
            disk_gib: within(self.disk_gib, base.disk_gib, DISK_GIB, "GiB of disk")?,
        })
    }
}
