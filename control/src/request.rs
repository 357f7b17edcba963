//! What callers may ask for, and the limits on it. The limits are Boat's.

use std::collections::BTreeMap;

use crate::{Error, Result, SizeRequest, ids};

pub const DEFAULT_TTL_SECONDS: u32 = 3600;
const MAX_TTL_SECONDS: u32 = 30 * 24 * 3600;
const MAX_NAME: usize = 120;
const MAX_LABELS: usize = 20;
const MAX_LABEL_VALUE: usize = 256;
const MAX_VARIABLES: usize = 100;
const MAX_VARIABLE_BYTES: usize = 64 << 10;
const RESERVED_VARIABLES: [&str; 8] = [
    "AGENT_ID",
    "ASCII_API_URL",
    "ASCII_TOKEN",
    "BOAT_CLI_TOKEN",
    "BOAT_ID",
    "ENVIRONMENT_ID",
    "PRODUCT_MODE",
    "SERVICE_PREVIEW_TOKEN",
];

pub type Pairs = BTreeMap<String, String>;

/// How long a sandbox runs before it is stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ttl {
    Seconds(u32),
    AlwaysOn,
}

impl Ttl {
    pub(crate) fn checked(self) -> Result<Option<u32>> {
        match self {
            Self::AlwaysOn => Ok(None),
            Self::Seconds(seconds @ 1..=MAX_TTL_SECONDS) => Ok(Some(seconds)),
            Self::Seconds(seconds) => Err(Error::invalid(
                "invalid_ttl",
                format!("auto-stop comes after 1 s to 30 days, not {seconds} s"),
            )),
        }
    }
}

/// What create, resume and fork have in common. What is left out is inherited, or has its default.
#[derive(Default)]
pub struct Launch {
    pub size: SizeRequest,
    pub ttl: Option<Ttl>,
    pub env: Option<Pairs>,
    /// Withholds every variable but those of this request, now and in later resumes and forks.
    pub no_env: bool,
    /// With `no_env`: keeps the logins that tools have saved on the disk.
    pub keep_files: bool,
    /// The name of one.
    pub environment: Option<String>,
    /// For a key that is limited: the ids of the environments that it may put a sandbox on.
    pub only_environments: Option<Vec<String>>,
    pub network: Option<crate::NetworkChange>,
}

/// What create and fork have in common.
#[derive(Default)]
pub struct NewSandbox {
    pub launch: Launch,
    pub name: Option<String>,
    /// Refuses a name that another of the owner's sandboxes has.
    pub unique_name: bool,
    /// For a fork: one of the source's snapshots, in place of its disk as it is now.
    pub at: Option<String>,
    /// For a create: a named snapshot, a share code or an image.
    pub from: Option<String>,
    pub labels: Pairs,
    pub hosted: Vec<crate::HostRequest>,
    /// A fork inherits it.
    pub monitoring: Option<bool>,
    /// It gets no snapshots, and a stop erases its disk.
    pub ephemeral: bool,
    /// [`Control::once`](crate::Control::once) sets it.
    pub idempotency: Option<crate::Idempotency>,
    pub given: crate::Given,
}

#[derive(Default)]
pub struct Update {
    pub name: Option<String>,
    pub labels: Option<Pairs>,
    pub subdomain: Option<String>,
    pub ttl: Option<Ttl>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct StopRequest {
    /// Ends commands and services first.
    pub shutdown: bool,
    /// Stops even if the last save fails, back at the save before it.
    pub force: bool,
    /// A resume follows, so the account's data retention leaves its disk.
    pub restart: bool,
}

pub fn check_name(name: &str) -> Result<()> {
    let problem = if !(1..=MAX_NAME).contains(&name.chars().count()) {
        format!("has 1 to {MAX_NAME} characters")
    } else if name.chars().any(char::is_control) {
        "has no control characters".into()
    } else if ids::is_sandbox(name) || name == "." || name == ".." {
        format!("cannot be {name:?}, which would be read as an id or a path")
    } else {
        return Ok(());
    };
    Err(Error::invalid("invalid_name", format!("a name {problem}")))
}

pub(crate) fn check_labels(labels: &Pairs) -> Result<()> {
    let refuse = |message: String| Err(Error::invalid("invalid_labels", message));
    if labels.len() > MAX_LABELS {
        return refuse(format!("a sandbox has at most {MAX_LABELS} labels, not {}", labels.len()));
    }
    for (key, value) in labels {
        if !is_word(key, 63, |first| first.is_ascii_alphanumeric(), "._/-") {
            return refuse(format!(
                "the label {key:?} must be 1 to 63 letters, digits and ._/-, from a letter or digit"
            ));
        }
        if value.len() > MAX_LABEL_VALUE || value.contains('\0') {
            return refuse(format!("the label {key} has at most {MAX_LABEL_VALUE} bytes, and no NUL"));
        }
    }
    Ok(())
}

pub fn check_env(env: &Pairs) -> Result<()> {
    check_variables(env, MAX_VARIABLES, MAX_VARIABLE_BYTES).and_then(|()| check_reserved(env))
}

pub(crate) fn check_reserved(env: &Pairs) -> Result<()> {
    match RESERVED_VARIABLES.iter().find(|&&name| env.contains_key(name)) {
        Some(name) => Err(Error::invalid("invalid_env", format!("the variable {name} is reserved"))),
        None => Ok(()),
    }
}

/// Its errors name variables and never show their values.
pub fn check_variables(env: &Pairs, most: usize, most_bytes: usize) -> Result<()> {
    let refuse = |message: String| Err(Error::invalid("invalid_env", message));
    if env.len() > most
        || env.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > most_bytes
    {
        return refuse(format!("there may be at most {most} variables, of {} KiB in all", most_bytes >> 10));
    }
    for (name, value) in env {
        if !is_word(name, 128, |first| first.is_ascii_alphabetic() || first == '_', "_") {
            return refuse(format!(
                "the variable {name:?} must be 1 to 128 letters, digits and _, not from a digit"
            ));
        }
        if value.contains('\0') {
            return refuse(format!("the variable {name} holds a NUL byte"));
        }
    }
    Ok(())
}

pub(crate) fn is_word(text: &str, longest: usize, starts: fn(char) -> bool, punctuation: &str) -> bool {
    text.len() <= longest
        && text.starts_with(starts)
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
