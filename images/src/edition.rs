//! Editions: a kernel, images and tools as Debian had them on one day, which a home can change to and back from.
//!
//! An edition is a cache of its own in the home, whose fetched entries have fixed names, so that it outlasts
//! upgrades of slipway. One file says which is in use, and replacing that file is the only step that counts. A home
//! with none uses the shared cache. A bundle is an edition's fetched entries, as a tar in zstd.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{At, Error, bad};
use crate::progress::Task;
use crate::{Builder, BuiltIn, Images, Progress, blocking, cache};

const CHOICE: &str = "choice";
const MANIFEST: &str = "manifest";
const BUNDLE_MAGIC: &str = "slipway images";
const CHOICE_MAGIC: &str = "slipway editions";
/// Covers what is in each fetched entry too, such as the trees of the kernel's modules.
const VERSION: u32 = 1;
const LEVEL: i32 = 3;

#[derive(Serialize, Deserialize)]
struct Stamped<T> {
    magic: String,
    version: u32,
    #[serde(flatten)]
    body: T,
}

fn stamp(magic: &str, body: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Stamped { magic: magic.into(), version: VERSION, body }).expect("it is plain data")
}

fn unstamp<T: DeserializeOwned>(magic: &str, bytes: &[u8], file: &Path) -> Result<T, Error> {
    let foreign = || bad(format!("{} is not a file of {magic}", file.display()));
    let found = serde_json::from_slice::<Stamped<serde_json::Value>>(bytes).ok();
    let Stamped { version, body, .. } = found.filter(|found| found.magic == magic).ok_or_else(foreign)?;
    if version != VERSION {
        let file = file.display();
        return Err(bad(format!(
            "{file} has format version {version}, and this slipway reads version {VERSION}"
        )));
    }
    serde_json::from_value(body).map_err(|_| foreign())
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// The same for bundles with the same kernel and images.
    id: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edition {
    /// Of its folder. It is never used twice.
    pub name: String,
    /// The id of the bundle that it came from, if it did.
    bundle: Option<String>,
}

/// `None` stands for the shared cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub current: Option<Edition>,
    pub previous: Option<Edition>,
}

pub enum Source {
    Bundle(PathBuf),
    /// What is not asked for here is fetched when it is first used.
    Debian {
        images: Vec<BuiltIn>,
        emulator: bool,
    },
}

/// The folder of a home's editions. One process at a time may change it.
#[derive(Clone)]
pub struct Editions {
    folder: PathBuf,
    shared: Images,
}

impl Editions {
    pub fn new(folder: PathBuf, shared: Images) -> Self {
        Self { folder, shared }
    }

    pub fn choice(&self) -> Result<Choice, Error> {
        let file = self.folder.join(CHOICE);
        match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Choice::default()),
            bytes => unstamp(CHOICE_MAGIC, &bytes.at("reading", &file)?, &file),
        }
    }

    /// What an edition holds, by its name.
    pub fn images(&self, name: Option<&str>) -> Images {
        Images(self.shared.0.of_edition(name.map(|name| self.folder.join(name))))
    }

    pub fn current(&self) -> Result<Images, Error> {
        Ok(self.images_of(&self.choice()?.current))
    }

    fn images_of(&self, edition: &Option<Edition>) -> Images {
        self.images(edition.as_ref().map(|edition| edition.name.as_str()))
    }

    /// Makes an edition of a bundle, or else of what Debian has now, and chooses it. A failure changes nothing.
    pub async fn update(&self, source: Source, progress: Progress) -> Result<Choice, Error> {
        let before = self.choice()?;
        let id = match &source {
            Source::Bundle(file) => Some(open_bundle(file)?.0.id),
            Source::Debian { .. } => None,
        };
        let holds_it = |edition: &Option<Edition>| {
            id.is_some() && edition.as_ref().is_some_and(|edition| edition.bundle == id)
        };
        if holds_it(&before.current) {
            return Ok(before);
        } else if holds_it(&before.previous) {
            return self.roll_back(progress).await;
        }
        fs::create_dir_all(&self.folder).at("creating", &self.folder)?;
        let mut folder = tempfile::Builder::new();
        let mut folder =
            folder.prefix("").rand_bytes(12).tempdir_in(&self.folder).at("writing in", &self.folder)?;
        let name = folder.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (images, emulator) = match source {
            Source::Debian { images, emulator } => (images, emulator),
            Source::Bundle(file) => {
                let (into, task) = (folder.path().to_owned(), progress.task("the bundle"));
                blocking(move || unpack(&file, &into, &task)).await?;
                (
                    BuiltIn::ALL
                        .into_iter()
                        .filter(|image| folder.path().join(image.name()).exists())
                        .collect(),
                    false,
                )
            }
        };
        let edition = self.images(Some(&name));
        edition.kernel(progress.clone()).await?;
        if emulator {
            edition.emulator(progress.clone()).await?;
        }
        for image in images {
            edition.built_in(image, progress.clone()).await?;
        }
        // From here on the choice may name it. If not, the next update removes it.
        folder.disable_cleanup(true);
        self.choose(Choice { current: Some(Edition { name, bundle: id }), previous: before.current })
    }

    /// Goes back to the edition before the last change. Doing it again undoes it.
    pub async fn roll_back(&self, progress: Progress) -> Result<Choice, Error> {
        let Choice { current, previous } = self.choice()?;
        if current == previous {
            return Err(bad("this home's kernel and images have never been updated"));
        }
        // The shared cache may be empty, and Debian out of reach.
        self.images_of(&previous).kernel(progress).await?;
        self.choose(Choice { current: previous, previous: current })
    }

    fn choose(&self, choice: Choice) -> Result<Choice, Error> {
        replace(&self.folder.join(CHOICE), |file| file.write_all(&stamp(CHOICE_MAGIC, &choice)))?;
        Ok(choice)
    }

    /// Removes every edition but the two that the choice names. No daemon may be using another.
    pub fn prune(&self) -> Result<(), Error> {
        let Choice { current, previous } = self.choice()?;
        let kept: Vec<_> =
            current.into_iter().chain(previous).map(|kept| self.folder.join(kept.name)).collect();
        for entry in fs::read_dir(&self.folder).at("listing", &self.folder)? {
            let path = entry.at("listing", &self.folder)?.path();
            if path.is_dir() && !kept.contains(&path) {
                fs::remove_dir_all(&path).at("removing", &path)?;
            }
        }
        Ok(())
    }
}

