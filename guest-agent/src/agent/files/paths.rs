//! Makes a caller's path absolute and, if asked, keeps it within the home and `/tmp`.
//!
//! Confinement guards against mistakes. It is no boundary: the same caller can run any command.

use std::fs;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

use super::doing;
use crate::agent::failure::{Context, Result, invalid};
use crate::protocol::{Failure, FailureKind};

const MAX_LINKS: usize = 40;

pub(super) struct Paths<'a> {
    pub(super) home: &'a Path,
    pub(super) confined: bool,
}

impl Paths<'_> {
    /// What `path` leads to, which need not exist yet.
    pub(super) fn target(&self, path: &str) -> Result<PathBuf> {
        self.confine(path, resolve(&self.absolute(path)?)?)
    }

    /// Like [`target`](Self::target), but a link at the end stands for itself.
    pub(super) fn name(&self, path: &str) -> Result<PathBuf> {
        let absolute = self.absolute(path)?;
        match (absolute.parent(), absolute.file_name()) {
            (Some(folder), Some(name)) => self.confine(path, resolve(folder)?.join(name)),
            _ => self.target(path),
        }
    }

    /// Like [`name`](Self::name), but never the root, the home or `/tmp`, which an empty path could mean.
    pub(super) fn removable(&self, path: &str) -> Result<PathBuf> {
        let name = self.name(path)?;
        if name.parent().is_none() || self.roots().any(|root| root == name) {
            return Err(invalid(format!("{} itself cannot be deleted, moved or replaced", name.display())));
        }
        Ok(name)
    }

    fn absolute(&self, path: &str) -> Result<PathBuf> {
        if path.len() >= libc::PATH_MAX as usize || path.contains('\0') {
            return Err(invalid("a path must be under 4096 bytes and hold no NUL byte"));
        }
        Ok(self.home.join(Path::new(path).strip_prefix("~").unwrap_or(Path::new(path))))
    }

    fn roots(&self) -> impl Iterator<Item = PathBuf> {
        [self.home, Path::new("/tmp")].into_iter().filter_map(|root| resolve(root).ok())
    }

    fn confine(&self, asked: &str, resolved: PathBuf) -> Result<PathBuf> {
        if self.confined && !self.roots().any(|root| resolved.starts_with(root)) {
            let message = format!("{asked} is outside {} and /tmp", self.home.display());
            return Err(Failure::new(FailureKind::OutsideConfinement, message));
        }
        Ok(resolved)
    }
}

/// Follows every link, dangling ones too, and takes the parts that do not exist as they are.
fn resolve(path: &Path) -> Result<PathBuf> {
    let mut path = path.to_owned();
    'restart: for _ in 0..MAX_LINKS {
        let (mut resolved, mut parts) = (PathBuf::new(), path.components());
        while let Some(part) = parts.next() {
            match part {
                Component::ParentDir => _ = resolved.pop(),
                Component::Normal(name) => match fs::read_link(resolved.join(name)) {
                    Ok(link) => {
                        path = resolved.join(link).join(parts.as_path());
                        continue 'restart;
                    }
                    Err(_) => resolved.push(name),
                },
                Component::RootDir => resolved.push(part),
                _ => {}
            }
        }
        return Ok(resolved);
    }
    Err(Errno::LOOP).context(doing("resolving", &path))
}
