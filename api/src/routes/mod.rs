//! The routes, a module for each subject.

mod accounts;
mod command_log;
mod commands;
mod copy;
mod daemon;
mod dashboard;
mod detached;
mod disk_images;
mod disks;
mod environments;
mod exec;
mod files;
mod health;
mod hosts;
mod images;
mod keys;
mod lifecycle;
mod named;
mod network;
mod openapi;
mod orgs;
mod sandboxes;
mod snapshots;
mod store;
mod transfers;
mod unsupported;
mod wallets;
mod webhooks;

use utoipa_axum::router::OpenApiRouter;

use crate::server::App;

/// The paths that anyone may call.
pub(crate) const TOKENLESS: &[&str] =
    &["/openapi.json", "/dashboard/sign-in", "/transfers", "/health", "/health/live", "/health/ready"];

type Routes = OpenApiRouter<App>;

pub(crate) fn all() -> Routes {
    Routes::new()
        .merge(command_log::routes())
        .merge(accounts::routes())
        .merge(keys::routes())
        .merge(orgs::routes())
        .merge(wallets::routes())
        .merge(webhooks::routes())
        .merge(commands::routes())
        .merge(detached::routes())
        .merge(files::routes())
        .merge(openapi::routes())
        .merge(transfers::routes())
        .merge(unsupported::routes())
        .merge(copy::routes())
        .merge(daemon::routes())
        .merge(dashboard::routes())
        .merge(disk_images::routes())
        .merge(disks::routes())
        .merge(environments::routes())
        .merge(exec::routes())
        .merge(health::routes())
        .merge(hosts::routes())
        .merge(images::routes())
        .merge(lifecycle::routes())
        .merge(network::routes())
        .merge(named::routes())
        .merge(sandboxes::routes())
        .merge(store::routes())
        .merge(snapshots::routes())
}
