//! `account`. All but `show` are the operator's.

use reqwest::Method;
use serde::Serialize;
use slipway_api::wire::teams::{
    self as wire, AccountRequest, Limits, OneAccount, OwnerKind, Standing, SuspendRequest,
};

use super::wallet::{self, Wallet};
use crate::Result;
use crate::client::{Call, Client};
use crate::output::{self, Format};

#[derive(clap::Subcommand)]
pub(crate) enum Account {
    /// Show who you are, and the balance and limits of your active wallet
    Show(Format),
    /// Make an account. `token create --account LOGIN` then gives it a token
    Create {
        login: String,
        #[arg(long)]
        email: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List accounts
    Ls(Format),
    /// Show or change an account's plan and balance
    Wallet(Wallet),
    /// Refuse an account's tokens, and keep what it has
    Suspend { login: String },
    /// Let a suspended account work again
    Unsuspend { login: String },
    /// Erase an account with all that it owns
    Rm {
        login: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Shown {
    #[serde(flatten)]
    account: wire::Account,
    team_id: Option<String>,
    standing: Standing,
}

impl Account {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let suspend = |login: &str, suspended| {
            client.request(Method::PATCH, &["accounts", login]).json(&SuspendRequest { suspended }).call()
        };
        match self {
            Self::Show(format) => {
                let account = client.get(&["me"]).read::<OneAccount>().await?.user;
                let Limits { team_id, standing, .. } = client.get(&["limits"]).read().await?;
                format.print(&Shown { account, team_id, standing }, |Shown { account, team_id, standing }| {
                    let who = [
                        ["account".to_owned(), format!("{} ({})", account.login, account.id)],
                        ["wallet".to_owned(), team_id.clone().unwrap_or_else(|| "personal".into())],
                    ];
                    output::table(who.into_iter().chain(wallet::facts(standing)))
                })
            }
            Self::Create { login, email, format } => {
                let made: OneAccount =
                    client.post(&["accounts"]).json(&AccountRequest { login, email }).read().await?;
                format.print(&made.user, |account| account.id.clone())
            }
            Self::Ls(format) => wallet::list(&client, OwnerKind::Personal, format).await,
            Self::Wallet(verb) => verb.run(&client, "accounts").await,
            Self::Suspend { login } => suspend(&login, true).await.map(drop),
            Self::Unsuspend { login } => suspend(&login, false).await.map(drop),
            Self::Rm { login, yes } => wallet::erase(&client, "accounts", &login, yes).await,
        }
    }
}
