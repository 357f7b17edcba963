//! The files that come with an environment or a start.
//!
//! A secret's contents live in `/run`, which is memory. The disk gets a link to them, and a list of those
//! links so that a later start, perhaps of a copy that has no secrets, can remove them.

use std::fs::{self, OpenOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use super::identity::update;
use crate::agent::failure::{Context, Result};
use crate::agent::files::{self, doing};
use crate::agent::users::User;
use crate::protocol::{FailureKind, File};

/// A secret file that is wanted in here needs no link.
const MEMORY: &str = "/run";
pub(super) const FOLDER: &str = "/run/slipway/secrets";
/// Shell lines that export the base environment, for logins that do not come through the agent.
const EXPORTS: &str = "/run/slipway/environment";
const LINKS: &str = "/etc/.slipway-secrets";
/// Holds the id of the sandbox whose given files have been written.
const GIVEN: &str = "/etc/.slipway-files";

/// Tries as the user, so that new folders are the user's, and as root where the user may not write.
fn as_user_or_root(user: &User, work: impl Fn() -> Result) -> Result {
    user.act(&work)
        .or_else(|failure| if failure.kind == FailureKind::PermissionDenied { work() } else { Err(failure) })
}

pub(super) fn write_given_files(sandbox: &str, user: &User, given: &[File]) -> Result {
    if fs::read(GIVEN).is_ok_and(|id| id == sandbox.as_bytes()) {
        return Ok(());
    }
    let write = |File { path, contents, mode }: &File| {
        let path = Path::new(&user.home).join(path);
        let fill = |file: &mut fs::File| file.write_all(contents).context(doing("writing", &path));
        as_user_or_root(user, || files::write(&path, Some(*mode), fill))
    };
    given.iter().try_for_each(write)?;
    update(GIVEN, |_| sandbox.into())
}

/// Makes the secret files exactly `secrets`.
pub(super) fn replace(user: &User, secrets: &[File]) -> Vec<Result> {
    let paths: Vec<_> = secrets.iter().map(|secret| Path::new(&user.home).join(&secret.path)).collect();
    let listed = fs::read_to_string(LINKS).unwrap_or_default();
    if listed.is_empty() && secrets.is_empty() {
        return Vec::new();
    }
    for old in
        listed.split_terminator('\0').map(Path::new).filter(|old| !paths.iter().any(|path| path == old))
    {
        let _ = fs::remove_file(in_memory(old));
        if fs::read_link(old).is_ok_and(|target| target.starts_with(FOLDER)) {
            let _ = fs::remove_file(old);
        }
    }
    let list: String = paths.iter().map(|path| format!("{}\0", path.display())).collect();
    let mut results = if list == listed { Vec::new() } else { vec![update(LINKS, |_| list)] };
    let mut unlinked = Vec::new();
    for (secret, path) in secrets.iter().zip(&paths) {
        if let Some(folder) = path.parent().filter(|folder| folder.starts_with(MEMORY) && !folder.exists()) {
            let give =
                |()| std::os::unix::fs::chown(folder, Some(user.uid.as_raw()), Some(user.gid.as_raw()));
            results.push(fs::create_dir_all(folder).and_then(give).context(doing("making", folder)));
        }
        results.push(write_private(&in_memory(path), user, secret.mode, &secret.contents));
    }
    // One change of user serves all the links that the user may make.
    results.push(user.act(|| {
        unlinked.extend(paths.iter().filter(|path| link(path).is_err()));
        Ok(())
    }));
    results.extend(unlinked.into_iter().map(|path| link(path)));
    results
}

/// Makes and removes what a start with secret files makes, so that the blocks it allocates from are cached.
pub(super) fn rehearse(user: &User) {
    for folder in [user.home.as_str(), "/etc"].map(|parent| Path::new(parent).join(".slipway-rehearsal")) {
        if fs::create_dir(&folder).is_ok() {
            for number in 0..32 {
                let _ = symlink(FOLDER, folder.join(number.to_string()));
            }
            let _ = fs::remove_dir_all(&folder);
        }
    }
}

fn in_memory(path: &Path) -> PathBuf {
    if path.starts_with(MEMORY) {
        return path.into();
    }
    let mut hasher = DefaultHasher::new();
    path.hash(&mut hasher);
    format!("{FOLDER}/{:016x}", hasher.finish()).into()
}

fn link(path: &Path) -> Result {
    let target = in_memory(path);
    if target == path {
        return Ok(());
    }
    let make_room = match symlink(&target, path).map_err(|error| (error.kind(), error)) {
        Ok(()) => return Ok(()),
        Err((ErrorKind::NotFound, _)) => path.parent().map_or(Ok(()), fs::create_dir_all),
        Err((ErrorKind::AlreadyExists, _)) => match fs::read_link(path) {
            Ok(old) if old == target => return Ok(()),
            Ok(old) if old.starts_with(FOLDER) => fs::remove_file(path),
            _ if path.is_dir() => Err(rustix::io::Errno::ISDIR.into()),
            // The user's own file is not ours to delete.
            _ => fs::rename(path, path.with_added_extension("replaced")),
        },
        Err((_, error)) => Err(error),
    };
    make_room.and_then(|()| symlink(&target, path)).context(doing("linking the secret file", path))
}

/// A reader sees the old contents or the new, never a mix.
fn write_private(path: &Path, user: &User, mode: u32, contents: &[u8]) -> Result {
    let create = |path: &Path| {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode & 0o777).open(path)?;
        rustix::fs::fchown(&file, Some(user.uid), Some(user.gid))?;
        file.write_all(contents)
    };
    let written = match create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let draft = path.with_added_extension("new");
            let _ = fs::remove_file(&draft);
            create(&draft).and_then(|()| fs::rename(&draft, path))
        }
        other => other,
    };
    written.context(doing("writing", path))
}

pub(super) fn write_exports(user: &User, variables: &[(String, String)]) -> Result {
    write_private(Path::new(EXPORTS), user, 0o600, exports(variables).as_bytes())
}

fn exports(variables: &[(String, String)]) -> String {
    let is_shell_name = |name: &str| {
        !name.starts_with(|c: char| c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let named = variables.iter().filter(|(name, _)| is_shell_name(name));
    named.map(|(name, value)| format!("export {name}='{}'\n", value.replace('\'', r"'\''"))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_shell_reads_exported_values_as_text() {
        let value = "it's $(echo no) `echo no` \\\n\"two\" lines";
        let lines = super::exports(&[("A;echo no".into(), "x".into()), ("A".into(), value.into())]);
        let shell =
            std::process::Command::new("sh").arg("-c").arg(lines + r#"printf %s "$A""#).output().unwrap();
        assert_eq!(String::from_utf8(shell.stdout).unwrap(), value);
    }
}
