//! The routes, a module for each subject.

mod commands;
mod copy;
mod daemon;
mod disk_images;
mod disks;
mod exec;
mod images;
mod lifecycle;
mod named;
mod network;
mod sandboxes;
mod snapshots;
mod store;

use utoipa_axum::router::OpenApiRouter;

use crate::server::App;

type Routes = OpenApiRouter<App>;

pub(crate) fn all() -> Routes {
    Routes::new()
        .merge(commands::routes())
        .merge(copy::routes())
        .merge(daemon::routes())
        .merge(disk_images::routes())
        .merge(disks::routes())
        .merge(exec::routes())
        .merge(images::routes())
        .merge(lifecycle::routes())
        .merge(network::routes())
        .merge(named::routes())
        .merge(sandboxes::routes())
        .merge(store::routes())
        .merge(snapshots::routes())
}
