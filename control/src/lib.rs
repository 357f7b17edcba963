//! The lifecycle of sandboxes, and the state behind it.
