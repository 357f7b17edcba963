//! `slipway.toml`: reading it, and refusing what is wrong with it by its line.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use slipway_api::wire::{Pairs, SandboxType, StartRequest, Ttl};
use slipway_control::units::{GIB, MIB, duration};
use slipway_control::{SizeRequest, check_env, check_name, check_snapshot_name, ids};
use toml::Spanned;

use crate::create::{in_units, sandbox_type};
use crate::{Error, Result};

pub(super) type Name = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    project: Option<String>,
    #[serde(default)]
    snapshot: BTreeMap<Name, SnapshotEntry>,
    #[serde(default)]
    sandbox: BTreeMap<Name, SandboxEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SnapshotEntry {
    pub(super) image: Option<Name>,
    pub(super) from: Option<Name>,
    #[serde(rename = "type", deserialize_with = "kind")]
    kind: Option<SandboxType>,
    cpus: Option<u32>,
    #[serde(deserialize_with = "mebibytes")]
    memory: Option<u32>,
    #[serde(deserialize_with = "gibibytes")]
    disk: Option<u32>,
    pub(super) cwd: Option<String>,
    #[serde(deserialize_with = "variables")]
    pub(super) env: Pairs,
    pub(super) run: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SandboxEntry {
    pub(super) image: Option<Name>,
    pub(super) snapshot: Option<Name>,
    #[serde(rename = "type", deserialize_with = "kind")]
    kind: Option<SandboxType>,
    cpus: Option<u32>,
    #[serde(deserialize_with = "mebibytes")]
    memory: Option<u32>,
    #[serde(deserialize_with = "gibibytes")]
    disk: Option<u32>,
    #[serde(deserialize_with = "variables")]
    env: Pairs,
    #[serde(deserialize_with = "duration")]
    ttl: Option<Duration>,
    no_auto_stop: bool,
}

fn parsed<'de, D: Deserializer<'de>, T, E: Display>(
    from: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    parse(&String::deserialize(from)?).map(Some).map_err(de::Error::custom)
}

fn kind<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SandboxType>, D::Error> {
    parsed(from, sandbox_type)
}

fn mebibytes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    parsed(from, |text| in_units(text, MIB, "MiB"))
}

fn gibibytes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    parsed(from, |text| in_units(text, GIB, "GiB"))
}

/// A number with a point is left out: `3.10` would become `3.1`.
#[derive(Deserialize)]
#[serde(untagged, expecting = "write this variable's value in quotes")]
enum Value {
    Text(String),
    Number(i64),
    Flag(bool),
}

fn variables<'de, D: Deserializer<'de>>(from: D) -> Result<Pairs, D::Error> {
    let text = |(name, value)| match value {
        Value::Text(text) => (name, text),
        Value::Number(number) => (name, number.to_string()),
        Value::Flag(flag) => (name, flag.to_string()),
    };
    let env = BTreeMap::<String, Value>::deserialize(from)?.into_iter().map(text).collect();
    check_env(&env).map(|()| env).map_err(de::Error::custom)
}

fn sized(size: SizeRequest) -> StartRequest {
    let SizeRequest { sandbox_type, vcpus, memory_mib, disk_gib } = size;
    StartRequest { sandbox_type, vcpu: vcpus, memory_mib, disk_gib, ..StartRequest::default() }
}

fn size_in_words(size: SizeRequest) -> String {
    let figures = [size.vcpus, size.memory_mib, size.disk_gib].map(|figure| figure.unwrap_or(0).to_string());
    format!("{} {}", size.sandbox_type.map_or("", SandboxType::name), figures.join(" "))
}

impl SnapshotEntry {
    fn size(&self) -> SizeRequest {
        SizeRequest {
            sandbox_type: self.kind,
            vcpus: self.cpus,
            memory_mib: self.memory,
            disk_gib: self.disk,
        }
    }

    pub(super) fn request(&self) -> StartRequest {
        sized(self.size())
    }

    /// What each key that every command depends on says.
    pub(super) fn settings(&self) -> [(&'static str, String); 3] {
        let json = |value: serde_json::Value| value.to_string();
        [
            ("type", size_in_words(self.size())),
            ("cwd", json(self.cwd.clone().into())),
            ("env", json(serde_json::json!(self.env))),
        ]
    }
}

impl SandboxEntry {
    fn size(&self) -> SizeRequest {
        SizeRequest {
            sandbox_type: self.kind,
            vcpus: self.cpus,
            memory_mib: self.memory,
            disk_gib: self.disk,
        }
    }

    pub(super) fn request(&self) -> StartRequest {
        let ttl = self.ttl.map(|ttl| Ttl::Seconds(ttl.as_secs_f64().ceil() as u32));
        let ttl_seconds = self.no_auto_stop.then_some(Ttl::Null).or(ttl);
        StartRequest {
            ttl_seconds,
            env: Some(self.env.clone()).filter(|env| !env.is_empty()),
            ..sized(self.size())
        }
    }

