//! What accounts and organizations have in common: terms, a standing, and being erased.

use reqwest::Method;
use slipway_api::wire::CONFIRM_HEADER;
use slipway_api::wire::teams::{OneStanding, OwnerKind, Standing, TermsRequest, WalletList};
use slipway_control::units::format_size;

use crate::Result;
use crate::client::{Call, Client};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub(crate) struct Wallet {
    name: String,
    /// One of [billing.plans] in config.toml
    #[arg(long)]
    plan: Option<String>,
    /// Take the plan away, with its price and its limits
    #[arg(long, conflicts_with = "plan")]
    no_plan: bool,
    /// Set the balance
    #[arg(long, value_name = "DOLLARS", value_parser = dollars, group = "money")]
    balance: Option<f64>,
    /// Add to the balance
    #[arg(long, value_name = "DOLLARS", value_parser = dollars, group = "money", allow_negative_numbers = true)]
    credit: Option<f64>,
    /// Have no balance, and never run out
    #[arg(long, group = "money")]
    unlimited: bool,
    #[command(flatten)]
    format: Format,
}

/// JSON has no infinity, and would carry one as null, which means unlimited.
fn dollars(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|amount: &f64| amount.is_finite()).ok_or("write it like 20 or 12.50")
}

impl Wallet {
    /// `collection` is `accounts` or `orgs`.
    pub(super) async fn run(self, client: &Client, collection: &str) -> Result<()> {
        let request = TermsRequest {
            plan: (self.plan.is_some() || self.no_plan).then_some(self.plan),
            balance_dollars: (self.balance.is_some() || self.unlimited).then_some(self.balance),
            credit_dollars: self.credit,
        };
        let call = client.request(Method::PATCH, &[collection, &self.name, "wallet"]).json(&request);
        self.format
            .print(&call.read::<OneStanding>().await?.standing, |standing| output::table(facts(standing)))
    }
}

fn balance(standing: &Standing) -> String {
    standing.balance_dollars.map_or("unlimited".into(), |dollars| format!("${dollars:.2}"))
}

fn of(used: u64, limit: Option<u64>, show: fn(u64) -> String) -> String {
    limit.map_or(show(used), |limit| format!("{} of {}", show(used), show(limit)))
}

fn count(number: u64) -> String {
    number.to_string()
}

pub(super) fn facts(standing: &Standing) -> Vec<[String; 2]> {
    let Standing { seats, dollars_per_month, included_hours, included_hours_left, period_end, .. } = standing;
    let mut facts = vec![
        ("balance", balance(standing)),
        ("running", of(standing.running, standing.max_running, count)),
        ("starts in the last hour", of(standing.starts_last_hour, standing.max_starts_per_hour, count)),
        ("stored", of(standing.stored_bytes, standing.max_stored_bytes, format_size)),
    ];
    if let Some(plan) = &standing.plan {
        let until = period_end.strftime("%Y-%m-%d");
        facts.push(("plan", format!("{plan} x {seats}, ${dollars_per_month:.2} a month")));
        facts.push((
            "included",
            format!("{included_hours_left:.1} of {included_hours:.1} hours left until {until}"),
        ));
    }
    facts.into_iter().map(|(name, value)| [name.into(), value]).collect()
}

pub(super) async fn list(client: &Client, kind: OwnerKind, format: Format) -> Result<()> {
    let list: WalletList = client.get(&["wallets"]).query(&[("type", kind)]).read().await?;
    format.print(&list.wallets, |wallets| {
        super::table(["ID", "NAME", "PLAN", "SEATS", "BALANCE", "RUNNING", "STORED"], wallets, |wallet| {
            let standing = &wallet.standing;
            [
                wallet.id.clone(),
                format!("{}{}", wallet.name, if wallet.suspended { " (suspended)" } else { "" }),
                standing.plan.clone().unwrap_or_default(),
                standing.seats.to_string(),
                balance(standing),
                of(standing.running, standing.max_running, count),
                of(standing.stored_bytes, standing.max_stored_bytes, format_size),
            ]
        })
    })
}

pub(super) async fn erase(client: &Client, collection: &str, name: &str, yes: bool) -> Result<()> {
    output::confirm(&format!("erase {name} with all its sandboxes, snapshots, disks and images"), yes)?;
    client.request(Method::DELETE, &[collection, name]).header(CONFIRM_HEADER, name).call().await.map(drop)
}
