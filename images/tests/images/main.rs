//! Images as a guest would find them, read back with e2fsprogs.

mod built_in;
mod disk;
mod import;
mod oci;
mod pull;
