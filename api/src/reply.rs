//! Successful replies: one JSON document, or a stream of lines.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, StreamExt};
use serde::Serialize;
use tokio::sync::mpsc;

use crate::wire::Success;

pub(crate) type Reply<T> = Json<Success<T>>;

pub(crate) fn reply<T>(kind: &str, body: T) -> Reply<T> {
    Json(Success { ok: true, kind: kind.into(), body })
}

/// Streams what `produce` sends, a JSON line each. It runs only as fast as the client reads, and is dropped
/// when the client hangs up.
pub(crate) fn lines<T, F>(produce: impl FnOnce(mpsc::Sender<T>) -> F) -> Response
where
    T: Serialize + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(8);
    let sent = futures::stream::poll_fn(move |context| receiver.poll_recv(context)).map(Some);
    let producing = produce(sender).map(|()| None).into_stream();
    // A line is given the room that the last one took, so that a large one is not copied as it grows.
    let mut room = 0;
    let body = futures::stream::select(producing, sent).filter_map(move |frame| {
        std::future::ready(frame.map(|frame| {
            let mut line = Vec::with_capacity(room);
            serde_json::to_writer(&mut line, &frame).expect("wire types have string keys");
            line.push(b'\n');
            room = line.len();
            Ok::<_, Infallible>(line)
        }))
    });
    ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(body)).into_response()
}
