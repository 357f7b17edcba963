//! A vCPU and the thread that runs it.
//!
//! KVM's `immediate_exit` byte is the order to stop. The thread holds the vCPU's lock while it runs, and
//! lets go only once `KVM_RUN` has been interrupted: by then KVM has completed the last port or memory
//! access, so the registers are fit to save.
#![allow(unsafe_code, reason = "shares a byte with KVM, and has an ioctl that kvm-ioctls lacks")]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread::{self, JoinHandle};

use kvm_bindings::{KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::{Mutex, MutexGuard};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::bus::Bus;
use crate::Exit;
use crate::error::{During, Result};

const STACK: usize = 256 << 10;

vmm_sys_util::ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

/// Lets a signal interrupt `KVM_RUN` without ending the process.
pub(super) fn handle_interruptions() -> Result<()> {
    extern "C" fn nothing(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    register_signal_handler(SIGRTMIN(), nothing).during("handling the vCPUs' signal")
}

pub(super) struct Vcpu {
    fd: &'static Mutex<VcpuFd>,
    stop: &'static AtomicU8,
    thread: Option<JoinHandle<()>>,
}

impl Vcpu {
    /// Takes a vCPU for the rest of the process's life, stopped.
    pub(super) fn new(mut fd: VcpuFd) -> Self {
        // SAFETY: the vCPU, and so its `kvm_run` mapping, is leaked below. Only KVM and this atomic use the byte.
        let stop = unsafe { AtomicU8::from_ptr(&raw mut fd.get_kvm_run().immediate_exit) };
        stop.store(1, Ordering::SeqCst);
        Self { fd: Box::leak(Box::new(Mutex::new(fd))), stop, thread: None }
    }

    pub(super) fn resume(&mut self, bus: &Arc<Bus>) -> Result<()> {
        self.stop.store(0, Ordering::SeqCst);
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
            return Ok(());
        }
        let (fd, stop, bus) = (self.fd, self.stop, bus.clone());
        let thread = thread::Builder::new().stack_size(STACK).spawn(move || {
            loop {
                if let Some(exit) = run(&mut fd.lock(), &bus) {
                    return bus.end(exit);
                }
                while stop.load(Ordering::SeqCst) != 0 {
                    thread::park();
                }
            }
        });
        self.thread = Some(thread.during("starting a vCPU's thread")?);
        Ok(())
    }

    /// Tells the vCPU to stop, without waiting for it.
    pub(super) fn interrupt(&self) {
        self.stop.store(1, Ordering::SeqCst);
        if let Some(thread) = &self.thread {
            // This fails only if the thread has ended, with its guest.
            let _ = thread.kill(SIGRTMIN());
        }
    }

    /// Waits for an interrupted vCPU to stop.
    pub(super) fn stopped(&self) -> MutexGuard<'_, VcpuFd> {
        self.fd.lock()
    }
}

/// Runs the guest until it is interrupted, or ends.
fn run(vcpu: &mut VcpuFd, bus: &Bus) -> Option<Exit> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(exit) = bus.write_port(port, data) {
                    return Some(exit);
                }
            }
            Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
            Ok(VcpuExit::Shutdown) => return Some(Exit::Crashed("a triple fault".into())),
            Ok(other) => return Some(Exit::Crashed(format!("KVM stopped it with {other:?}"))),
            Err(error) if error.errno() == libc::EINTR => return None,
            // A processor that was waiting to be started has been.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => return Some(Exit::Crashed(format!("running a vCPU: {error}"))),
        }
    }
}

/// Fills KVM's page tables for a range of guest addresses, as far as it will. Before Linux 6.11 it will not.
pub(super) fn prefault(vcpu: &VcpuFd, gpa: u64, size: u64) {
    let mut left = kvm_pre_fault_memory { gpa, size, ..Default::default() };
    while left.size != 0 {
        // SAFETY: KVM reads and updates `left`, which has the type that the request names.
        if unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY(), &raw mut left) } != 0 {
            return;
        }
    }
}
