//! HTTP routes and wire types.
