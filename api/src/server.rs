//! The listener, and what happens to every request before its route sees it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{FromRef, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use futures::FutureExt;
use slipway_control::{Control, ids};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::error::{ApiError, REQUEST_ID};
use crate::fleet::{self, Errand};
use crate::{BASE_PATH, access, routes};

/// For replies that are on their way when the daemon ends.
const LAST_REPLIES: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct App {
    pub(crate) control: Arc<Control>,
    /// Cancelled when a caller has had the daemon stop.
    pub(crate) stopped: CancellationToken,
}

impl FromRef<App> for Arc<Control> {
    fn from_ref(app: &App) -> Self {
        app.control.clone()
    }
}

/// Serves the API until a caller has the daemon stop.
pub async fn serve(control: Arc<Control>, listener: TcpListener) -> io::Result<()> {
    let stopped = CancellationToken::new();
    let app = App { control: control.clone(), stopped: stopped.clone() };
    let router = Router::new()
        .nest(BASE_PATH, routes::all().into())
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "not_found", "there is no such route"))
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "this route does not take that method",
            )
        })
        .layer(middleware::from_fn_with_state(app.clone(), admit))
        .with_state(app);
    let router = crate::dashboard::around(router);
    let api = router.clone();
    let links = control.clone().take_links(move |link| fleet::serve(control, api, link));
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let server = axum::serve(listener, router.into_make_service_with_connect_info::<std::net::SocketAddr>())
        .with_graceful_shutdown(stopped.clone().cancelled_owned());
    tokio::select! {
        outcome = server => outcome,
        () = links => Ok(()),
        () = async { stopped.cancelled().await; tokio::time::sleep(LAST_REPLIES).await } => Ok(()),
    }
}

/// Names the request, checks its token, and has the right host run it, in a task of its own, so that a client that
/// hangs up never leaves a change half made.
async fn admit(State(control): State<Arc<Control>>, request: Request, next: Next) -> Response {
    let request = crate::upload::lingering(request);
    let id = request
        .extensions()
        .get::<Errand>()
        .map_or_else(|| ids::hex::<12>("req_"), |errand| errand.about.clone());
    let span = tracing::info_span!("request", id, method = %request.method(), path = request.uri().path());
    let request_id = id.clone();
    let observed = crate::observe::Observed::begin(&control, &request);
    let answer = async move {
        access::check_uri(request.uri())?;
        if request.uri().path().strip_prefix(BASE_PATH).is_some_and(|path| routes::TOKENLESS.contains(&path))
        {
            return fleet::route(&control, None, &request_id, request, |request| next.clone().run(request))
                .await;
        }
        let bearer = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, token) =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(|| {
                ApiError::new(
                    StatusCode::UNAUTHORIZED,
                    "unauthorized",
                    "send a token as `Authorization: Bearer boat_...`",
                )
            })?;
        let caller = control.authenticate(token.trim()).await?;
        let changes = !request.method().is_safe();
        let here = |request| access::guard(&control, caller.clone(), &request_id, request, next.clone());
        let response = fleet::route(&control, Some(&caller), &request_id, request, here).await?;
        if changes {
            control.record_soon();
        }
        Ok::<_, ApiError>(response)
    };
    let answer = async { answer.await.into_response() }.inspect(|response| observed.end(response.status()));
    let task = tokio::spawn(REQUEST_ID.scope(id.clone(), answer.instrument(span)));
    let mut response = task.await.unwrap_or_else(|error| {
        REQUEST_ID
            .sync_scope(id.clone(), || ApiError::from(slipway_control::Error::from(error)).into_response())
    });
    response.headers_mut().insert("x-request-id", HeaderValue::from_str(&id).expect("it is hex"));
    response
}
