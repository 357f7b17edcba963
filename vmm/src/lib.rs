//! A minimal virtual machine monitor on KVM.
