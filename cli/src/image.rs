//! `image`: what sandboxes can start from.

use std::io;
use std::path::Path;

use reqwest::Method;
use slipway_api::wire::{self, CONFIRM_HEADER, ImageList, OneImage, PullRequest, RegistryCredentials};
use slipway_control::units::format_size;

use crate::client::{Call, Client, follow};
use crate::output::{self, Format};
use crate::{Error, Result, copy};

#[derive(clap::Subcommand)]
pub(crate) enum Image {
    /// List images
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Make an image of a root tar, an OCI layout or the output of `docker save`
    Import {
        name: String,
        /// A tar, plain or in gzip or zstd; - for standard input; or the folder of an OCI layout
        #[arg(value_name = "TAR|OCI-LAYOUT")]
        source: String,
        #[command(flatten)]
        format: Format,
    },
    /// Make an image of one in a registry
    Pull {
        name: String,
        /// [HOST[:PORT]/]NAME[:TAG][@DIGEST]
        reference: String,
        /// Log in to the registry as this user
        #[arg(long, short, requires = "password_stdin")]
        username: Option<String>,
        /// Read the password or token from standard input
        #[arg(long, requires = "username")]
        password_stdin: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Remove an image. Sandboxes that were made from it keep their disks
    Rm { name: String },
    #[command(flatten)]
    Change(crate::edition::Change),
}

impl Image {
    pub(crate) async fn run(self) -> Result<()> {
        let name_of = |image: &wire::Image| image.name.clone();
        match self {
            Self::Ls { format } => {
                let list: ImageList = Client::connect().await?.get(&["images"]).read().await?;
                format.print(&list.images, |images| table(images))
            }
            Self::Import { name, source, format } => format.print(&import(&name, &source).await?, name_of),
            Self::Pull { name, reference, username, format, .. } => {
                let request = PullRequest { reference, credentials: username.map(log_in).transpose()? };
                let call = Client::connect().await?.post(&["images", &name, "pull"]).json(&request);
                format.print(&call.follow().await?, name_of)
            }
            Self::Change(verb) => verb.run().await,
            Self::Rm { name } => {
                let call = Client::connect().await?.request(Method::DELETE, &["images", &name]);
                call.header(CONFIRM_HEADER, &name).read::<OneImage>().await.map(drop)
            }
        }
    }
}

async fn import(name: &str, source: &str) -> Result<wire::Image> {
    let source = if source == "-" { "/dev/stdin" } else { source };
    let is_folder = std::fs::metadata(source).map_err(Error::io(format!("reading {source}")))?.is_dir();
    if is_folder && !Path::new(source).join("oci-layout").exists() {
        return Err(Error::Usage(format!(
            "{source} is a folder but not an OCI layout: give a root file system as a tar, which keeps its owners"
        )));
    }
    let call = Client::connect().await?.request(Method::PUT, &["images", name]);
    follow(copy::send(call, source, is_folder).await?).await
}

fn log_in(username: String) -> Result<RegistryCredentials> {
    let mut line = String::new();
    io::stdin().read_line(&mut line).map_err(Error::io("reading the password"))?;
    Ok(RegistryCredentials { username, password: line.trim_end_matches(['\r', '\n']).into() })
}

fn table(images: &[wire::Image]) -> String {
    let row = |image: &wire::Image| {
        [
            image.name.clone(),
            image.size_bytes.map(format_size).unwrap_or_default(),
            image.user.clone(),
            image.created_at.map(output::relative).unwrap_or_default(),
            image.source.clone(),
        ]
    };
    let heading = ["NAME", "SIZE", "USER", "CREATED", "SOURCE"].map(String::from);
    output::table([heading].into_iter().chain(images.iter().map(row)))
}
