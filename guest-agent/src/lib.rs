//! The agent inside every sandbox, and its protocol.
