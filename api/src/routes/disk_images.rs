//! Streams a raw image into or out of the store, without its holes. See [`Piece`] for the format.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures::{StreamExt, TryStreamExt, stream};
use slipway_blockstore::{Extent, Reader};
use slipway_control::Error;
use tokio::sync::mpsc;
use tokio_util::codec::FramedRead;
use tokio_util::io::StreamReader;
use utoipa_axum::routes;

use super::Routes;
use crate::error::{ApiError, Result};
use crate::extract::{Api, Path, Query, Who};
use crate::reply::Reply;
use crate::wire::{DATA_BYTES_HEADER, DiskReply, ImportQuery, MAX_PIECE, Piece, Pieces, Success};

/// How long a refused body is still read. Closing with it unread resets the connection, which can lose the reply.
const LINGER: Duration = Duration::from_secs(5);
const READS_AT_ONCE: usize = 4;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(export_disk, import_disk))
}

/// Receives in a task of its own, so that the next pieces arrive while these are hashed.
fn receive(body: Body) -> mpsc::Receiver<io::Result<Piece>> {
    let (sender, received) = mpsc::channel(4);
    let mut pieces =
        FramedRead::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)), Pieces);
    tokio::spawn(async move {
        while let Some(piece) = pieces.next().await
            && sender.send(piece).await.is_ok()
        {}
        tokio::time::timeout(LINGER, tokio::io::copy_buf(pieces.get_mut(), &mut tokio::io::sink())).await
    });
    received
}

/// Makes the disk `{disk}`, which appears only once all of it is stored. Pieces are whole blocks of 4 KiB, but
/// for one at the very end.
#[utoipa::path(put, path = "/disks/{disk}/image", params(("disk" = String, Path), ImportQuery),
    request_body(content_type = "application/octet-stream"), responses((status = 201, body = Success<DiskReply>)))]
async fn import_disk(
    control: Api,
    caller: Who,
    Path(name): Path<String>,
    Query(query): Query<ImportQuery>,
    body: Body,
) -> Result<(StatusCode, Reply<DiskReply>)> {
    let broken = |why: &str| ApiError::invalid("incomplete_body", format!("the image was not stored: {why}"));
    let (mut pieces, mut reached) = (receive(body), 0);
    let mut import = control.begin_import(&caller, &name, query.size_bytes).await?;
    loop {
        match pieces.recv().await.transpose().map_err(|error| broken(&error.to_string()))? {
            Some(Piece::Data { offset, bytes }) if offset >= reached => {
                reached = offset.saturating_add(bytes.len() as u64);
                import.writer.write(offset, bytes).await.map_err(Error::from)?;
            }
            Some(Piece::End { size }) if size == query.size_bytes => break,
            Some(Piece::Data { .. }) => return Err(broken("its pieces are out of order")),
            Some(Piece::Failed(problem)) => return Err(broken(&problem.message)),
            Some(Piece::End { .. }) | None => return Err(broken("it does not end at its size")),
        }
    }
    Ok((
        StatusCode::CREATED,
        super::disks::one("disk.imported", control.finish_import(&caller, import).await?),
    ))
}

/// Cuts data into windows of at most one piece's size, each of which is read at once.
fn windows(data: Vec<Extent>) -> Vec<Vec<Extent>> {
    let (mut windows, size) = (Vec::<Vec<Extent>>::new(), MAX_PIECE as u64);
    for Extent { mut offset, len, hole } in data {
        let end = offset + len;
        while offset < end {
            let part = Extent { offset, len: end.min((offset + 1).next_multiple_of(size)) - offset, hole };
            match windows.last_mut() {
                Some(window) if window[0].offset / size == offset / size => window.push(part),
                _ => windows.push(vec![part]),
            }
            offset += part.len;
        }
    }
    windows
}

async fn read_window(reader: Reader, window: Vec<Extent>) -> Result<Vec<Piece>, Error> {
    let (start, last) = (window[0].offset, window[window.len() - 1]);
    let read = async move { reader.read_at(start, (last.offset + last.len - start) as usize).await };
    let bytes = Bytes::from(tokio::spawn(read).await??);
    let piece = |Extent { offset, len, .. }| Piece::Data {
        offset,
        bytes: bytes.slice_ref(&bytes[(offset - start) as usize..][..len as usize]),
    };
    Ok(window.into_iter().map(piece).collect())
}

/// The image of a disk as it is now. `{disk}` may be the id of a snapshot, a sandbox's too.
#[utoipa::path(get, path = "/disks/{disk}/image", params(("disk" = String, Path)),
    responses((status = 200, content_type = "application/octet-stream")))]
async fn export_disk(control: Api, caller: Who, Path(source): Path<String>) -> Result<impl IntoResponse> {
    let reader = control.read_disk(&caller, &source).await?;
    let size = reader.size();
    let mut data = reader.extents(0, size).await.map_err(Error::from)?;
    data.retain(|extent| !extent.hole);
    let data_bytes = data.iter().map(|extent| extent.len).sum::<u64>();
    let reads = stream::iter(windows(data)).map(move |window| read_window(reader.clone(), window));
    let all = reads.buffered(READS_AT_ONCE).chain(stream::iter([Ok(vec![Piece::End { size }])])).boxed();
    // Nothing follows a failure.
    let pieces = stream::unfold(Some(all), async |rest| {
        let mut rest = rest?;
        Some(match rest.next().await? {
            Ok(pieces) => (pieces, Some(rest)),
            Err(error) => (vec![Piece::Failed(ApiError::from(error).problem())], None),
        })
    });
    let body = pieces
        .flat_map(|pieces| stream::iter(pieces.into_iter().flat_map(Piece::encode).map(Ok::<_, Infallible>)));
    let headers = [
        (header::CONTENT_TYPE.as_str(), "application/octet-stream".into()),
        (DATA_BYTES_HEADER, data_bytes.to_string()),
    ];
    Ok((headers, Body::from_stream(body)))
}
