//! The system calls that a machine's process may make. Any other fails with `ENOSYS`.
//!
//! None of them takes a path or a socket address, makes a socket or a ring, or starts a program.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Descriptors that it holds.
    SYS_read, SYS_write, SYS_pread64, SYS_pwrite64, SYS_pwritev, SYS_lseek, SYS_fstat, SYS_ftruncate, SYS_close,
    SYS_recvmsg, SYS_recvfrom, SYS_shutdown, SYS_accept4, SYS_io_uring_enter,
    // Waiting.
    SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_eventfd2, SYS_timerfd_settime, SYS_futex, SYS_ppoll,
    SYS_sched_yield, SYS_restart_syscall,
    // Memory.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    // Its own threads. It can signal no others: see `tgkill` below.
    SYS_set_robust_list, SYS_rseq, SYS_sigaltstack, SYS_sched_getaffinity, SYS_rt_sigaction,
    SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_getpid, SYS_gettid, SYS_exit, SYS_exit_group,
    SYS_clock_gettime, SYS_getrandom,
];

/// The numbers of the KVM requests in use, from `linux/kvm.h`, the most frequent first.
#[rustfmt::skip]
const KVM_REQUESTS: &[u8] = &[
    // SIGNAL_MSI, RUN, PRE_FAULT_MEMORY, IRQ_LINE.
    0xa5, 0x80, 0xd5, 0x61,
    // CREATE_VM, CHECK_EXTENSION, GET_VCPU_MMAP_SIZE, CREATE_VCPU, SET_USER_MEMORY_REGION, SET_TSS_ADDR.
    0x01, 0x03, 0x04, 0x41, 0x46, 0x47,
    // CREATE_IRQCHIP, IOEVENTFD, SET_CPUID2, KVMCLOCK_CTRL, GET_XSAVE2.
    0x60, 0x79, 0x90, 0xad, 0xcf,
    // Get and set: IRQCHIP, CLOCK, REGS, SREGS, MSRS, LAPIC, MP_STATE.
    0x62, 0x63, 0x7b, 0x7c, 0x81, 0x82, 0x83, 0x84, 0x88, 0x89, 0x8e, 0x8f, 0x98, 0x99,
    // Get and set: VCPU_EVENTS, DEBUGREGS, XSAVE, XCRS. TSC_KHZ and ENABLE_CAP share numbers with these.
    0x9f, 0xa0, 0xa1, 0xa2, 0xa3, 0xa4, 0xa6, 0xa7,
];

/// Stands for the process's own id until [`Filter::apply`] knows it. No id is this large.
const OWN_PID: u32 = 0x7fff_fff1;

/// Compiled once, in the warm parent.
pub(super) struct Filter(BpfProgram);

impl Filter {
    pub(super) fn new() -> Result<Self, BackendError> {
        let is = |index, op, value: u64| SeccompCondition::new(index, SeccompCmpArgLen::Dword, op, value);
        let one = |index, op, value| SeccompRule::new(vec![is(index, op, value)?]);
        let without = |index, flags: c_int| is(index, MaskedEq(flags as u64), 0);
        let null = |index| SeccompCondition::new(index, SeccompCmpArgLen::Qword, Eq, 0);
        let all = |conditions| SeccompRule::new(conditions).map(|rule| vec![rule]);
        let own_limit = |which: u32| SeccompRule::new(vec![is(0, Eq, 0)?, is(1, Eq, which.into())?]);

        let kvm = KVM_REQUESTS.iter().map(|&number| one(1, MaskedEq(0xffff), 0xae00 | u64::from(number)));
        let ioctls = kvm.chain([one(1, Eq, FIONREAD), one(1, Eq, FIONBIO)]).collect::<Result<_, _>>()?;
        let mut rules = BTreeMap::from([
            (SYS_ioctl, ioctls),
            (SYS_mmap, all(vec![without(2, PROT_EXEC)?])?),
            (SYS_mprotect, all(vec![without(2, PROT_EXEC)?])?),
            // Its sockets are streams and sequenced packets, which heed an address only to open fast.
            (SYS_sendmsg, all(vec![without(2, MSG_FASTOPEN)?])?),
            (SYS_sendto, all(vec![without(3, MSG_FASTOPEN)?, null(4)?])?),
            (SYS_setsockopt, all(vec![is(1, Eq, SOL_SOCKET as u64)?, is(2, Eq, SO_PEEK_OFF as u64)?])?),
            (SYS_fcntl, vec![one(1, Eq, F_GETFD as u64)?]),
            (SYS_clone, vec![one(0, MaskedEq(CLONE_THREAD as u64), CLONE_THREAD as u64)?]),
            (SYS_tgkill, vec![one(0, Eq, OWN_PID.into())?]),
            (SYS_prlimit64, vec![own_limit(RLIMIT_AS)?, own_limit(RLIMIT_FSIZE)?]),
        ]);
        rules.extend(ALWAYS.iter().map(|&call| (call, Vec::new())));
        let refuse = SeccompAction::Errno(ENOSYS as u32);
        SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into().map(Self)
    }

    /// Binds this thread and those that it starts, for good. It also forbids new privileges.
    pub(super) fn apply(&self) -> Result<(), seccompiler::Error> {
        let mut program = self.0.clone();
        for instruction in program.iter_mut().filter(|instruction| instruction.k == OWN_PID) {
            instruction.k = std::process::id();
        }
        seccompiler::apply_filter(&program)
    }
}
