//! `account`, `org`, `token`, `webhook`, `usage` and `audit`.

mod account;
mod org;
mod token;
mod usage;
mod wallet;
mod webhook;

use crate::Result;

#[derive(clap::Subcommand)]
pub(crate) enum Teams {
    /// Manage API tokens
    #[command(subcommand)]
    Token(token::Token),
    /// Show your account and its limits, or manage other people's
    #[command(subcommand)]
    Account(account::Account),
    /// Share sandboxes, a balance and seats in an organization
    #[command(subcommand)]
    Org(org::Org),
    /// Have a URL told when sandboxes start, stop or fail
    #[command(subcommand)]
    Webhook(webhook::Webhook),
    /// Show how long sandboxes ran, as a table, CSV or JSON
    Usage(usage::Usage),
    /// Show who did what
    Audit(usage::Audit),
}

impl Teams {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Token(verb) => verb.run().await,
            Self::Account(verb) => verb.run().await,
            Self::Org(verb) => verb.run().await,
            Self::Webhook(verb) => verb.run().await,
            Self::Usage(verb) => verb.run().await,
            Self::Audit(verb) => verb.run().await,
        }
    }
}

fn table<T, const N: usize>(heading: [&str; N], items: &[T], row: impl Fn(&T) -> [String; N]) -> String {
    crate::output::table([heading.map(String::from)].into_iter().chain(items.iter().map(row)))
}
