//! The images `base` and `minimal`: their recipes, and their way into the cache.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{At, Error};
use crate::progress::Task;
use crate::tree::Tree;
use crate::{Builder, Defaults, debian, ext4};

const COMMON: &str = include_str!("../recipes/common.sh");
const BASE: &str = include_str!("../recipes/base.sh");

/// Manuals and translations are left out. Copyright notices stay.
const SLIM: &str = "--dpkgopt=path-exclude=/usr/share/man/*\npath-include=/usr/share/man/man[1-9]\n\
    path-exclude=/usr/share/info/*\npath-exclude=/usr/share/locale/*\n\
    path-exclude=/usr/share/doc/*\npath-include=/usr/share/doc/*/copyright\nforce-unsafe-io";

const BASE_PACKAGES: &str = "--include=systemd,systemd-sysv,dbus,kmod,sudo,procps,psmisc,less,nano,file,\
    iproute2,iptables,netbase,ca-certificates,curl,wget,openssh-server,openssh-client,rsync,git,jq,unzip,\
    xz-utils,zstd,docker.io,docker-cli,docker-buildx,docker-compose,python3,python3-pip,python3-venv,\
    python-is-python3,nodejs,npm,gcc,g++,libc6-dev,make";

pub(crate) const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum BuiltIn {
    /// Debian with systemd, Docker, SSH, git, Python, Node.js and a C compiler.
    Base,
    /// Debian's essential packages, with no init.
    Minimal,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Built {
    /// Names this build. Another build, even of the same recipe, has another.
    pub id: String,
    /// A block store bundle of the disk.
    pub bundle: PathBuf,
    /// The size of the disk.
    pub bytes: u64,
    pub defaults: Defaults,
}

impl BuiltIn {
    pub const ALL: [Self; 2] = [Self::Base, Self::Minimal];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|image| image.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Base => "base",
            Self::Minimal => "minimal",
        }
    }

    pub fn defaults(self) -> Defaults {
        let path = match self {
            Self::Base => format!("/home/user/.local/bin:{SYSTEM_PATH}"),
            Self::Minimal => SYSTEM_PATH.to_owned(),
        };
        let env = vec![("PATH".into(), path), ("LANG".into(), "C.UTF-8".into())];
        Defaults { user: "user".into(), cwd: "/home/user".into(), env }
    }

    /// mmdebstrap's options, and the scripts that finish the system.
    fn recipe(self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::Base => (&["--variant=minbase", SLIM, BASE_PACKAGES], &[COMMON, BASE]),
            Self::Minimal => (&["--variant=essential", SLIM], &[COMMON]),
        }
    }
}

impl Builder {
    pub(crate) fn built_in_disk(&self, image: BuiltIn, task: &Task) -> Result<PathBuf, Error> {
        let (options, scripts) = image.recipe();
        // The mirror is in the image's apt sources.
        let rest = [debian::SUITE, ext4::OPTIONS, self.settings.mirror.as_deref().unwrap_or_default()];
        let recipe: Vec<_> = options.iter().chain(scripts).chain(&rest).map(|part| part.as_bytes()).collect();
        let entry = self.cache.fetched(image.name(), &recipe, task, |out| {
            let mut tree = Tree::new(out)?;
            debian::install(&self.settings, options, scripts, &task.part(0..85), |tar| tree.apply(tar))?;
            self.format(&tree, &out.join("disk.ext4"), &task.part(85..100)).map(drop)
        })?;
        Ok(entry.join("disk.ext4"))
    }

    pub(crate) fn built_in(&self, image: BuiltIn, task: &Task) -> Result<Built, Error> {
        let disk = self.built_in_disk(image, &task.part(0..90))?;
        let bytes = fs::metadata(&disk).at("examining", &disk)?.len();
        let id = hex::encode(ext4::uuid(&disk).at("reading", &disk)?);
        let name = format!("{}-packed", image.name());
        // A release may change the block store's format.
        let recipe = [id.as_bytes(), env!("CARGO_PKG_VERSION").as_bytes()];
        let entry = self.cache.entry(&name, &recipe, task, |out| {
            task.step("packing", 90);
            slipway_blockstore::Bundle::build(&disk, &out.join("bundle")).map(drop).map_err(Error::Pack)
        })?;
        Ok(Built { id, bundle: entry.join("bundle"), bytes, defaults: image.defaults() })
    }
}
