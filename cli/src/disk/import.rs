//! `disk import`. The file is read here and streamed, so the daemon need not be able to see it.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use futures::{StreamExt, stream};
use reqwest::{Body, Method};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use slipway_api::wire::{DiskReply, ImportQuery, Piece};
use slipway_blockstore::BLOCK_SIZE;
use tokio::sync::mpsc;

use super::{Transfer, formats};
use crate::client::{Call, Client};
use crate::output::Format;
use crate::{Error, Result};

const PIECE_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct Import {
    file: PathBuf,
    name: String,
    /// Store the bytes as they are, even if they look like another format
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    format: Format,
}

impl Import {
    pub(crate) async fn run(self) -> Result<()> {
        let path = self.file.display().to_string();
        let reading = || Error::io(format!("reading {path}"));
        let kind = self.file.metadata().map_err(reading())?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(Error::Daemon(format!(
                "{path} is neither a file nor a block device, so it has no size"
            )));
        }
        let mut file = File::open(&self.file).map_err(reading())?;
        let size = file.seek(io::SeekFrom::End(0)).map_err(reading())?;
        if size == 0 {
            return Err(Error::Daemon(format!("{path} is empty")));
        } else if let Some((what, remedy)) =
            formats::foreign(&file, size).map_err(reading())?.filter(|_| !self.raw)
        {
            return Err(Error::Daemon(format!("{path} is {what}, not a raw image: {remedy}, or pass --raw")));
        }
        let data = find_data(&file, size).map_err(reading())?;
        let call = Client::connect().await?.request(Method::PUT, &["disks", &self.name, "image"]);

        let mut transfer =
            Transfer::begin(&format!("importing {path}"), data.iter().map(|run| run.end - run.start).sum());
        let (sender, mut pieces) = mpsc::channel(4);
        let sending = tokio::task::spawn_blocking(move || {
            send_data(&file, data, &sender, &mut transfer)
                .map(|()| drop(sender.blocking_send(Piece::End { size })))?;
            Ok(transfer)
        });
        let body = stream::poll_fn(move |context| pieces.poll_recv(context));
        let body = body.flat_map(|piece| stream::iter(piece.encode().map(Ok::<_, Infallible>)));
        let reply =
            call.query(&ImportQuery { size_bytes: size }).body(Body::wrap_stream(body)).read::<DiskReply>();
        // A file that cannot be read leaves the body without its end, and the daemon keeps nothing.
        let sent = async { sending.await.map_err(io::Error::other).flatten().map_err(reading()) };
        let (transfer, imported) = tokio::try_join!(biased; sent, reply)?;
        drop(transfer);
        self.format.print(&imported.disk, |disk| disk.name.clone())
    }
}

/// What is not holes, in whole blocks.
fn find_data(file: &File, size: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut data, mut offset) = (Vec::new(), 0);
    while offset < size {
        let run = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(start) => start..rustix::fs::seek(file, SeekFrom::Hole(start))?,
            Err(Errno::NXIO) => break,
            // A block device has no holes to ask about.
            Err(Errno::INVAL) => offset..size,
            Err(errno) => return Err(errno.into()),
        };
        offset = run.end.next_multiple_of(BLOCK_SIZE).min(size);
        data.push((run.start / BLOCK_SIZE * BLOCK_SIZE).min(offset)..offset);
    }
    Ok(data)
}

fn send_data(
    mut file: &File,
    data: Vec<Range<u64>>,
    pieces: &mpsc::Sender<Piece>,
    transfer: &mut Transfer,
) -> io::Result<()> {
    for run in data {
        file.seek(io::SeekFrom::Start(run.start))?;
        for offset in run.clone().step_by(PIECE_BYTES as usize) {
            let len = (run.end - offset).min(PIECE_BYTES);
            let mut bytes = Vec::with_capacity(len as usize);
            if file.take(len).read_to_end(&mut bytes)? < len as usize {
                return Err(io::Error::other("it shrank while it was read"));
            }
            transfer.advance(bytes.len());
            let zeros = bytes.chunks(BLOCK_SIZE as usize).all(|block| *block == [0; BLOCK_SIZE as usize]);
            if !zeros && pieces.blocking_send(Piece::Data { offset, bytes: bytes.into() }).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}
