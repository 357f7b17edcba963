//! Whether this process can run guests on the CPU itself.

use std::fs::OpenOptions;
use std::{fmt, io};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Virtualization {
    Hardware,
    /// The CPU does not offer it.
    Absent,
    /// The CPU offers it, but `/dev/kvm` is missing or does not work.
    NoDevice,
    NoPermission,
}

/// Some virtual machines have a `/dev/kvm` that only interprets instructions and cannot boot Linux, so the
/// CPU is asked first.
pub fn virtualization() -> Virtualization {
    use std::arch::x86_64::__cpuid;
    let vmx = __cpuid(1).ecx & (1 << 5) != 0;
    let svm = __cpuid(0x8000_0001).ecx & (1 << 2) != 0;
    if !vmx && !svm {
        return Virtualization::Absent;
    }
    match OpenOptions::new().read(true).write(true).open("/dev/kvm") {
        Ok(_) => Virtualization::Hardware,
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Virtualization::NoPermission,
        Err(_) => Virtualization::NoDevice,
    }
}

impl fmt::Display for Virtualization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hardware => "hardware virtualization is available",
            Self::Absent => "this CPU offers no hardware virtualization",
            Self::NoDevice => "/dev/kvm is missing (turn virtualization on in the firmware and load kvm)",
            Self::NoPermission => "this user may not open /dev/kvm (join the group kvm)",
        })
    }
}
