//! `image update`, `rollback` and `bundle`. They work on the home itself, since without a kernel a daemon may be
//! unable to start, and then tell the daemon if one runs.

use std::path::PathBuf;
use std::sync::Mutex;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use reqwest::Method;
use serde::Serialize;
use slipway_api::wire::EditionRequest;
use slipway_control::{BuiltIn, Config};
use slipway_images::{Choice, Edition, Editions, Source, Step};

use crate::client::{Call, Client};
use crate::output::{self, Format, Progress};
use crate::{Result, doctor, local};

#[derive(clap::Subcommand)]
pub(crate) enum Change {
    /// Take a new kernel and new built-in images, from Debian or from a bundle. No sandbox is restarted
    Update {
        /// What `image bundle` wrote. Nothing is then fetched or built
        #[arg(long, value_name = "BUNDLE", conflicts_with = "image")]
        from: Option<PathBuf>,
        #[command(flatten)]
        only: Only,
        #[command(flatten)]
        format: Format,
    },
    /// Go back to the kernel and images from before the last update or rollback
    Rollback(Format),
    /// Write the kernel and the built-in images in use to a file, for hosts that cannot reach Debian
    Bundle {
        file: PathBuf,
        #[command(flatten)]
        only: Only,
    },
}

#[derive(clap::Args)]
pub(crate) struct Only {
    /// Only this built-in image. The other is built when it is first used
    #[arg(long, value_name = "NAME", value_parser = built_in())]
    image: Option<BuiltIn>,
}

fn built_in() -> impl TypedValueParser<Value = BuiltIn> {
    PossibleValuesParser::new(BuiltIn::ALL.map(BuiltIn::name))
        .map(|name| BuiltIn::named(&name).expect("it is one of the names"))
}

impl Only {
    fn images(&self) -> Vec<BuiltIn> {
        self.image.map_or(BuiltIn::ALL.into(), |image| vec![image])
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Changed {
    changed: bool,
    kernel: Option<String>,
    previous_kernel: Option<String>,
}

fn progress() -> slipway_images::Progress {
    let bar = Mutex::new(Progress::default());
    slipway_images::Progress::new(move |Step { what, doing, percent }| {
        bar.lock().expect("showing progress does not panic").show(&format!("{what}: {doing}"), percent);
    })
}

impl Change {
    pub(crate) async fn run(self) -> Result<()> {
        let config = local::own_config().await?;
        config.home.create()?;
        let _turn = config.home.lock("update.lock")?;
        let editions = config.editions();
        let before = editions.choice()?;
        let (choice, format) = match self {
            Self::Update { from, only, format } => {
                let debian =
                    Source::Debian { images: only.images(), emulator: doctor::emulates(config.hypervisor) };
                (editions.update(from.map_or(debian, Source::Bundle), progress()).await?, format)
            }
            Self::Rollback(format) => (editions.roll_back(progress()).await?, format),
            Self::Bundle { file, only } => {
                return Ok(editions.current()?.bundle(&only.images(), &file, progress()).await?);
            }
        };
        tell_daemon(&config, &choice).await?;
        editions.prune()?;
        let changed = Changed {
            changed: choice != before,
            kernel: release(&editions, &choice.current),
            previous_kernel: release(&editions, &choice.previous),
        };
        format.print(&changed, |changed| changed.kernel.clone().unwrap_or_default())?;
        output::notice(match changed.changed {
            true => {
                "new sandboxes get these images, and every start this kernel: `slipway ls` shows which have an older one"
            }
            false => "this bundle was in use already",
        });
        Ok(())
    }
}

fn release(editions: &Editions, edition: &Option<Edition>) -> Option<String> {
    editions.images(edition.as_ref().map(|edition| edition.name.as_str())).fetched_release()
}

async fn tell_daemon(config: &Config, choice: &Choice) -> Result<()> {
    let Some(running) = local::find_in(&config.home).await else { return Ok(()) };
    let request = EditionRequest { name: choice.current.as_ref().map(|edition| edition.name.clone()) };
    let call =
        Client::local(&config.home, &running.address.url)?.request(Method::PUT, &["daemon", "edition"]);
    let told = call.json(&request).call().await.map(drop);
    told.inspect_err(|_| {
        output::notice("the change is made, but the daemon takes it up only when it restarts")
    })
}
