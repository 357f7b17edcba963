//! Limits, wallets and usage.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;
use slipway_control::teams::{Terms, multiplier};
use slipway_control::{Error, State};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::extract::{Api, Body, Path, Query, Who, bad_query};
use crate::reply::{Reply, reply};
use crate::wire::teams::*;
use crate::wire::{SandboxList, Success};

/// As seconds this is the year 5138, and as milliseconds 1973.
const MILLISECONDS_FROM: i64 = 100_000_000_000;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(limits))
        .routes(routes!(list_wallets))
        .routes(routes!(set_account_terms))
        .routes(routes!(set_org_terms))
        .routes(routes!(usage_report))
        .routes(routes!(sandbox_usage))
}

/// The wallet that a create would bill.
#[utoipa::path(get, path = "/limits", responses((status = 200, body = Success<Limits>)))]
async fn limits(control: Api, caller: Who) -> Result<Reply<Limits>> {
    let standing = control.standing(&caller).await?;
    let blocked = match standing.check_start() {
        Err(Error::Refused { code, .. }) => Some(code.to_owned()),
        _ => None,
    };
    let limits = Limits {
        can_start: blocked.is_none(),
        start_blocked_reason: blocked,
        active_sandboxes: standing.running,
        max_active_sandboxes: standing.max_running.unwrap_or(i32::MAX as u64),
        billing_status: if standing.empty { "empty" } else { "active" }.into(),
        unlimited: standing.balance_dollars.is_none()
            && standing.max_running.or(standing.max_starts_per_hour).is_none(),
        has_seat_plan: caller.org().is_some() && standing.plan.is_some(),
        sandbox_plan_key: standing.plan.clone(),
        sandbox_plan_dollars: standing.dollars_per_month,
        credit_seconds_per_dollar: control.seconds_per_dollar(),
        wallet: standing.balance_dollars.map(|balance_dollars| Balance { balance_dollars }),
        plan_included: PlanIncluded {
            vm_hours: standing.included_hours,
            vm_hours_remaining: standing.included_hours_left,
            period_end: standing.period_end,
        },
        team_id: caller.org().map(|org| org.id.clone()),
        team_role: caller.org().map(|org| org.role),
        standing,
    };
    Ok(reply("limits.info", limits))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct WalletQuery {
    #[serde(rename = "type")]
    #[param(inline)]
    kind: OwnerKind,
}

/// For the operator: every account, or every organization.
#[utoipa::path(get, path = "/wallets", params(WalletQuery), responses((status = 200, body = Success<WalletList>)))]
async fn list_wallets(
    control: Api,
    caller: Who,
    Query(query): Query<WalletQuery>,
) -> Result<Reply<WalletList>> {
    let all = control.standings(&caller, query.kind).await?.into_iter();
    let wallets =
        all.map(|(id, name, suspended, standing)| OwnerStanding { id, name, suspended, standing }).collect();
    Ok(reply("wallet.list", WalletList { wallets }))
}

async fn set_terms(
    control: Api,
    caller: Who,
    kind: OwnerKind,
    name: &str,
    request: TermsRequest,
) -> Result<Reply<OneStanding>> {
    let terms =
        Terms { plan: request.plan, balance: request.balance_dollars, credit: request.credit_dollars };
    Ok(reply(
        "wallet.updated",
        OneStanding { standing: control.set_terms(&caller, kind, name, terms).await? },
    ))
}

/// For the operator.
#[utoipa::path(patch, path = "/accounts/{account}/wallet", params(("account" = String, Path)), request_body = TermsRequest,
    responses((status = 200, body = Success<OneStanding>)))]
async fn set_account_terms(
    control: Api,
    caller: Who,
    Path(account): Path<String>,
    Body(request): Body<TermsRequest>,
) -> Result<Reply<OneStanding>> {
    set_terms(control, caller, OwnerKind::Personal, &account, request).await
}

/// For the operator.
#[utoipa::path(patch, path = "/orgs/{org}/wallet", params(("org" = String, Path)), request_body = TermsRequest,
    responses((status = 200, body = Success<OneStanding>)))]
async fn set_org_terms(
    control: Api,
    caller: Who,
    Path(org): Path<String>,
    Body(request): Body<TermsRequest>,
) -> Result<Reply<OneStanding>> {
    set_terms(control, caller, OwnerKind::Org, &org, request).await
}

