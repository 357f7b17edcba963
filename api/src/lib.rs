//! slipway's HTTP API: Boat's routes and shapes, and slipway's own beside them.
//!
//! `wire` holds what is sent, for the CLI as well. Each module of `routes` serves one subject, and the
//! OpenAPI document is generated from them.

mod access;
mod dashboard;
mod error;
mod extract;
mod fleet;
pub mod hosting;
mod observe;
mod reply;
mod routes;
mod server;
mod upload;
pub mod wire;

pub use server::serve;

/// The start of every route's path.
pub const BASE_PATH: &str = "/api/v1";
/// Where a browser finds the dashboard.
pub const DASHBOARD_PATH: &str = "/dashboard/";
