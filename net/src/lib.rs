//! The guests' user-mode network and egress policy.
