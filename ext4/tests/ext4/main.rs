//! The reader against images that e2fsprogs made, changed and checked.

mod hostile;
mod image;
mod journal;
mod reading;
