//! What has to be done to make a recipe so, and why. Nothing here does I/O.
//!
//! There is no state file. Whatever a recipe makes carries labels: whose it is, and a digest of each thing that it
//! was made from.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use slipway_api::wire::{Image, Named, Pairs, Sandbox};
use slipway_control::{DEFAULT_IMAGE, ids};

use super::file::{Name, Recipe, SandboxEntry, SnapshotEntry};
use crate::Result;

pub(super) const PROJECT: &str = "slipway.recipe";
/// On a declared sandbox: its entry, whatever it has been renamed to.
pub(super) const ENTRY: &str = "slipway.entry";
/// On a cached step, and on the sandbox of a build: the snapshot that it is for.
pub(super) const STEP_OF: &str = "slipway.step-of";

/// What exists before anything is done.
pub(super) struct World {
    pub(super) named: HashMap<String, Named>,
    /// This recipe's, oldest first, and any others that have a name which it declares.
    pub(super) sandboxes: Vec<Sandbox>,
    pub(super) images: Vec<Image>,
}

/// What something starts from.
pub(super) enum Base<'a> {
    Image(&'a Image),
    Code(&'a str),
    Named { name: &'a str, snapshot: Option<&'a str> },
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase", tag = "action")]
pub(super) enum Work<'a> {
    Keep,
    Build {
        #[serde(skip)]
        entry: &'a SnapshotEntry,
    },
    Create {
        #[serde(skip)]
        entry: &'a SandboxEntry,
    },
    Replace {
        #[serde(skip)]
        entry: &'a SandboxEntry,
        id: String,
    },
    /// Stops it and resumes it with other settings.
    Restart {
        #[serde(skip)]
        entry: &'a SandboxEntry,
        id: String,
    },
    Delete {
        id: String,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Snapshot,
    Sandbox,
}

#[derive(Serialize)]
pub(super) struct Step<'a> {
    pub(super) kind: Kind,
    pub(super) name: String,
    #[serde(flatten)]
    pub(super) work: Work<'a>,
    pub(super) reason: String,
}

impl Step<'_> {
    pub(super) fn subject(&self) -> String {
        format!("{} {}", if self.kind == Kind::Snapshot { "snapshot" } else { "sandbox" }, self.name)
    }

    pub(super) fn erases(&self) -> bool {
        matches!(self.work, Work::Replace { .. } | Work::Delete { .. })
    }

    pub(super) fn row(&self) -> [String; 3] {
        let verb = match self.work {
            Work::Keep => "keep",
            Work::Build { .. } => "build",
            Work::Create { .. } => "create",
            Work::Replace { .. } => "replace",
            Work::Restart { .. } => "restart",
            Work::Delete { .. } => "delete",
        };
        [verb.into(), self.subject(), self.reason.clone()]
    }
}

fn short_digest(text: &str) -> String {
    ids::digest(text)[..32].into()
}

fn label(key: &str) -> String {
    format!("slipway.{key}")
}

/// The keys whose digests differ between two sets of labels, as a reason.
fn changed(keys: &[&str], was: &Pairs, is: &Pairs) -> Option<String> {
    let differs = |key: &&&str| was.get(&label(key)) != is.get(&label(key));
    let keys: Vec<String> = keys.iter().filter(differs).map(|key| format!("`{key}`")).collect();
    (!keys.is_empty()).then(|| format!("{} changed", keys.join(" and ")))
}

impl Base<'_> {
    fn labels(&self) -> [(&'static str, String); 3] {
        let (image, from, parent) = match *self {
            Self::Image(image) => (image.name.as_str(), "", image.created_at.map(|at| at.to_string())),
            Self::Code(code) => ("", code, None),
            Self::Named { name, snapshot } => ("", name, snapshot.map(String::from)),
        };
        [("image", image.into()), ("from", from.into()), ("parent", parent.unwrap_or_default())]
    }

    /// What to give a create. A snapshot's id, so that what is used is what the labels say.
    pub(super) fn source(&self) -> (Option<String>, Option<String>) {
        match *self {
            Self::Image(image) => (Some(image.name.clone()), None),
            Self::Code(code) => (None, Some(code.into())),
            Self::Named { name, snapshot } => (None, Some(snapshot.unwrap_or(name).into())),
        }
    }

    fn name(&self) -> &str {
        if let Self::Named { name, .. } = self { name } else { "its image" }
    }
}

impl Recipe {
    pub(super) fn owns(&self, labels: &Pairs) -> bool {
        labels.get(PROJECT) == Some(&self.project)
    }

