//! `usage` and `audit`.

use slipway_api::wire::teams::{AuditLog, UsageQuery, UsageReport, UsageRow};

use super::table;
use crate::Result;
use crate::client::{Call, Client};
use crate::output::Format;

const COLUMNS: [&str; 8] =
    ["owner", "created_by", "sandbox", "name", "type", "running_seconds", "billable_seconds", "dollars"];

#[derive(clap::Args)]
pub(crate) struct Usage {
    /// From this date (UTC) or ISO 8601 time
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Up to, and not including, this one
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// As the operator, show every account and organization
    #[arg(long)]
    all: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    format: Format,
}

fn cells(row: &UsageRow) -> [String; 8] {
    [
        row.owner.clone(),
        row.created_by.clone(),
        row.sandbox_id.clone(),
        row.name.clone(),
        row.sandbox_type.name().into(),
        format!("{:.3}", row.running_seconds),
        format!("{:.3}", row.billable_seconds),
        format!("{:.6}", row.dollars),
    ]
}

/// A spreadsheet runs a cell that starts like a formula, and may split at a semicolon. So whatever would start
/// one there gets an apostrophe first.
fn csv_cell(text: String) -> String {
    let defuse = |part: &str| match part
        .trim_start_matches(|c: char| c.is_whitespace() || c == '"')
        .starts_with(['=', '+', '-', '@'])
    {
        true => format!("'{part}"),
        false => part.into(),
    };
    let text = text.split(';').map(defuse).collect::<Vec<String>>().join(";");
    if text.contains([',', '"', ';', '\n']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

impl Usage {
    pub(crate) async fn run(self) -> Result<()> {
        let query = UsageQuery { since: self.since, until: self.until, all: Some(self.all) };
        let report: UsageReport = Client::connect().await?.get(&["usage"]).query(&query).read().await?;
        self.format.print(&report, |UsageReport { usage, .. }| {
            if self.csv {
                let lines = usage.iter().map(|row| cells(row).map(csv_cell).join(","));
                return [COLUMNS.join(",")].into_iter().chain(lines).collect::<Vec<_>>().join("\n");
            }
            let total = |part: fn(&UsageRow) -> f64| usage.iter().map(part).fold(0.0, |sum, each| sum + each);
            let (seconds, dollars) = (total(|row| row.billable_seconds), total(|row| row.dollars));
            let heading =
                ["OWNER", "CREATED BY", "SANDBOX", "NAME", "TYPE", "SECONDS", "BILLABLE", "DOLLARS"];
            format!(
                "{}\n{seconds:.0} billable seconds in all, ${dollars:.2} at list price",
                table(heading, usage, cells)
            )
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct Audit {
    /// As the operator, show every account and organization
    #[arg(long)]
    all: bool,
    /// How many of the newest entries
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: usize,
    #[command(flatten)]
    format: Format,
}

impl Audit {
    pub(crate) async fn run(self) -> Result<()> {
        let (client, mut entries, mut cursor) = (Client::connect().await?, Vec::new(), None);
        while entries.len() < self.limit {
            let call = client.get(&["audit"]).query(&[("all", self.all)]).query(&[("cursor", cursor)]);
            let page: AuditLog =
                call.query(&[("limit", (self.limit - entries.len()).min(200))]).read().await?;
            entries.extend(page.entries);
            cursor = page.page_info.next_cursor;
            if cursor.is_none() {
                break;
            }
        }
        entries.reverse();
        self.format.print(&entries, |entries| {
            table(["TIME (UTC)", "WHO", "KEY", "STATUS", "REQUEST", "DETAIL"], entries, |entry| {
                [
                    entry.created_at.strftime("%Y-%m-%d %H:%M:%S").to_string(),
                    entry.login.clone(),
                    entry.key_id.clone(),
                    entry.status.to_string(),
                    format!("{} {}", entry.method, entry.path),
                    entry.detail.clone().unwrap_or_default(),
                ]
            })
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_cell_starts_a_formula() {
        for (text, cell) in [
            ("web", "web"),
            ("=1+1", "'=1+1"),
            (" @a", "' @a"),
            ("a;-1", "\"a;'-1\""),
            ("a,\"b", "\"a,\"\"b\""),
        ] {
            assert_eq!(super::csv_cell(text.into()), cell);
        }
    }
}
