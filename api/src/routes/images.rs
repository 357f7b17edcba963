//! Images: the built-in ones, and an account's own.

use axum::http::HeaderMap;
use axum::response::Response;
use futures::TryStreamExt;
use slipway_control::{BuiltIn, Credentials, Error, Progress, Step};
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Body, Path, Who, confirmed};
use crate::reply::{Reply, lines, reply};
use crate::wire::{Image, ImageList, OneImage, PullRequest, Success, Update};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_images))
        .routes(routes!(import_image, remove_image))
        .routes(routes!(pull_image))
}

#[utoipa::path(get, path = "/images", responses((status = 200, body = Success<ImageList>)))]
async fn list_images(control: Api, caller: Who) -> Result<Reply<ImageList>> {
    let own = control.images(&caller).await?.into_iter().map(Image::from);
    let images = BuiltIn::ALL.into_iter().map(Image::from).chain(own).collect();
    Ok(reply("image.list", ImageList { images }))
}

/// Makes an image of a root tar, a tar of an OCI layout, or the output of `docker save`.
#[utoipa::path(put, path = "/images/{name}", params(("name" = String, Path)),
    request_body(content_type = "application/x-tar"),
    responses((status = 200, body = Update<Image>, content_type = "application/x-ndjson")))]
async fn import_image(
    control: Api,
    caller: Who,
    Path(name): Path<String>,
    body: axum::body::Body,
) -> Result<Response> {
    let broke_off = |error| Error::invalid("incomplete_body", format!("the body broke off: {error}"));
    let incoming = control.receive_image(&caller, &name, body.into_data_stream().map_err(broke_off)).await?;
    Ok(updates(|progress| async move { control.add_image(incoming, progress).await }))
}

/// Makes an image of one in a registry.
#[utoipa::path(post, path = "/images/{name}/pull", params(("name" = String, Path)), request_body = PullRequest,
    responses((status = 200, body = Update<Image>, content_type = "application/x-ndjson")))]
async fn pull_image(
    control: Api,
    caller: Who,
    Path(name): Path<String>,
    Body(PullRequest { reference, credentials }): Body<PullRequest>,
) -> Response {
    let login = credentials.map(|given| Credentials { username: given.username, password: given.password });
    updates(|progress| async move {
        let incoming = control.pull_image(&caller, &name, &reference, login, progress.clone()).await?;
        control.add_image(incoming, progress).await
    })
}

/// Sandboxes that were made from it keep their disks.
#[utoipa::path(delete, path = "/images/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Success<OneImage>)))]
async fn remove_image(
    control: Api,
    caller: Who,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Result<Reply<OneImage>> {
    confirmed(&headers, &name)?;
    Ok(reply("image.deleted", OneImage { image: control.remove_image(&caller, &name).await?.into() }))
}

fn updates<F>(work: impl FnOnce(Progress) -> F) -> Response
where
    F: Future<Output = Result<slipway_control::Image, Error>> + Send + 'static,
{
    lines(|updates| {
        // Weak, so that a conversion that outlives its request does not hold the stream open.
        let steps = updates.downgrade();
        let work = work(Progress::new(move |Step { doing, percent, .. }| {
            // A client that reads slowly misses some.
            if let Some(steps) = steps.upgrade() {
                let _ = steps.try_send(Update::Progress { message: doing, percent });
            }
        }));
        async move {
            let last = match work.await {
                Ok(image) => Update::Done { result: Image::from(image) },
                Err(error) => Update::Error { error: ApiError::from(error).problem() },
            };
            let _ = updates.send(last).await;
        }
    })
}