    pub(super) fn settings(&self) -> [(&'static str, String); 3] {
        let ttl = serde_json::json!(self.request().ttl_seconds.map(|ttl| [ttl])).to_string();
        [("type", size_in_words(self.size())), ("env", serde_json::json!(self.env).to_string()), ("ttl", ttl)]
    }
}

pub(super) struct Recipe {
    /// Marks what this file made: a digest of its `project`, or else of its path.
    pub(super) project: String,
    /// Each after the one that it is built from.
    pub(super) snapshots: Vec<(Name, SnapshotEntry)>,
    pub(super) sandboxes: Vec<(Name, SandboxEntry)>,
    path: String,
    text: String,
}

impl Recipe {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let reading = || Error::io(format!("reading {}", path.display()));
        let (text, place) =
            (std::fs::read_to_string(path).map_err(reading())?, path.canonicalize().map_err(reading())?);
        Self::parse(&path.display().to_string(), &place.to_string_lossy(), &text)
    }

    fn parse(path: &str, place: &str, text: &str) -> Result<Self> {
        // Bash would take the CR of each line in a multi-line command as part of a word.
        let text = slipway_control::dotenv::plain_text(text);
        let mut recipe = Self {
            project: String::new(),
            snapshots: Vec::new(),
            sandboxes: Vec::new(),
            path: path.into(),
            text,
        };
        // The parser's own rendering quotes the line, which may hold a secret.
        let written: Written = toml::from_str(&recipe.text)
            .map_err(|error| recipe.error_at(error.span().map_or(0, |span| span.start), error.message()))?;
        recipe.project =
            ids::digest(&written.project.map_or(format!("file {place}"), |name| format!("name {name}")))
                [..32]
                .into();
        for (name, entry) in &written.snapshot {
            recipe.check(name, check_snapshot_name, entry.size(), [&entry.image, &entry.from], "from")?;
        }
        for (name, entry) in &written.sandbox {
            recipe.check(name, check_name, entry.size(), [&entry.image, &entry.snapshot], "snapshot")?;
            if entry.no_auto_stop && entry.ttl.is_some() {
                return Err(recipe.error(name, "give `ttl` or `no_auto_stop`, not both"));
            }
        }
        recipe.snapshots = recipe.ordered(written.snapshot)?;
        recipe.sandboxes = written.sandbox.into_iter().collect();
        Ok(recipe)
    }

    fn check(
        &self,
        name: &Name,
        check_name: fn(&str) -> slipway_control::Result<()>,
        size: SizeRequest,
        sources: [&Option<Name>; 2],
        key: &str,
    ) -> Result<()> {
        check_name(name.get_ref()).and(size.for_new_disk()).map_err(|error| self.error(name, error))?;
        match sources {
            [Some(image), Some(_)] => Err(self.error(image, format!("give `image` or `{key}`, not both"))),
            _ => Ok(()),
        }
    }

    fn ordered(&self, mut waiting: BTreeMap<Name, SnapshotEntry>) -> Result<Vec<(Name, SnapshotEntry)>> {
        let mut ordered = Vec::new();
        while let Some(first) = waiting.keys().min_by_key(|name| name.span().start) {
            let mut chain = vec![first.clone()];
            while let Some(parent) = chain.last().and_then(|name| waiting[name].from.clone())
                && waiting.contains_key(&parent)
            {
                if let Some(at) = chain.iter().position(|name| *name == parent) {
                    let names: Vec<&str> =
                        chain[at..].iter().chain([&parent]).map(|name| name.get_ref().as_str()).collect();
                    return Err(
                        self.error(&parent, format!("these make a cycle: {}", names.join(" is from ")))
                    );
                }
                chain.push(parent);
            }
            ordered.extend(chain.iter().rev().filter_map(|name| waiting.remove_entry(name)));
        }
        Ok(ordered)
    }

    pub(super) fn error(&self, at: &Name, problem: impl Display) -> Error {
        self.error_at(at.span().start, problem)
    }

    fn error_at(&self, offset: usize, problem: impl Display) -> Error {
        let line = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        Error::Daemon(format!("{}, line {line}: {problem}", self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Recipe> {
        Recipe::parse("slipway.toml", "/slipway.toml", text)
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same_and_parents_come_first() {
        let text = "[snapshot.b]\nfrom = 'a'\nenv = { CI = 1 }\nrun = ['''\none\ntwo\n''']\n[snapshot.a]\ntype = 'Small'\n";
        let recipe = parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        let [(first, _), (_, second)] = &recipe.snapshots[..] else { panic!("there are two") };
        assert_eq!(
            (first.get_ref().as_str(), second.run[0].as_str(), second.env["CI"].as_str()),
            ("a", "one\ntwo\n", "1")
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let mistakes = [
            (
                "[snapshot.a]\nfrom = 'b'\n[snapshot.b]\nfrom = 'a'",
                "line 4: these make a cycle: a is from b is from a",
            ),
            ("[snapshot.a]\n\nrnu = []", "line 3: unknown field `rnu`"),
            ("\n[snapshots.a]", "line 2: unknown field `snapshots`"),
            ("\n[snapshot.Big]", "line 2: a snapshot cannot be named \"Big\""),
            ("[snapshot.a]\nfrom = 'b'\nimage = 'base'", "line 3: give `image` or `from`, not both"),
            ("[sandbox.a]\ntype = 'huge'", "line 2: the types are"),
            ("[sandbox.a]\ncpus = 99", "line 1: a sandbox has 1 to 16 vCPUs"),
            ("[sandbox.a]\nenv = { PYTHON = 3.10 }", "line 2: write this variable's value in quotes"),
        ];
        for (text, expected) in mistakes {
            let error = parse(text).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
