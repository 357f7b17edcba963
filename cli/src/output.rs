//! Everything that is printed. Text from a guest or another user never reaches the terminal as controls.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;

use crate::{Error, Result};

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct Format {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

impl Format {
    /// Prints `value` as JSON if that was asked for, and otherwise `text`, unless it is empty.
    pub(crate) fn print<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(value)? } else { clean(&text(value)) };
        if text.is_empty() { Ok(()) } else { bytes(format!("{text}\n").as_bytes()) }
    }
}

pub(crate) fn bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(unwritable)
}

pub(crate) fn unwritable(error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::BrokenPipe {
        Error::OutputClosed
    } else {
        Error::io("writing the output")(error)
    }
}

pub(crate) fn notice(text: &str) {
    let _ = writeln!(io::stderr(), "slipway: {}", clean(text));
}

/// Spells out control characters other than new lines and tabs.
pub(crate) fn clean(text: &str) -> String {
    let spell = |c: char| {
        if c.is_control() && c != '\n' && c != '\t' { c.escape_default().collect() } else { String::from(c) }
    };
    text.chars().map(spell).collect()
}

/// Lines up rows in columns.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> =
        rows.into_iter().map(|row| row.map(|cell| clean(&cell).replace('\n', "\\n"))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect::<Vec<_>>().join("\n")
}

/// Like "5m ago" or "in 2h".
pub(crate) fn relative(time: Timestamp) -> String {
    let seconds = time.duration_since(Timestamp::now()).as_secs();
    let span = match seconds.unsigned_abs() {
        short @ 0..120 => format!("{short}s"),
        minutes @ 120..7200 => format!("{}m", minutes / 60),
        hours @ 7200..172_800 => format!("{}h", hours / 3600),
        days => format!("{}d", days / 86_400),
    };
    if seconds > 0 { format!("in {span}") } else { format!("{span} ago") }
}

pub(crate) fn moment(time: Timestamp) -> String {
    format!("{} ({})", time.strftime("%Y-%m-%d %H:%M:%S UTC"), relative(time))
}

/// Asks before something that cannot be undone. With no terminal to ask on, it wants `--yes`.
pub(crate) fn confirm(what: &str, yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    }
    if !io::stdin().is_terminal() {
        return Err(Error::Usage(format!("this would {what}: pass --yes to go ahead")));
    }
    let mut answer = String::new();
    write!(io::stderr(), "This will {}. Go ahead? [y/N] ", clean(what)).map_err(unwritable)?;
    io::stdin().read_line(&mut answer).map_err(Error::io("reading the answer"))?;
    match answer.trim().to_ascii_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::Daemon("nothing was changed".into())),
    }
}

/// A progress bar that appears at its first report. Without a terminal, each new message is a line.
#[derive(Default)]
pub(crate) struct Progress {
    bar: Option<ProgressBar>,
    message: String,
}

impl Progress {
    pub(crate) fn show(&mut self, message: &str, percent: u8) {
        if io::stderr().is_terminal() {
            let bar = self.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("{bar:24} {pos:>3}% {elapsed:>4}  {wide_msg}");
                let bar = ProgressBar::new(100).with_style(style.expect("the template is fixed"));
                bar.enable_steady_tick(Duration::from_millis(500));
                bar
            });
            bar.set_message(clean(message));
            bar.set_position(percent.into());
        } else if message != self.message {
            notice(message);
        }
        self.message = message.into();
    }

    pub(crate) fn advance(&mut self, percent: u8) {
        self.show(&self.message.clone(), percent);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.take().inspect(ProgressBar::finish_and_clear);
    }
}
