//! The caller's terminal, and the signals that end a program.

use std::io::stdin;

use rustix::termios::{self, OptionalActions, Termios};
use slipway_api::wire::exec::Window;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{Error, Result};

/// Once this exists, these signals no longer end the process.
pub(crate) struct Signals([Signal; 4]);

const ENDING: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

pub(crate) fn listen_for(number: i32) -> Result<Signal> {
    signal(SignalKind::from_raw(number)).map_err(Error::io("listening for signals"))
}

impl Signals {
    pub(crate) fn new() -> Result<Self> {
        let [a, b, c, d] = ENDING.map(listen_for);
        Ok(Self([a?, b?, c?, d?]))
    }

    pub(crate) async fn next(&mut self) -> u8 {
        let (_, which, _) =
            futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
        ENDING[which] as u8
    }

    /// Runs `work` unless a signal comes first.
    pub(crate) async fn or<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            signal = self.next() => Err(Error::Interrupted(signal)),
            outcome = work => outcome,
        }
    }
}

/// The size of the terminal on standard input, or a usual one if it has none.
pub(crate) fn window() -> Window {
    let size = termios::tcgetwinsize(stdin()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(Window { rows: 24, columns: 80 }, |size| Window { rows: size.ws_row, columns: size.ws_col })
}

/// Passes every key to the guest, until this is dropped.
pub(crate) struct Raw(Termios);

impl Raw {
    /// `None` if standard input is not a terminal.
    pub(crate) fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Drain, &raw).ok()?;
        Some(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
