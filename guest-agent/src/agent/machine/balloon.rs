//! Reporting free pages to the host, which begins only once a sandbox has run for a while.
//!
//! The kernel first reports all the memory that it has never used, in up to sixteen passes, two seconds apart. Saved in
//! a template, that work would be done again by every spare and at every start.

use std::fs;
use std::time::Duration;

use super::boot::set;
use crate::agent::failure::{Context, Result};

const DRIVER: &str = "/sys/bus/virtio/drivers/virtio_balloon";
const DELAY: Duration = Duration::from_secs(5);

/// The names of the devices that were taken from the driver.
pub(super) struct Balloon(Vec<String>);

impl Balloon {
    pub(super) fn hold_back() -> Result<Self> {
        let entries = fs::read_dir(DRIVER).context("finding the balloon")?.flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let balloon = Self(names.filter(|name| name.starts_with("virtio")).collect());
        balloon.tell_driver("unbind").map(|()| balloon)
    }

    /// Returns once it has.
    pub(super) fn begin_soon(&self) -> Result {
        std::thread::sleep(DELAY);
        self.tell_driver("bind")
    }

    fn tell_driver(&self, verb: &str) -> Result {
        self.0.iter().try_for_each(|device| set(&format!("{DRIVER}/{verb}"), device))
    }
}
