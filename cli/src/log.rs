//! The daemon's log, on standard error: lines for people, or a JSON object each. A line that a request caused
//! carries that request's id.

use std::io::IsTerminal;

use slipway_control::home::variable;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::{Error, Result};

pub(crate) fn is_json() -> bool {
    variable("SLIPWAY_LOG_FORMAT").is_some_and(|format| format == "json")
}

pub(crate) fn begin() -> Result<()> {
    let filter = variable("SLIPWAY_LOG").unwrap_or_else(|| "warn,slipway=info".into());
    let filter: Targets = filter.parse().map_err(|error| Error::Daemon(format!("SLIPWAY_LOG: {error}")))?;
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let lines = match variable("SLIPWAY_LOG_FORMAT").as_deref() {
        None | Some("text") => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        Some("json") => lines.json().flatten_event(true).with_span_list(false).boxed(),
        Some(other) => {
            return Err(Error::Daemon(format!("SLIPWAY_LOG_FORMAT: {other:?} is not text or json")));
        }
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
    Ok(())
}

/// Something that the daemon tells its operator, in whichever form the log has.
pub(crate) fn notice(text: &str) {
    if is_json() { tracing::info!("{text}") } else { crate::output::notice(text) }
}
