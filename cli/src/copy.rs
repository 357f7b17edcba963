//! `cp`. As with `cp -r`, a copy goes inside a folder that exists, and otherwise takes the name it is given.
//! A guest's tar is unpacked inside the copy's own folder, and cannot write outside it.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use futures::StreamExt;
use reqwest::{Body, Method, RequestBuilder, Response};
use slipway_api::wire::{CopyQuery, KIND_HEADER, MODE_HEADER};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::client::{self, Call, Client};
use crate::{Error, Result};

const CHUNK: usize = 256 << 10;

#[derive(clap::Args)]
pub(crate) struct Copy {
    /// A local path, or ID:PATH. End a folder with /. to copy only what is in it
    source: String,
    /// ID:PATH, or a local path
    destination: String,
    /// Read or write in the sandbox as this user [default: the image's]
    #[arg(long, short)]
    user: Option<String>,
}

/// Splits `ID:PATH`. A local name with a colon is written `./a:b`.
fn in_sandbox(text: &str) -> Option<(&str, &str)> {
    let (id, path) = text.split_once(':').filter(|(id, _)| !id.is_empty() && !id.contains('/'))?;
    Some((id, if path.is_empty() { "." } else { path }))
}

/// The name that a copy takes inside a folder. `None` means the folder itself.
fn own_name(path: &str) -> Option<&str> {
    path.trim_end_matches('/').rsplit('/').next().filter(|name| !matches!(*name, "" | "." | ".."))
}

impl Copy {
    pub(crate) async fn run(self) -> Result<()> {
        let query =
            |path: &str| CopyQuery { path: path.into(), user: self.user.clone(), ..CopyQuery::default() };
        match (in_sandbox(&self.source), in_sandbox(&self.destination)) {
            (None, Some((id, path))) => copy_in(&self.source, id, query(path)).await,
            (Some((id, path)), None) => copy_out(id, query(path), &self.destination).await,
            _ => Err(Error::Usage(
                "exactly one side of a copy is ID:PATH. Write a local name with a colon as ./NAME".into(),
            )),
        }
    }
}

async fn copy_in(source: &str, id: &str, query: CopyQuery) -> Result<()> {
    let about = std::fs::metadata(source).map_err(Error::io(format!("reading {source}")))?;
    let query = CopyQuery {
        name: own_name(source).map(Into::into),
        folder: Some(about.is_dir()),
        mode: Some(about.permissions().mode() & 0o777),
        ..query
    };
    let call = Client::connect().await?.request(Method::PUT, &["sandboxes", id, "copy"]).query(&query);
    send(call, source, about.is_dir()).await.map(drop)
}

/// Makes a call whose body is a file, or a folder as a tar.
pub(crate) async fn send(call: RequestBuilder, source: &str, is_folder: bool) -> Result<Response> {
    let reading = || Error::io(format!("reading {source}"));
    if !is_folder {
        let file = tokio::fs::File::open(source).await.map_err(reading())?;
        return call.body(Body::wrap_stream(ReaderStream::with_capacity(file, CHUNK))).call().await;
    }
    let (packed, sent) = tokio::io::duplex(4 * CHUNK);
    let (folder, packed) = (PathBuf::from(source), SyncIoBridge::new(packed));
    let packing = tokio::task::spawn_blocking(move || {
        let mut tar = tar::Builder::new(io::BufWriter::with_capacity(CHUNK, packed));
        tar.follow_symlinks(false);
        tar.append_dir_all(".", folder)?;
        io::Write::flush(&mut tar.into_inner()?)
    });
    // A folder that cannot be read to its end breaks the body, so that it does not pass for a whole one.
    let (report, failure) = tokio::sync::oneshot::channel();
    let end = futures::stream::once(async move {
        let error = packing.await.map_err(io::Error::other).flatten().err()?;
        let _ = report.send(error);
        Some(Err(io::ErrorKind::Interrupted.into()))
    });
    let body = ReaderStream::with_capacity(sent, CHUNK).chain(end.filter_map(std::future::ready));
    let outcome = call.body(Body::wrap_stream(body)).call().await;
    match { failure }.try_recv() {
        Ok(error) => Err(reading()(error)),
        Err(_) => outcome,
    }
}

async fn copy_out(id: &str, query: CopyQuery, destination: &str) -> Result<()> {
    let response = Client::connect().await?.get(&["sandboxes", id, "copy"]).query(&query).call().await?;
    receive(response, target(&query.path, destination)).await
}

/// Where a copy of `source` goes.
pub(crate) fn target(source: &str, destination: &str) -> PathBuf {
    let mut target = PathBuf::from(destination);
    if let Some(name) = own_name(source).filter(|_| destination.ends_with('/') || target.is_dir()) {
        target.push(name);
    }
    target
}

/// Writes a reply that holds a file or a folder, as its headers say, at `target`.
pub(crate) async fn receive(response: Response, target: PathBuf) -> Result<()> {
    let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
    let is_folder = header(KIND_HEADER) == Some("folder");
    let mode = header(MODE_HEADER).and_then(|mode| mode.parse().ok()).unwrap_or(0o644);
    let writing = Error::io(format!("copying to {}", target.display()));
    let mut body = SyncIoBridge::new(client::reader(response));
    let write = move || match is_folder {
        true => tar::Archive::new(&mut body)
            .unpack(&target)
            .and_then(|()| io::copy(&mut body, &mut io::sink()).map(drop)),
        false => write_whole(&mut body, &target, mode),
    };
    tokio::task::spawn_blocking(write).await.map_err(io::Error::other).flatten().map_err(writing)
}

/// A file that is already there is replaced only once all of the new one has arrived.
fn write_whole(body: &mut impl io::BufRead, target: &Path, mode: u32) -> io::Result<()> {
    let mut pour = |to: &mut std::fs::File| loop {
        let bytes = body.fill_buf()?;
        if bytes.is_empty() {
            return io::Result::Ok(());
        }
        io::Write::write_all(to, bytes)?;
        let count = bytes.len();
        body.consume(count);
    };
    if target.metadata().is_ok_and(|about| !about.is_file()) {
        return pour(&mut std::fs::File::options().write(true).open(target)?);
    }
    let target = target.canonicalize().or_else(|_| std::path::absolute(target))?;
    let folder = target.parent().unwrap_or(&target);
    std::fs::create_dir_all(folder)?;
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(mode & 0o777)).tempfile_in(folder)?;
    pour(file.as_file_mut())?;
    Ok(file.persist(&target).map(drop)?)
}
