//! The guest's users, read straight from `/etc/passwd` and `/etc/group`, either of which may be missing.

use std::sync::{Arc, Mutex};

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::failure::{Context, Result};
use super::lock;
use crate::protocol::{Failure, FailureKind};

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";

#[derive(Debug, PartialEq)]
pub(super) struct User {
    pub(super) name: String,
    pub(super) uid: Uid,
    pub(super) gid: Gid,
    pub(super) groups: Vec<Gid>,
    pub(super) home: String,
    pub(super) shell: String,
}

/// Inode, size and change time: enough to notice an edit.
type Stamp = Option<(u64, i64, i64, u64)>;

/// Remembers the last user that was asked for, until either file changes.
#[derive(Default)]
pub(super) struct Users(Mutex<Option<Remembered>>);

struct Remembered {
    name: String,
    stamps: [Stamp; 2],
    user: Arc<User>,
}

impl Users {
    pub(super) fn find(&self, name: &str) -> Result<Arc<User>> {
        let stamp =
            |path| rustix::fs::stat(path).ok().map(|s| (s.st_ino, s.st_size, s.st_ctime, s.st_ctime_nsec));
        let stamps = [PASSWD, GROUP].map(stamp);
        if let Some(last) = lock(&self.0).as_ref().filter(|last| last.name == name && last.stamps == stamps) {
            return Ok(last.user.clone());
        }
        let user = Arc::new(resolve(name, &read(PASSWD), &read(GROUP))?);
        *lock(&self.0) = Some(Remembered { name: name.into(), stamps, user: user.clone() });
        Ok(user)
    }
}

/// Every user's id and name.
pub(super) fn names() -> Vec<(u32, String)> {
    rows(&read(PASSWD)).filter_map(|[name, _, uid]| Some((number(uid)?, name.into()))).collect()
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

fn rows<const N: usize>(table: &str) -> impl Iterator<Item = [&str; N]> {
    table.lines().map(|line| {
        let mut fields = line.split(':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

/// To the kernel the highest id means "leave it as it is", which here would mean root.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// Reads `USER[:GROUP]` as container images mean it: a number needs no entry.
fn resolve(wanted: &str, passwd: &str, group: &str) -> Result<User> {
    let unknown =
        |what, name| Failure::new(FailureKind::UnknownUser, format!("the sandbox has no {what} {name:?}"));
    let (user, wanted_group) = wanted.split_once(':').unwrap_or((wanted, ""));
    let user = if user.is_empty() { "root" } else { user };
    let entry = rows(passwd).find(|&[name, _, uid, ..]: &[&str; 7]| name == user || uid == user);
    let [name, _, uid, gid, _, home, shell] = entry.unwrap_or(match user {
        "root" | "0" => ["root", "", "0", "0", "", "/root", ""],
        _ => [user, "", user, "0", "", "/", ""],
    });
    let uid = number(uid).ok_or_else(|| unknown("user", user))?;
    let gid = match wanted_group {
        "" => gid,
        _ => rows(group).find(|&[name, _, _]| name == wanted_group).map_or(wanted_group, |[_, _, gid]| gid),
    };
    let gid = number(gid).ok_or_else(|| unknown("group", gid))?;
    let memberships =
        rows(group).filter(|[_, _, _, members]| members.split(',').any(|member| member == name));
    let others = memberships.filter_map(|[_, _, id, _]| number(id)).filter(|&id| id != gid);
    Ok(User {
        name: name.into(),
        uid: Uid::from_raw(uid),
        gid: Gid::from_raw(gid),
        groups: [gid].into_iter().chain(others).map(Gid::from_raw).collect(),
        home: if home.starts_with('/') { home } else { "/" }.into(),
        shell: if shell.is_empty() { "/bin/sh" } else { shell }.into(),
    })
}

impl User {
    /// Runs `work` with this user's permissions, on this thread alone.
    pub(super) fn act<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (uid, gid) = (geteuid(), getegid());
        if (uid, gid) == (self.uid, self.gid) {
            return work();
        }
        let _restore = Restore(uid, gid, getgroups().context("reading the agent's groups")?);
        set_thread_groups(&self.groups)
            .and_then(|()| set_thread_res_gid(None, self.gid, None))
            .and_then(|()| set_thread_res_uid(None, self.uid, None))
            .context(format_args!("acting as {}", self.name))?;
        work()
    }
}

struct Restore(Uid, Gid, Vec<Gid>);

impl Drop for Restore {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, self.0, None)
            .and_then(|()| set_thread_res_gid(None, self.1, None))
            .and_then(|()| set_thread_groups(&self.2));
        super::failure::log(restored.context("returning to the agent's own user"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "root:x:0:0::/root:/bin/bash\nbroken\nuser:x:1000:1000::/home/user:/bin/bash\n";
    const GROUP: &str = "user:x:1000:\ndocker:x:102:other,user\nusers:x:100:username\n";

    fn ids(wanted: &str, passwd: &str) -> Option<(u32, Vec<u32>, String)> {
        let user = resolve(wanted, passwd, GROUP).ok()?;
        Some((user.uid.as_raw(), user.groups.iter().map(|gid| gid.as_raw()).collect(), user.home))
    }

    #[test]
    fn names_numbers_and_groups_resolve() {
        assert_eq!(ids("user", PASSWD), Some((1000, vec![1000, 102], "/home/user".into())));
        assert_eq!(ids("1000", PASSWD), ids("user", PASSWD));
        assert_eq!(ids("user:docker", PASSWD), Some((1000, vec![102], "/home/user".into())));
        assert_eq!(ids("65532:65532", ""), Some((65532, vec![65532], "/".into())));
        assert_eq!(ids("root", ""), Some((0, vec![0], "/root".into())));
    }

    #[test]
    fn what_names_nobody_is_refused() {
        for wanted in ["nobody", "broken", "user:wheel", "4294967295", "-1", "user:4294967295"] {
            assert_eq!(ids(wanted, PASSWD), None, "{wanted}");
        }
    }
}
