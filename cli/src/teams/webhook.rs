//! `webhook`.

use reqwest::Method;
use slipway_api::wire::teams::{WebhookEvent, WebhookList, WebhookRequest, WebhookSecret};

use crate::Result;
use crate::client::{Call, Client};
use crate::output::{self, Format};

#[derive(clap::Subcommand)]
pub(crate) enum Webhook {
    /// Add a webhook. Its signing secret is shown this once
    Create {
        url: String,
        /// ready, error, archived, hydrated, degraded or recovered. It can be repeated [default: all]
        #[arg(long, value_parser = event)]
        event: Vec<WebhookEvent>,
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List webhooks, with why their last attempt failed
    Ls(Format),
    /// Replace a webhook's signing secret, and print the new one
    Rotate {
        webhook: String,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a webhook, with what is queued for it
    Rm { webhook: String },
}

fn short(event: &WebhookEvent) -> String {
    event.name().trim_start_matches("sandbox.").into()
}

fn event(text: &str) -> Result<WebhookEvent, String> {
    let named = WebhookEvent::ALL.into_iter().find(|event| text == event.name() || text == short(event));
    named.ok_or_else(|| format!("the events are {}", WebhookEvent::ALL.each_ref().map(short).join(", ")))
}

impl Webhook {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        match self {
            Self::Create { url, event, name, format } => {
                let events = if event.is_empty() { WebhookEvent::ALL.into() } else { event };
                let made: WebhookSecret =
                    client.post(&["webhooks"]).json(&WebhookRequest { name, url, events }).read().await?;
                format.print(&made, |made| {
                    output::notice(&format!("its signing secret is {}", made.secret));
                    made.webhook.id.clone()
                })
            }
            Self::Ls(format) => {
                let list: WebhookList = client.get(&["webhooks"]).read().await?;
                format.print(&list.webhooks, |webhooks| {
                    super::table(["ID", "NAME", "URL", "EVENTS", "LAST ERROR"], webhooks, |webhook| {
                        [
                            webhook.id.clone(),
                            webhook.name.clone().unwrap_or_default(),
                            webhook.url.clone(),
                            webhook.events.iter().map(short).collect::<Vec<_>>().join(" "),
                            webhook.last_error.clone().unwrap_or_default(),
                        ]
                    })
                })
            }
            Self::Rotate { webhook, format } => {
                let rotated: WebhookSecret = client.post(&["webhooks", &webhook, "rotate"]).read().await?;
                format.print(&rotated, |rotated| rotated.secret.clone())
            }
            Self::Rm { webhook } => {
                client.request(Method::DELETE, &["webhooks", &webhook]).call().await.map(drop)
            }
        }
    }
}