fn moment(name: &str, text: &str) -> Result<Timestamp> {
    let midnight =
        || Some(text.parse::<jiff::civil::Date>().ok()?.to_zoned_datetime(TimeZone::UTC).ok()?.timestamp());
    let parsed = match text.parse::<i64>() {
        Ok(milliseconds @ MILLISECONDS_FROM..) => Timestamp::from_millisecond(milliseconds).ok(),
        Ok(seconds) => Timestamp::from_second(seconds).ok(),
        // A time of day without an offset would be read as its date alone.
        Err(_) => text.parse().ok().or_else(|| midnight().filter(|_| !text.contains(':'))),
    };
    let usable = parsed.filter(|&at| at >= Timestamp::UNIX_EPOCH);
    usable.ok_or_else(|| {
        bad_query(name, text, "a date, an ISO 8601 time with its offset, or seconds since 1970")
    })
}

/// It never ends in the future.
fn window(Period { since, until }: Period, start: Timestamp) -> Result<(Timestamp, Timestamp)> {
    let now = Timestamp::now();
    let until = until.map(|text| moment("until", &text)).transpose()?;
    let Some(text) = since else {
        let until = until.unwrap_or(now).min(now);
        return Ok((start.min(until), until));
    };
    let since = moment("since", &text)?;
    if until.is_some_and(|until| until < since) {
        return Err(bad_query("since", &text, "no later than until"));
    }
    Ok((since.min(now), until.unwrap_or(now).min(now)))
}

/// What each sandbox of the account or organization used, deleted ones included.
#[utoipa::path(get, path = "/usage", params(UsageQuery), responses((status = 200, body = Success<UsageReport>)))]
async fn usage_report(
    control: Api,
    caller: Who,
    Query(query): Query<UsageQuery>,
) -> Result<Reply<UsageReport>> {
    let (since, until) = window(Period { since: query.since, until: query.until }, Timestamp::UNIX_EPOCH)?;
    let usage = control.usage(&caller, query.all.unwrap_or(false), since, until).await?;
    Ok(reply("usage.report", UsageReport { since, until, usage }))
}

#[utoipa::path(get, path = "/sandboxes/{sandboxId}/usage", params(("sandboxId" = String, Path), Period),
    responses((status = 200, body = Success<SandboxUsage>)))]
async fn sandbox_usage(
    control: Api,
    caller: Who,
    Path(id): Path<String>,
    Query(period): Query<Period>,
) -> Result<Reply<SandboxUsage>> {
    let sandbox = control.find(&caller, &id).await?;
    let (since, until) = window(period, sandbox.created_at)?;
    let Cost { seconds, dollars, .. } =
        cost(&control, since, &control.usage_of(&sandbox.id, since, until).await?);
    let (sandbox_type, seconds_per_dollar) = (sandbox.size.sandbox_type(), control.seconds_per_dollar());
    let usage = SandboxUsage {
        sandbox_id: sandbox.id,
        sandbox_type,
        billing_multiplier: multiplier(sandbox_type),
        since,
        until,
        seconds,
        dollars,
        seconds_per_dollar,
        running: sandbox.state == State::Ready,
    };
    Ok(reply("sandbox.usage", usage))
}

fn cost(control: &Api, since: Timestamp, rows: &[UsageRow]) -> Cost {
    let seconds = rows.iter().map(|row| row.billable_seconds).sum::<f64>().round() as u64;
    Cost {
        since,
        seconds,
        dollars: (seconds as f64 * 1e6 / f64::from(control.seconds_per_dollar())).round() / 1e6,
    }
}

/// Adds to a list of sandboxes what one word of its `include` asks for.
pub(super) async fn include(control: &Api, caller: &Who, word: &str, list: &mut SandboxList) -> Result<()> {
    let now = Timestamp::now();
    let since = moment("since", &now.strftime("%Y-%m-01").to_string())?;
    match word {
        "cost" => {
            for sandbox in &mut list.sandboxes {
                sandbox.ownership.cost =
                    Some(cost(control, since, &control.usage_of(&sandbox.id, since, now).await?));
            }
        }
        "deletedCost" if caller.scope().is_limited() => {}
        "deletedCost" => {
            list.deleted_cost = Some(cost(control, since, &control.usage_of_deleted(caller, since).await?))
        }
        _ => return Err(bad_query("include", word, "cost or deletedCost")),
    }
    Ok(())
}
