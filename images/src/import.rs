//! Turns a root tar, an OCI layout or the output of `docker save` into a disk.
//!
//! The archive is read into a [`Tree`] whichever it is, and its files then say whether it is a root file
//! system or holds the layers of one. Every layer is checked against its digest.

use std::fs::{self, File};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::archive::decompressed;
use crate::error::{At, Error, bad, shown};
use crate::oci::{self, Config, Manifest};
use crate::progress::Task;
use crate::tree::{Contents, Tree};
use crate::{Builder, Defaults};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Imported {
    /// The size of the disk, a little over that of its files.
    pub bytes: u64,
    pub defaults: Defaults,
}

/// One element of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
}

impl Builder {
    pub(crate) fn import(&self, archive: &Path, disk: &Path, task: &Task) -> Result<Imported, Error> {
        if self.cache.read_only {
            return Err(Error::NotCached("an import".into()));
        }
        let beside = disk.parent().unwrap_or(disk);
        task.step("reading the archive", 0);
        let mut files = Tree::new(beside)?;
        files.apply(decompressed(File::open(archive).at("opening", archive)?)?)?;

        let mut root = Tree::new(beside)?;
        let layers = task.part(10..70);
        // Docker writes both. Its OCI index may name platforms that were not saved.
        let saved =
            files.file("manifest.json").and_then(|file| oci::json::<Vec<Saved>>("manifest", file).ok());
        let defaults = match saved {
            Some(saved) if !saved.is_empty() => merge_saved(&mut files, &saved, &mut root, &layers)?,
            _ if files.file("oci-layout").is_some() => merge_layout(&mut files, &mut root, &layers)?,
            _ => {
                std::mem::swap(&mut root, &mut files);
                oci::plain_defaults()
            }
        };
        drop(files);
        if root.is_empty() {
            return Err(bad("the image has no files"));
        }
        root.make_folder(&defaults.cwd).map_err(|why| bad(format!("the image's WORKDIR: {why}")))?;

        let partial = tempfile::tempdir_in(beside).at("creating a folder in", beside)?;
        let partial_disk = partial.path().join("disk");
        let bytes = self.format(&root, &partial_disk, &task.part(70..100))?;
        fs::rename(partial_disk, disk).at("creating", disk)?;
        Ok(Imported { bytes, defaults })
    }
}

fn merge_saved(files: &mut Tree, saved: &[Saved], root: &mut Tree, task: &Task) -> Result<Defaults, Error> {
    let [Saved { config, layers }] = saved else { return Err(oci::several_images()) };
    oci::check_layer_count(layers.len())?;
    let config: Config = oci::json("configuration", part(files, config)?)?;
    let digests = config.rootfs.diff_ids.clone();
    let defaults = config.defaults()?;
    if digests.len() != layers.len() {
        return Err(bad("the image's manifest and its configuration name different numbers of layers"));
    }
    for (index, (layer, digest)) in layers.iter().zip(digests).enumerate() {
        report(task, index, layers.len());
        digest.verify(decompressed(part(files, layer)?)?, |tar| root.apply(tar))?;
    }
    Ok(defaults)
}

fn merge_layout(files: &mut Tree, root: &mut Tree, task: &Task) -> Result<Defaults, Error> {
    let mut manifest = Manifest::parse(part(files, "index.json")?)?;
    for _ in 0..=oci::MAX_DEPTH {
        match manifest {
            Manifest::Index(next) => {
                manifest =
                    next.digest.verify(part(files, &next.digest.path())?, |json| Manifest::parse(json))?;
            }
            Manifest::Image { config, layers } => {
                let file = part(files, &config.digest.path())?;
                let defaults =
                    config.digest.verify(file, |json| oci::json::<Config>("configuration", json))?;
                let defaults = defaults.defaults()?;
                for (index, layer) in layers.iter().enumerate() {
                    report(task, index, layers.len());
                    let file = part(files, &layer.digest.path())?;
                    layer.digest.verify(file, |blob| root.apply(decompressed(blob)?))?;
                }
                return Ok(defaults);
            }
        }
    }
    Err(oci::too_deep())
}

fn part<'a>(files: &'a mut Tree, path: &str) -> Result<Contents<'a>, Error> {
    files.file(path).ok_or_else(|| bad(format!("the image lacks its part {:?}", shown(path.as_bytes()))))
}

fn report(task: &Task, index: usize, count: usize) {
    task.step(&format!("merging layer {} of {count}", index + 1), (index * 100 / count) as u8);
}
