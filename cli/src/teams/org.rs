//! `org`.

use reqwest::Method;
use slipway_api::wire::teams::{
    ActiveOrgRequest, MemberList, MemberRequest, OneId, OrgList, OrgRequest, OrgUpdateRequest, OwnerKind,
    Role,
};

use super::table;
use super::wallet::{self, Wallet};
use crate::Result;
use crate::client::{Call, Client};
use crate::output::Format;

#[derive(clap::Subcommand)]
pub(crate) enum Org {
    /// List your organizations. A star marks the active wallet
    Ls {
        /// As the operator, list everybody's
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Work in an organization from now on, or in `personal`. SLIPWAY_ORG does so for one command
    Switch { org: String },
    /// As the operator, make an organization
    Create {
        name: String,
        /// The account that manages its members [default: yours]
        #[arg(long, value_name = "ACCOUNT")]
        owner: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Change an organization's name, or how its sandboxes start
    Set {
        org: String,
        #[arg(long)]
        name: Option<String>,
        /// Whether only its creator can use a new sandbox
        #[arg(long, value_name = "true|false")]
        new_sandboxes_private: Option<bool>,
    },
    /// List an organization's members
    Members {
        org: String,
        #[command(flatten)]
        format: Format,
    },
    /// Add a member, and so a seat, or change their role
    Add {
        org: String,
        account: String,
        /// Let them manage members and delete any sandbox
        #[arg(long)]
        owner: bool,
    },
    /// Remove a member. What they created stays
    Remove { org: String, account: String },
    /// Let every member use a sandbox that you created, with its files and variables
    Share { id: String },
    /// Keep a sandbox that you created to yourself
    Unshare { id: String },
    /// As the operator, show or change an organization's plan and balance
    Wallet(Wallet),
    /// As the operator, erase an organization with all that it owns
    Rm {
        org: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl Org {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let call = match self {
            Self::Ls { all: true, format } => return wallet::list(&client, OwnerKind::Org, format).await,
            Self::Ls { format, .. } => {
                let list: OrgList = client.get(&["orgs"]).read().await?;
                return format.print(&list.orgs, |orgs| {
                    table(["", "ID", "NAME", "ROLE", "MEMBERS"], orgs, |org| {
                        let star = if org.active { "*" } else { "" };
                        [star, &org.id, &org.name, org.role.name(), &org.member_count.to_string()]
                            .map(String::from)
                    })
                });
            }
            Self::Create { name, owner, format } => {
                let made: OneId = client.post(&["orgs"]).json(&OrgRequest { name, owner }).read().await?;
                return format.print(&made, |made| made.id.clone());
            }
            Self::Members { org, format } => {
                let list: MemberList = client.get(&["orgs", &org, "members"]).read().await?;
                return format.print(&list.members, |members| {
                    table(["ID", "LOGIN", "ROLE"], members, |member| {
                        [member.id.clone(), member.login.clone(), member.role.name().into()]
                    })
                });
            }
            Self::Wallet(verb) => return verb.run(&client, "orgs").await,
            Self::Rm { org, yes } => return wallet::erase(&client, "orgs", &org, yes).await,
            Self::Switch { org } => {
                client.request(Method::PATCH, &["orgs", "active"]).json(&ActiveOrgRequest { org: Some(org) })
            }
            Self::Set { org, name, new_sandboxes_private } => client
                .request(Method::PATCH, &["orgs", &org])
                .json(&OrgUpdateRequest { name, new_sandboxes_private }),
            Self::Add { org, account, owner } => {
                let request = MemberRequest { role: owner.then_some(Role::Owner) };
                client.request(Method::PUT, &["orgs", &org, "members", &account]).json(&request)
            }
            Self::Remove { org, account } => {
                client.request(Method::DELETE, &["orgs", &org, "members", &account])
            }
            Self::Share { id } => client.post(&["sandboxes", &id, "share"]),
            Self::Unshare { id } => client.post(&["sandboxes", &id, "unshare"]),
        };
        call.call().await.map(drop)
    }
}