    fn declares(&self, name: &str) -> bool {
        self.snapshots.iter().any(|(declared, _)| declared.get_ref() == name)
    }

    pub(super) fn base<'a>(
        &self,
        world: &'a World,
        image: &'a Option<Name>,
        from: &'a Option<Name>,
    ) -> Result<Base<'a>> {
        let find_image = |name: &str| world.images.iter().find(|known| known.name == name).map(Base::Image);
        let Some(from) = from else {
            let name = image.clone().unwrap_or_else(|| Name::new(0..0, DEFAULT_IMAGE.into()));
            let unknown = || {
                self.error(&name, format!("there is no image {:?}: see `slipway image ls`", name.get_ref()))
            };
            return find_image(name.get_ref()).ok_or_else(unknown);
        };
        let (name, existing) = (from.get_ref().as_str(), world.named.get(from.get_ref()));
        let snapshot = existing.and_then(|named| named.snapshot_id.as_deref());
        // One that this file made and no longer declares is about to be deleted.
        if self.declares(name)
            || (snapshot.is_some() && existing.is_some_and(|named| !self.owns(&named.labels)))
        {
            Ok(Base::Named { name, snapshot })
        } else if name.starts_with("bsh_") {
            Ok(Base::Code(name))
        } else if let Some(image) = find_image(name) {
            Ok(image)
        } else {
            Err(self.error(
                from,
                format!("{name:?} is not a snapshot in this file, a named snapshot or an image"),
            ))
        }
    }

    fn labels(&self, parts: impl IntoIterator<Item = (&'static str, String)>) -> Pairs {
        let digests = parts.into_iter().map(|(key, text)| (label(key), short_digest(&text)));
        digests.chain([(PROJECT.into(), self.project.clone())]).collect()
    }

    pub(super) fn snapshot_labels(&self, entry: &SnapshotEntry, base: &Base) -> Pairs {
        let run = ("run", serde_json::json!(entry.run).to_string());
        self.labels(base.labels().into_iter().chain(entry.settings()).chain([run]))
    }

    pub(super) fn sandbox_labels(&self, name: &str, entry: &SandboxEntry, base: &Base) -> Pairs {
        let mut labels = self.labels(base.labels().into_iter().chain(entry.settings()));
        labels.insert(ENTRY.into(), short_digest(name));
        labels
    }

    /// The name under which the disk after each command is cached. It depends on all that came before.
    pub(super) fn step_names(&self, name: &str, entry: &SnapshotEntry, base: &Base) -> Vec<String> {
        let start = serde_json::json!([name, self.labels(base.labels().into_iter().chain(entry.settings()))]);
        let next = |before: &mut String, command: &String| {
            *before = format!("step-{}", short_digest(&format!("{before}\n{command}")));
            Some(before.clone())
        };
        entry.run.iter().scan(start.to_string(), next).collect()
    }

    pub(super) fn plan<'a>(&'a self, world: &World, rebuild: bool) -> Result<Vec<Step<'a>>> {
        let (mut steps, mut rebuilt) = (Vec::new(), HashSet::new());
        for (name, entry) in &self.snapshots {
            let reason = self.why_build(world, name, entry, &rebuilt, rebuild)?;
            rebuilt.extend(reason.as_ref().map(|_| name.get_ref().as_str()));
            let work = if reason.is_some() { Work::Build { entry } } else { Work::Keep };
            let reason = reason.unwrap_or("it is up to date".into());
            steps.push(Step { kind: Kind::Snapshot, name: name.get_ref().clone(), work, reason });
        }
        let mut kept = HashSet::new();
        for (name, entry) in &self.sandboxes {
            let digest = short_digest(name.get_ref());
            let is_it =
                |sandbox: &&Sandbox| self.owns(&sandbox.labels) && sandbox.labels.get(ENTRY) == Some(&digest);
            // An apply that was cut short can leave two. The older has the data.
            let existing = world.sandboxes.iter().find(is_it);
            kept.extend(existing.map(|sandbox| sandbox.id.as_str()));
            let (work, reason) = self.plan_sandbox(world, name, entry, existing, &rebuilt)?;
            steps.push(Step { kind: Kind::Sandbox, name: name.get_ref().clone(), work, reason });
        }
        let mut gone = self.deletions(world, "it is not in the file");
        gone.retain(|step| match (&step.work, step.kind) {
            (Work::Delete { id }, Kind::Sandbox) => !kept.contains(id.as_str()),
            _ => !self.declares(&step.name),
        });
        Ok(steps.into_iter().chain(gone).collect())
    }

    /// The deletion of all that this file made, but for cached steps and the sandboxes of builds.
    pub(super) fn deletions(&self, world: &World, reason: &str) -> Vec<Step<'static>> {
        let made = |labels: &Pairs| self.owns(labels) && !labels.contains_key(STEP_OF);
        let sandboxes = world.sandboxes.iter().filter(|sandbox| made(&sandbox.labels));
        let mut snapshots: Vec<&Named> = world.named.values().filter(|named| made(&named.labels)).collect();
        snapshots.sort_by_key(|named| &named.name);
        let all = (sandboxes.map(|sandbox| (Kind::Sandbox, &sandbox.name, &sandbox.id)))
            .chain(snapshots.into_iter().map(|named| (Kind::Snapshot, &named.name, &named.name)));
        let step = |(kind, name, id): (Kind, &String, &String)| Step {
            kind,
            name: name.clone(),
            work: Work::Delete { id: id.clone() },
            reason: reason.into(),
        };
        all.map(step).collect()
    }

    fn why_build(
        &self,
        world: &World,
        name: &Name,
        entry: &SnapshotEntry,
        rebuilt: &HashSet<&str>,
        forced: bool,
    ) -> Result<Option<String>> {
        let (base, existing) =
            (self.base(world, &entry.image, &entry.from)?, world.named.get(name.get_ref()));
        if existing.is_some_and(|named| !self.owns(&named.labels)) {
            return Err(self.taken(name, "snapshot"));
        }
        let (parent, wanted) = (base.name(), self.snapshot_labels(entry, &base));
        let was = existing.filter(|named| named.snapshot_id.is_some()).map(|named| &named.labels);
        let own_change = |was| changed(&["image", "from", "type", "cwd", "env", "run"], was, &wanted);
        let reason = match was {
            _ if forced => return Ok(Some("--rebuild was given".into())),
            Some(was) if rebuilt.contains(parent) => {
                return Ok(own_change(was).or(Some(format!("{parent} is rebuilt"))));
            }
            None if rebuilt.contains(parent) => return Ok(Some("it does not exist".into())),
            None => Some("it does not exist".into()),
            Some(was) => own_change(was)
                .or(changed(&["parent"], was, &wanted).map(|_| format!("{parent} was rebuilt"))),
        };
        let cached = world.cached(&self.step_names(name.get_ref(), entry, &base));
        Ok(reason.map(|reason| match cached {
            0 => reason,
            _ => format!("{reason}; {cached} of {} commands cached", entry.run.len()),
        }))
    }

    fn plan_sandbox<'a>(
        &self,
        world: &World,
        name: &Name,
        entry: &'a SandboxEntry,
        existing: Option<&Sandbox>,
        rebuilt: &HashSet<&str>,
    ) -> Result<(Work<'a>, String)> {
        let base = self.base(world, &entry.image, &entry.snapshot)?;
        let Some(existing) = existing else {
            let foreign = |sandbox: &Sandbox| sandbox.name == *name.get_ref() && !self.owns(&sandbox.labels);
            return match world.sandboxes.iter().any(foreign) {
                true => Err(self.taken(name, "sandbox")),
                false => Ok((Work::Create { entry }, "it does not exist".into())),
            };
        };
        let (parent, id) = (base.name(), existing.id.clone());
        let wanted = self.sandbox_labels(name.get_ref(), entry, &base);
        let differs = |keys| changed(keys, &existing.labels, &wanted);
        let replaced = (differs(&["image", "from"]).map(|_| "it starts from something else now".into()))
            .or(rebuilt.contains(parent).then(|| format!("{parent} is rebuilt")))
            .or(differs(&["parent"]).map(|_| format!("{parent} was rebuilt")))
            .or(existing.data_expired_at.map(|_| "its disk has expired".into()));
        Ok(match (replaced, differs(&["type", "env", "ttl"])) {
            (Some(reason), _) => (Work::Replace { entry, id }, reason),
            (None, Some(reason)) => (Work::Restart { entry, id }, reason),
            (None, None) => (Work::Keep, format!("it is up to date, and {}", existing.state.label())),
        })
    }

    fn taken(&self, name: &Name, kind: &str) -> crate::Error {
        self.error(
            name,
            format!(
                "there is a {kind} {} that this file did not make: remove it, or use another name",
                name.get_ref()
            ),
        )
    }
}

impl World {
    /// How many commands need not run, since the disk after the last of them is there.
    pub(super) fn cached(&self, steps: &[String]) -> usize {
        let is_there = |step: &String| self.named.get(step).is_some_and(|named| named.snapshot_id.is_some());
        steps.iter().rposition(is_there).map_or(0, |at| at + 1)
    }
}
