//! What a browser needs beyond the other routes: a way to sign in, and word of changes.

use axum::http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::extract::{Api, Body, Query, Who};
use crate::reply::{Reply, reply};
use crate::wire::{Changed, SignInRequest, SignedIn, SignedOut, Success, Ticket};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(make_ticket))
        .routes(routes!(sign_in))
        .routes(routes!(sign_out))
        .routes(routes!(changes))
}

/// Makes a ticket that signs one browser in with this key's rights, within two minutes.
#[utoipa::path(post, path = "/dashboard/tickets", responses((status = 201, body = Success<Ticket>)))]
async fn make_ticket(control: Api, caller: Who) -> Result<(StatusCode, Reply<Ticket>)> {
    let made = control.make_ticket(&caller).await?;
    let ticket = Ticket { ticket: made.text, expires_at: made.expires_at };
    Ok((StatusCode::CREATED, reply("dashboard.ticket", ticket)))
}

/// Swaps a ticket for a token, which lasts 12 hours at most and ends with its key.
#[utoipa::path(post, path = "/dashboard/sign-in", request_body = SignInRequest,
    responses((status = 200, body = Success<SignedIn>)))]
async fn sign_in(control: Api, Body(request): Body<SignInRequest, 1024>) -> Result<Reply<SignedIn>> {
    let made = control.sign_in(&request.ticket).await?;
    Ok(reply("dashboard.signed_in", SignedIn { token: made.text, expires_at: made.expires_at }))
}

/// Ends the token that a sign-in gave. It does nothing to a key.
#[utoipa::path(post, path = "/dashboard/sign-out", responses((status = 200, body = Success<SignedOut>)))]
async fn sign_out(control: Api, caller: Who) -> Result<Reply<SignedOut>> {
    control.sign_out(&caller).await?;
    Ok(reply("dashboard.signed_out", SignedOut {}))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ChangesQuery {
    /// From the last reply. Without it, the answer comes at once.
    after: Option<Timestamp>,
}

/// Answers once one of the caller's sandboxes has changed, or after ten seconds.
#[utoipa::path(get, path = "/changes", params(ChangesQuery), responses((status = 200, body = Success<Changed>)))]
async fn changes(control: Api, caller: Who, Query(query): Query<ChangesQuery>) -> Reply<Changed> {
    reply("sandbox.changed", Changed { after: control.changed(&caller, query.after).await })
}
