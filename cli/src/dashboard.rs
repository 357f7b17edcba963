//! `dashboard`: opens the daemon's pages in a browser, signed in.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde::Serialize;
use slipway_api::DASHBOARD_PATH;
use slipway_api::wire::Ticket;
use slipway_control::home::variable;

use crate::Result;
use crate::client::{Call, Client};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub(crate) struct Dashboard {
    /// Only print the link. It works once, within two minutes
    #[arg(long)]
    no_browser: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Link {
    url: String,
    expires_at: jiff::Timestamp,
}

impl Dashboard {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let Ticket { ticket, expires_at } = client.post(&["dashboard", "tickets"]).read().await?;
        let mut url = client.url.clone();
        url.set_path(DASHBOARD_PATH);
        // A browser sends a fragment to nobody.
        url.set_fragment(Some(&format!("ticket={ticket}")));
        let link = Link { url: url.into(), expires_at };
        self.format.print(&link, |link| link.url.clone())?;
        if !self.no_browser && !self.format.json {
            let browser = variable("BROWSER").unwrap_or_else(|| "xdg-open".into());
            output::notice(&match open(&browser, &link.url) {
                Ok(()) => "if no browser shows it, open that link: it works once, within two minutes".into(),
                Err(error) => {
                    format!("open that link within two minutes, since {browser} did not start: {error}")
                }
            });
        }
        Ok(())
    }
}

/// Every user of this machine can read a program's arguments, and could spend the ticket first. So the browser is
/// given a private file that leads to the link. It outlives this process, and is worthless once it has been read.
fn open(browser: &str, url: &str) -> io::Result<()> {
    let folder = variable("XDG_RUNTIME_DIR").map_or_else(std::env::temp_dir, Into::into);
    let mut page = tempfile::Builder::new().prefix("slipway-").suffix(".html").tempfile_in(folder)?;
    let url = url.replace('&', "&amp;").replace('"', "&quot;");
    writeln!(
        page,
        r#"<!doctype html><title>slipway</title><meta http-equiv="refresh" content="0;url={url}">"#
    )?;
    let mut command = Command::new(browser);
    command.arg(page.path()).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.process_group(0).spawn()?;
    page.keep()?;
    Ok(())
}