impl Images {
    /// Writes the kernel, these images, the formatter and the emulator as a bundle.
    pub async fn bundle(&self, images: &[BuiltIn], file: &Path, progress: Progress) -> Result<(), Error> {
        let (builder, images, file) = (self.0.clone(), images.to_vec(), file.to_owned());
        blocking(move || builder.bundle(&images, &file, &progress)).await
    }
}

impl Builder {
    fn bundle(&self, images: &[BuiltIn], file: &Path, progress: &Progress) -> Result<(), Error> {
        let (kernel, release) = self.kernel_package(&progress.task("the kernel"))?;
        let mut entries = vec![
            ("kernel", kernel),
            ("qemu", self.emulator_tools(&progress.task("the emulated host"))?.0),
            ("e2fsprogs", self.formatter(&progress.task("the formatter"))?.0),
        ];
        let mut identity = release.into_bytes();
        for &image in images {
            let disk = self.built_in_disk(image, &progress.task(format!("image {}", image.name())))?;
            identity.extend(crate::ext4::uuid(&disk).at("reading", &disk)?);
            entries.push((image.name(), disk.with_file_name("")));
        }
        let manifest = stamp(BUNDLE_MAGIC, Manifest { id: cache::fingerprint(&[&identity]) });
        replace(file, |file| {
            let mut compressor = zstd::Encoder::new(file, LEVEL)?;
            compressor.include_checksum(true)?;
            let mut tar = tar::Builder::new(compressor);
            tar.follow_symlinks(false);
            tar.mode(tar::HeaderMode::Deterministic);
            let mut header = tar::Header::new_gnu();
            header.set_size(manifest.len() as u64);
            header.set_mode(0o644);
            tar.append_data(&mut header, MANIFEST, manifest.as_slice())?;
            for (done, (name, folder)) in entries.iter().enumerate() {
                progress
                    .task("the bundle")
                    .step(&format!("adding {name}"), (done * 100 / entries.len()) as u8);
                tar.append_dir_all(name, folder)?;
            }
            tar.into_inner()?.finish().map(drop)
        })
    }
}

/// Writes a file whole and durably, or not at all.
fn replace(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Error> {
    let replace = || {
        let folder = std::path::absolute(path)?.with_file_name("");
        let public = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let mut draft = tempfile::Builder::new().permissions(public).tempfile_in(&folder)?;
        write(draft.as_file_mut())?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        File::open(folder)?.sync_all()
    };
    replace().at("writing", path)
}

/// A bundle's manifest, and the file rewound.
fn open_bundle(path: &Path) -> Result<(Manifest, File), Error> {
    let mut file = File::open(path).at("opening", path)?;
    let mut manifest = Vec::new();
    let mut read_first = || {
        let mut tar = tar::Archive::new(zstd::Decoder::new(&file)?);
        let first = tar.entries()?.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        first.take(1 << 16).read_to_end(&mut manifest)
    };
    // What is no tar in zstd has no manifest either, which the error then says.
    let _ = read_first();
    io::Seek::rewind(&mut file).at("reading", path)?;
    Ok((unstamp(BUNDLE_MAGIC, &manifest, path)?, file))
}

fn unpack(bundle: &Path, into: &Path, task: &Task) -> Result<(), Error> {
    task.step("unpacking", 0);
    let (_, file) = open_bundle(bundle)?;
    let unpack = || {
        let mut tar = tar::Archive::new(zstd::Decoder::new(file)?);
        tar.set_preserve_mtime(false);
        tar.unpack(into)?;
        // The checksum comes after the end of the tar.
        io::copy(&mut tar.into_inner(), &mut io::sink())?;
        cache::sync_tree(into)
    };
    unpack().at("unpacking", bundle)?;
    match into.join("kernel").exists() {
        true => Ok(()),
        false => Err(bad(format!("{} holds no kernel", bundle.display()))),
    }
}
