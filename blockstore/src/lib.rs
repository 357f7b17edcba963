//! A content-addressed, copy-on-write block store.
