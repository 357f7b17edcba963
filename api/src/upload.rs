//! Lets a client hear why its upload was refused. A connection that is closed with its body unread is reset, and
//! the client then reports a broken pipe in place of the reply.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::Request;
use axum::http::Method;
use futures::{Stream, StreamExt};

/// For the reply to reach a client that is still sending.
const LINGER: Duration = Duration::from_secs(5);

/// A body whose rest is read and thrown away, for a while, if its route lets go of it early.
struct Lingering(Option<BodyDataStream>);

pub(crate) fn lingering(request: Request) -> Request {
    match *request.method() {
        Method::PUT => request.map(|body| Body::from_stream(Lingering(Some(body.into_data_stream())))),
        _ => request,
    }
}

impl Stream for Lingering {
    type Item = Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(body) = &mut self.0 else { return Poll::Ready(None) };
        let next = ready!(body.poll_next_unpin(context));
        if !matches!(next, Some(Ok(_))) {
            self.0 = None;
        }
        Poll::Ready(next)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let (Some(mut rest), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(tokio::time::timeout(LINGER, async move {
                while let Some(Ok(_)) = rest.next().await {}
            }));
        }
    }
}
