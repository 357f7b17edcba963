//! Brings back the Docker containers that were running when the disk was saved.
//!
//! To Docker a stop looks like a power cut: it restarts only containers whose policy says so, and deletes
//! those run with `--rm`. So before it starts, each container that was running gets a mark, and a unit
//! starts the marked ones and then removes the marks. A second stop in between loses nothing.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::services::write_unit;
use crate::agent::failure::{Context, Result};
use crate::agent::files::{self, doing};

const CONTAINERS: &str = "/var/lib/docker/containers";
const MARK: &str = "slipway-was-running";
const UNIT: &str = "slipway-containers.service";

fn folders() -> impl Iterator<Item = PathBuf> {
    fs::read_dir(CONTAINERS).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(super) fn mark_running() -> Result {
    let is_running = |folder: &PathBuf| {
        fs::read_to_string(folder.join("config.v2.json"))
            .is_ok_and(|config| config.contains(r#""State":{"Running":true"#))
    };
    folders()
        .filter(is_running)
        .try_for_each(|folder| fs::write(folder.join(MARK), "").context(doing("marking", &folder)))
}

pub(super) fn arrange_return() -> Result {
    mark_running()?;
    let (mut marked, mut temporary) = (Vec::new(), Vec::new());
    for folder in folders().filter(|folder| folder.join(MARK).exists()) {
        let id = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            temporary.extend(protect_if_temporary(&folder.join("hostconfig.json"))?.then(|| id.clone()));
            marked.push(id);
        }
    }
    if marked.is_empty() {
        return Ok(());
    }
    let mut unit =
        String::from("[Unit]\nWants=docker.service\nAfter=docker.service\n[Service]\nType=oneshot\n");
    if !temporary.is_empty() {
        unit += &format!("ExecStart=-docker update --restart=no {}\n", temporary.join(" "));
    }
    // Twice, since one that shares another's network fails until that one runs.
    unit += &format!("ExecStart=-sh -c 'docker start {0} || docker start {0}'\n", marked.join(" "));
    unit.extend(marked.iter().map(|id| format!("ExecStart=rm -f {CONTAINERS}/{id}/{MARK}\n")));
    write_unit(UNIT, &unit)?;
    write_unit("multi-user.target.d/slipway-containers.conf", &format!("[Unit]\nWants={UNIT}\n"))
}

/// Docker spares a `--rm` container only if it restarts it, so lends it that policy. Says if it is one.
fn protect_if_temporary(path: &Path) -> Result<bool> {
    let settings = fs::read_to_string(path).unwrap_or_default();
    if !settings.contains(r#""AutoRemove":true"#) {
        return Ok(false);
    }
    let policy = |name| format!(r#""RestartPolicy":{{"Name":"{name}""#);
    let settings = settings.replace(&policy("no"), &policy("always")).replace(&policy(""), &policy("always"));
    files::write(path, None, |file| file.write_all(settings.as_bytes()).context(doing("writing", path)))?;
    Ok(true)
}
