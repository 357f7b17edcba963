//! The guest kernel and root images.
