//! The slipway command line.
