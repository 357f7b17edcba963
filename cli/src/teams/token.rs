//! `token`.

use reqwest::Method;
use slipway_api::wire::teams::{Key, KeyCreated, KeyList, KeyReach, KeyRequest};

use crate::Result;
use crate::client::{Call, Client};
use crate::output::{Format, relative};

#[derive(clap::Subcommand)]
pub(crate) enum Token {
    /// Make a token and print it. It cannot be shown again
    Create {
        /// What it is for
        #[arg(long)]
        name: Option<String>,
        /// How long it works, or never
        #[arg(long, value_name = "DURATION", default_value = "never")]
        ttl: String,
        /// admin, ci, full-sandbox or read-only [default: admin]
        #[arg(long, conflicts_with = "action")]
        preset: Option<String>,
        /// Allow only this, such as exec or file.read. It can be repeated
        #[arg(long)]
        action: Vec<String>,
        /// Work only on this sandbox. It can be repeated
        #[arg(long, value_name = "ID")]
        sandbox: Vec<String>,
        /// Work only on this environment and its sandboxes. It can be repeated
        #[arg(long, value_name = "NAME")]
        environment: Vec<String>,
        /// As the operator, make it for this account
        #[arg(long)]
        account: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List tokens
    Ls {
        /// As the operator, list this account's
        #[arg(long)]
        account: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Replace a token's secret, and print the new one
    Rotate {
        /// Its id, from `token ls`
        key: String,
        #[command(flatten)]
        format: Format,
    },
    /// End a token at once
    Revoke {
        /// Its id, from `token ls`
        key: String,
    },
}

impl Token {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let (call, format) = match self {
            Self::Create { name, ttl, preset, action, sandbox, environment, account, format } => {
                let actions = Some(action).filter(|actions| !actions.is_empty());
                let preset = preset.or_else(|| actions.is_none().then(|| "admin".into()));
                let [sandbox_ids, environment_ids] =
                    [sandbox, environment].map(|ids| Some(ids).filter(|ids| !ids.is_empty()));
                let request = KeyRequest {
                    name,
                    ttl: Some(ttl),
                    preset,
                    actions,
                    sandbox_ids,
                    environment_ids,
                    account,
                };
                (client.post(&["api-keys", "scoped"]).json(&request), format)
            }
            Self::Rotate { key, format } => (client.post(&["api-keys", &key, "rotate"]), format),
            Self::Ls { account, format } => {
                let list: KeyList = client.get(&["api-keys"]).query(&[("account", account)]).read().await?;
                let heading = ["ID", "NAME", "TOKEN", "EXPIRES", "LAST USED", "SCOPE"];
                return format.print(&list.api_keys, |keys| super::table(heading, keys, row));
            }
            Self::Revoke { key } => {
                return client.request(Method::DELETE, &["api-keys", &key]).call().await.map(drop);
            }
        };
        format.print(&call.read::<KeyCreated>().await?, |created| created.secret.clone())
    }
}

fn row(key: &Key) -> [String; 6] {
    let place = match (&key.scope.sandboxes, &key.scope.environments) {
        (KeyReach::Only(sandboxes), KeyReach::Only(environments)) => {
            format!(" on {}", [&sandboxes[..], environments].concat().join(" "))
        }
        _ => String::new(),
    };
    [
        key.id.clone(),
        key.name.clone(),
        format!("{}...{}", key.key_prefix, key.key_last_four),
        key.expires_at.map_or("never".into(), relative),
        key.last_used_at.map_or("never".into(), relative),
        key.scope.actions.join(" ") + &place,
    ]
}
