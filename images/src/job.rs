//! Builds as messages, so that a daemon in the emulated host can have them done outside, at full speed.
//!
//! Both processes see the same files at the same paths. A connection carries one [`Job`] and the folder of
//! its edition as a line of JSON, and is answered with a line for each [`Report`].

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};

use crate::error::{At, Error};
use crate::{BUILDER_SOCKET, Builder, BuiltIn, Progress, Step};

/// An import holds the names of all its files in memory, and keeps a core busy.
static IMPORTS: Semaphore = Semaphore::const_new(2);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Job {
    Kernel,
    BuiltIn(BuiltIn),
    BuiltInDisk(BuiltIn),
    Import { archive: PathBuf, disk: PathBuf },
}

#[derive(Serialize, Deserialize)]
enum Report {
    Step(Step),
    Done(Value),
    BadImage(String),
    Failed(String),
}

impl Job {
    pub(crate) async fn run_here(self, builder: Arc<Builder>, progress: Progress) -> Result<Value, Error> {
        let task =
            move |image: BuiltIn, progress: &Progress| progress.task(format!("image {}", image.name()));
        let turn = match self {
            Self::Import { .. } => IMPORTS.acquire().await.ok(),
            _ => None,
        };
        crate::blocking(move || match self {
            Self::Kernel => value(builder.kernel(&progress.task("the kernel"))?),
            Self::BuiltIn(image) => value(builder.built_in(image, &task(image, &progress))?),
            Self::BuiltInDisk(image) => value(builder.built_in_disk(image, &task(image, &progress))?),
            Self::Import { archive, disk } => {
                let _turn = turn;
                value(builder.import(&archive, &disk, &progress.task("the image"))?)
            }
        })
        .await
    }

    pub(crate) async fn run_outside(self, builder: &Builder, progress: Progress) -> Result<Value, Error> {
        let mut stream = UnixStream::connect(BUILDER_SOCKET).await.at("connecting to", BUILDER_SOCKET)?;
        let edition = builder.cache.pinned.then_some(&builder.cache.folder);
        stream.write_all(&line(&(self, edition))?).await.at("writing to", BUILDER_SOCKET)?;
        let mut lines = BufReader::new(stream).lines();
        while let Some(line) = lines.next_line().await.at("reading from", BUILDER_SOCKET)? {
            match serde_json::from_str(&line).map_err(malformed)? {
                Report::Step(step) => progress.report(step),
                Report::Done(result) => return Ok(result),
                Report::BadImage(why) => return Err(Error::BadImage(why)),
                Report::Failed(why) => return Err(Error::Builder(why)),
            }
        }
        Err(Error::Builder("the process that builds for the emulated host has ended".into()))
    }
}

pub(crate) async fn answer(builder: Arc<Builder>, mut stream: UnixStream) -> Result<(), Error> {
    let mut request = String::new();
    BufReader::new(&mut stream).read_line(&mut request).await.at("reading from", BUILDER_SOCKET)?;
    let (job, edition): (Job, _) = serde_json::from_str(&request).map_err(malformed)?;
    let builder = builder.of_edition(edition);
    let (reports, mut pending) = mpsc::unbounded_channel();
    let steps = reports.clone();
    let progress = Progress::new(move |step| drop(steps.send(Report::Step(step))));
    tokio::spawn(async move {
        let _ = reports.send(match job.run_here(builder, progress).await {
            Ok(result) => Report::Done(result),
            Err(Error::BadImage(why)) => Report::BadImage(why),
            Err(error) => Report::Failed(Error::chain(&error)),
        });
    });
    while let Some(report) = pending.recv().await {
        stream.write_all(&line(&report)?).await.at("writing to", BUILDER_SOCKET)?;
    }
    Ok(())
}

fn value(result: impl Serialize) -> Result<Value, Error> {
    serde_json::to_value(result).map_err(malformed)
}

fn line(message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let mut line = serde_json::to_vec(message).map_err(malformed)?;
    line.push(b'\n');
    Ok(line)
}

pub(crate) fn malformed(error: serde_json::Error) -> Error {
    Error::Builder(format!("passing on a build or its result: {error}"))
}
