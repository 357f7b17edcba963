//! The kernel and the built-in images that starts get now. Changing them touches no sandbox: a machine keeps the
//! kernel that it booted, and a disk does not depend on its image.

use std::sync::Arc;

use parking_lot::Mutex;
use slipway_images::{Images, Kernel, Progress};
use tokio::sync::OnceCell;

use crate::request::is_word;
use crate::upkeep::Garbage;
use crate::{Caller, Control, Error, Result, Sandbox, State};

pub(crate) struct Edition {
    pub(crate) images: Images,
    kernel: OnceCell<Arc<Kernel>>,
    /// The kernel's release, if it had been fetched when this was chosen.
    release: Option<String>,
}

pub(crate) struct Current(Mutex<Arc<Edition>>);

impl Edition {
    fn new(images: Images) -> Arc<Self> {
        Arc::new(Self { release: images.fetched_release(), kernel: OnceCell::new(), images })
    }
}

impl Current {
    pub(crate) fn new(images: Images) -> Self {
        Self(Mutex::new(Edition::new(images)))
    }
}

impl Sandbox {
    /// The release of the kernel that it runs, or that its saved memory holds.
    pub fn kernel(&self) -> Option<&str> {
        match self.saved_memory() {
            Some(saved) => saved.kernel.as_deref(),
            None if matches!(self.state, State::Ready | State::Archiving) => self.last_kernel(),
            None => None,
        }
    }

    pub(crate) fn last_kernel(&self) -> Option<&str> {
        self.last_start.as_ref()?.kernel.as_deref()
    }
}

impl Control {
    pub(crate) fn edition(&self) -> Arc<Edition> {
        self.edition.0.lock().clone()
    }

    pub(crate) async fn kernel(&self, progress: Progress) -> Result<Arc<Kernel>> {
        let edition = self.edition();
        let get = || async { edition.images.kernel(progress).await.map(Arc::new) };
        Ok(edition.kernel.get_or_try_init(get).await?.clone())
    }

    /// The release of the kernel that a start gets, once there is one.
    pub fn kernel_release(&self) -> Option<String> {
        let edition = self.edition();
        edition.kernel.get().map(|kernel| kernel.release.clone()).or_else(|| edition.release.clone())
    }

    /// Whether a stop and a resume would give it a newer kernel.
    pub fn has_old_kernel(&self, sandbox: &Sandbox) -> bool {
        sandbox.kernel().is_some_and(|own| self.kernel_release().is_some_and(|now| is_older(own, &now)))
    }

    /// Changes to one of the home's editions, or to the shared cache, until the daemon restarts. The name is passed
    /// since a daemon in an emulated host does not see the home's choice change.
    pub async fn use_edition(&self, caller: &Caller, name: Option<&str>) -> Result<()> {
        caller.require_operator()?;
        let is_there = |name: &str| {
            is_word(name, 64, |first| first.is_ascii_alphanumeric(), "")
                && self.config.home.editions().join(name).is_dir()
        };
        if let Some(name) = name.filter(|name| !is_there(name)) {
            return Err(Error::not_found("edition", name));
        }
        let images = self.config.editions().images(name);
        if images.edition() == self.edition().images.edition() {
            return Ok(());
        }
        let stale = self.templates.keep_only_those_of(images.edition());
        *self.edition.0.lock() = Edition::new(images);
        self.origins.clear();
        self.named_uses.clear();
        stale.iter().for_each(|template| self.spares.forget(template.name()));
        self.prune_origins().await?;
        // An image that is still wanted, here or on another host, is adopted again.
        sqlx::query("DELETE FROM origins WHERE host IS NULL AND name LIKE 'image %'")
            .execute(&self.database)
            .await?;
        self.upkeep.expect(Garbage::Aged);
        tracing::info!(edition = name, kernel = self.kernel_release(), "changed the kernel and images");
        Ok(())
    }
}

/// Compares releases such as `6.12.48+deb13-cloud-amd64` by their numbers.
fn is_older(release: &str, than: &str) -> bool {
    let numbers = |release: &str| -> Vec<u64> {
        let version = release.split("-cloud").next().unwrap_or(release);
        version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
    };
    numbers(release) < numbers(than)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_ordered_by_their_numbers() {
        let releases = ["6.12.9+deb13", "6.12.48+deb13", "6.12.48+deb13+1", "6.13.1+deb13"];
        let releases = releases.map(|version| format!("{version}-cloud-amd64"));
        for (at, release) in releases.iter().enumerate() {
            for (other, than) in releases.iter().enumerate() {
                assert_eq!(is_older(release, than), at < other, "{release} and {than}");
            }
        }
    }
}
