//! Accounts, keys, organizations, wallets, usage, webhooks and the audit log.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use slipway_control::teams;
pub use slipway_control::teams::{
    Access, Account, AuditEntry, Member, OwnerKind, Role, Standing, UsageRow, Webhook, WebhookEvent,
};
use utoipa::{IntoParams, ToSchema};

use super::{PageInfo, SandboxType, State, present};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Visibility {
    Shared,
    Private,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Team {
    pub id: String,
    pub name: String,
}

/// In this calendar month (UTC), at list price.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Cost {
    pub since: Timestamp,
    pub seconds: u64,
    pub dollars: f64,
}

/// Whose a sandbox is, and what it costs.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Ownership {
    pub billing_multiplier: f64,
    /// In a list with `include=cost`.
    pub cost: Option<Cost>,
    pub created_by: String,
    pub created_by_id: String,
    /// Null for a personal sandbox.
    pub visibility: Option<Visibility>,
    /// This and `access` are there when a sandbox is created, read or listed.
    pub team: Option<Team>,
    pub access: Option<Access>,
}

impl From<&slipway_control::Sandbox> for Ownership {
    fn from(sandbox: &slipway_control::Sandbox) -> Self {
        let sharing = &sandbox.sharing;
        let org_name = sharing.seen.as_ref().and_then(|seen| seen.org_name.clone());
        Self {
            billing_multiplier: teams::multiplier(sandbox.size.sandbox_type()),
            cost: None,
            created_by: sharing.creator_login.clone(),
            created_by_id: sharing.creator.clone(),
            visibility: sharing
                .private
                .map(|private| if private { Visibility::Private } else { Visibility::Shared }),
            team: org_name.map(|name| Team { id: sandbox.owner.clone(), name }),
            access: sharing.seen.as_ref().map(|seen| seen.access),
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reshared {
    pub sandbox: super::Sandbox,
    /// Never: it is shared as it is.
    pub restart_required: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct OneAccount {
    pub user: Account,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AccountRequest {
    pub login: String,
    pub email: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SuspendRequest {
    pub suspended: bool,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct KeyRequest {
    pub name: Option<String>,
    /// Like `12h` or `90d`, or `never`. The default is 30 days.
    pub ttl: Option<String>,
    /// One of this and `actions` is required.
    pub preset: Option<String>,
    pub actions: Option<Vec<String>>,
    pub sandbox_ids: Option<Vec<String>>,
    /// It works on these and on their sandboxes, and creates sandboxes only in these.
    pub environment_ids: Option<Vec<String>>,
    /// For the operator: whose key it is.
    pub account: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum KeyReach {
    /// `*`.
    All(String),
    Only(Vec<String>),
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct KeyScope {
    pub actions: Vec<String>,
    pub sandboxes: KeyReach,
    pub environments: KeyReach,
    /// `none` or `limited`.
    pub restriction: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyRequests {
    pub requests: u64,
    pub window_days: u32,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct KeyResources {
    pub total: u64,
    pub sandboxes: u64,
    pub agents: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub id: String,
    pub name: String,
    pub credential_lane: String,
    pub key_prefix: String,
    pub key_last_four: String,
    /// No key here is a sandbox's own.
    pub sandbox_id: Option<String>,
    pub created_at: Timestamp,
    pub last_used_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    pub expired: bool,
    /// Within a week.
    pub expiring_soon: bool,
    pub revoked_at: Option<Timestamp>,
    pub scope: KeyScope,
    pub usage: KeyRequests,
    pub resources: KeyResources,
}

impl From<teams::Key> for Key {
    fn from(key: teams::Key) -> Self {
        let ends_within = |hours| {
            key.expires_at.is_some_and(|at| at <= Timestamp::now() + SignedDuration::from_hours(hours))
        };
        let limited = key.scope.is_limited();
        let reach = |ids: Option<Vec<String>>| {
            if limited { KeyReach::Only(ids.unwrap_or_default()) } else { KeyReach::All("*".into()) }
        };
        Self {
            expired: ends_within(0),
            expiring_soon: ends_within(7 * 24) && !ends_within(0),
            id: key.id,
            name: key.name,
            credential_lane: "scoped-v1".into(),
            key_prefix: key.prefix,
            key_last_four: key.last_four,
            sandbox_id: None,
            created_at: key.created_at,
            last_used_at: key.last_used_at,
            expires_at: key.expires_at,
            revoked_at: key.revoked_at,
            scope: KeyScope {
                actions: key.scope.actions,
                restriction: if limited { "limited" } else { "none" }.into(),
                sandboxes: reach(key.scope.sandboxes),
                environments: reach(key.scope.environments),
            },
            usage: KeyRequests { requests: key.requests, window_days: 30 },
            resources: KeyResources { total: key.sandboxes, sandboxes: key.sandboxes, agents: 0 },
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyCatalog {
    pub actions: Vec<String>,
    pub presets: BTreeMap<String, Vec<String>>,
    pub default_ttl: String,
    pub max_ttl: String,
    pub scoped_creation_enabled: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyList {
    pub api_keys: Vec<Key>,
    pub catalog: KeyCatalog,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyCreated {
    pub api_key: Key,
    pub secret: String,
    pub api_keys: Vec<Key>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CreatedResource {
    pub kind: String,
    pub id: String,
    pub name: String,
    pub state: State,
    pub created_at: Timestamp,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyUsage {
    #[serde(flatten)]
    pub key: Key,
    pub created_resources: Vec<CreatedResource>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Org {
    pub id: String,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: OwnerKind,
    pub role: Role,
    pub member_count: u32,
    pub active: bool,
    pub new_sandboxes_private: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct OrgList {
    pub active_wallet_chosen: bool,
    pub orgs: Vec<Org>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ActiveOrgRequest {
    /// An id or a name; `personal` or null for the account itself.
    pub org: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ActiveOrg {
    pub active: Org,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct OrgRequest {
    pub name: String,
    /// The account that is its first owner. The default is the caller's.
    pub owner: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OrgUpdateRequest {
    pub name: Option<String>,
    pub new_sandboxes_private: Option<bool>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct OrgUpdated {
    pub success: bool,
    pub name: String,
    pub new_sandboxes_private: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MemberRequest {
    /// The default is `member`.
    pub role: Option<Role>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct MemberList {
    pub members: Vec<Member>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct OneId {
    pub id: String,
}

/// What is left out stays as it is.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct TermsRequest {
    /// Null for none.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub plan: Option<Option<String>>,
    /// Null for unlimited.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub balance_dollars: Option<Option<f64>>,
    /// Added to the balance.
    pub credit_dollars: Option<f64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct OneStanding {
    pub standing: Standing,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct OwnerStanding {
    pub id: String,
    pub name: String,
    pub suspended: bool,
    pub standing: Standing,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct WalletList {
    pub wallets: Vec<OwnerStanding>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Balance {
    pub balance_dollars: f64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanIncluded {
    pub vm_hours: f64,
    pub vm_hours_remaining: f64,
    pub period_end: Timestamp,
}

/// `standing` has all of it in slipway's words.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub can_start: bool,
    /// The code that a start would be refused with.
    pub start_blocked_reason: Option<String>,
    pub active_sandboxes: u64,
    /// 2147483647 when there is no limit.
    pub max_active_sandboxes: u64,
    pub billing_status: String,
    pub unlimited: bool,
    pub has_seat_plan: bool,
    pub sandbox_plan_key: Option<String>,
    pub sandbox_plan_dollars: f64,
    pub credit_seconds_per_dollar: u32,
    /// Null when it never runs out.
    pub wallet: Option<Balance>,
    pub plan_included: PlanIncluded,
    pub team_id: Option<String>,
    pub team_role: Option<Role>,
    pub standing: Standing,
}

/// Times are ISO 8601, a date in UTC, or seconds or milliseconds since 1970.
#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Period {
    pub since: Option<String>,
    pub until: Option<String>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    pub since: Option<String>,
    pub until: Option<String>,
    /// For the operator: every account and organization.
    pub all: Option<bool>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxUsage {
    pub sandbox_id: String,
    pub sandbox_type: SandboxType,
    pub billing_multiplier: f64,
    pub since: Timestamp,
    pub until: Timestamp,
    /// Times the multiplier of the size that it had at the time.
    pub seconds: u64,
    pub dollars: f64,
    pub seconds_per_dollar: u32,
    pub running: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UsageReport {
    pub since: Timestamp,
    pub until: Timestamp,
    pub usage: Vec<UsageRow>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditLog {
    pub entries: Vec<AuditEntry>,
    pub page_info: PageInfo,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookRequest {
    pub name: Option<String>,
    pub url: String,
    pub events: Vec<WebhookEvent>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WebhookUpdateRequest {
    #[serde(deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    pub name: Option<Option<String>>,
    pub url: Option<String>,
    pub events: Option<Vec<WebhookEvent>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct OneWebhook {
    pub webhook: Webhook,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct WebhookSecret {
    pub webhook: Webhook,
    pub secret: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct WebhookList {
    pub webhooks: Vec<Webhook>,
}
