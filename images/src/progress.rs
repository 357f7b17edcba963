//! Reports from a build that takes a while. Whatever is already cached reports nothing.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// What is being built, such as `image base`.
    pub what: String,
    pub doing: String,
    /// An estimate, for `what` alone.
    pub percent: u8,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "preparing {}: {} ({}%)", self.what, self.doing, self.percent)
    }
}

/// Receives steps, on whichever thread does the work.
#[derive(Clone)]
pub struct Progress(Arc<dyn Fn(Step) + Send + Sync>);

impl Progress {
    pub fn new(report: impl Fn(Step) + Send + Sync + 'static) -> Self {
        Self(Arc::new(report))
    }

    pub fn none() -> Self {
        Self::new(drop)
    }

    pub fn report(&self, step: Step) {
        (self.0)(step);
    }

    pub(crate) fn task(&self, what: impl Into<String>) -> Task {
        Task { progress: self.clone(), what: what.into(), span: 0..100 }
    }
}

/// One build's progress, or a part of it.
#[derive(Clone)]
pub(crate) struct Task {
    progress: Progress,
    what: String,
    span: Range<u8>,
}

impl Task {
    pub(crate) fn step(&self, doing: &str, percent: u8) {
        let percent = self.scale(percent);
        self.progress.report(Step { what: self.what.clone(), doing: doing.to_owned(), percent });
    }

    /// The part of this task that lies between two percentages.
    pub(crate) fn part(&self, span: Range<u8>) -> Self {
        Self { span: self.scale(span.start)..self.scale(span.end), ..self.clone() }
    }

    fn scale(&self, percent: u8) -> u8 {
        self.span.start + (self.span.len() * usize::from(percent.min(100)) / 100) as u8
    }
}
