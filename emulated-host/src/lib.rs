//! Runs the daemon on machines without hardware virtualization.
