//! The network between a real Linux stack, behind a tap, and servers in a network namespace of the test's own.

mod fuzz;
mod policy;
mod rig;
mod transport;
