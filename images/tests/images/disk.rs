//! A look into the disks that are made.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use slipway_images::{Defaults, Error, Images, Progress, Settings};

use crate::oci::Image;

pub(crate) fn images() -> Images {
    Images::new(slipway_images::default_cache().unwrap(), Settings::default())
}

impl Image {
    pub(crate) fn assert_is(disk: &Disk, defaults: &Defaults) {
        assert_eq!(disk.list("/"), "d kept lib lost+found srv usr was-folder was-link");
        assert_eq!((disk.list("/d"), disk.list("/d/sub")), ("new sub".into(), "early".into()));
        assert_eq!((disk.read("/kept/file"), disk.read("/kept/twin")), ("upper".into(), "lower".into()));
        assert_eq!(disk.read("/usr/lib/library"), "through the link");
        assert_eq!(disk.read("/was-folder"), "a file");
        assert_eq!(disk.list("/srv"), "app");
        let env = vec![("PATH".into(), "/bin".into()), ("A".into(), "b=c".into())];
        assert_eq!(*defaults, Defaults { user: "7:8".into(), cwd: "/srv/app".into(), env });
    }
}

pub(crate) struct Disk {
    pub(crate) path: PathBuf,
    _folder: Option<tempfile::TempDir>,
}

impl Disk {
    pub(crate) fn checked(path: &Path) -> Self {
        let output = e2fsprogs("e2fsck").arg("-fn").arg(path).output().expect("e2fsprogs is needed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        Self { path: path.into(), _folder: None }
    }

    pub(crate) async fn import(archive: &[u8]) -> Result<(Self, Defaults), Error> {
        let folder = tempfile::tempdir().unwrap();
        let (source, path) = (folder.path().join("archive"), folder.path().join("disk"));
        fs::write(&source, archive).unwrap();
        let result = images().import(&source, &path, Progress::none()).await;
        assert_eq!(
            fs::read_dir(&folder).unwrap().count(),
            1 + usize::from(result.is_ok()),
            "files were left"
        );
        let imported = result?;
        assert_eq!(fs::metadata(&path).unwrap().len(), imported.bytes);
        Ok((Self { _folder: Some(folder), ..Self::checked(&path) }, imported.defaults))
    }

    pub(crate) fn ask(&self, request: &str) -> String {
        let output = e2fsprogs("debugfs").args(["-R", request]).arg(&self.path).output().unwrap();
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub(crate) fn read(&self, path: &str) -> String {
        self.ask(&format!("cat {path}"))
    }

    /// Each name's inode, mode, user and group, as `INODE/MODE/UID/GID`.
    fn entries(&self, folder: &str) -> Vec<(String, String)> {
        let listing = self.ask(&format!("ls -p {folder}"));
        let fields = listing.lines().map(|line| line.split('/').collect::<Vec<_>>());
        let fields = fields.filter(|fields| fields.len() > 5 && !["", ".", ".."].contains(&fields[5]));
        fields.map(|fields| (fields[5].to_owned(), fields[1..5].join("/"))).collect()
    }

    pub(crate) fn list(&self, folder: &str) -> String {
        let mut names: Vec<_> = self.entries(folder).into_iter().map(|entry| entry.0).collect();
        names.sort();
        names.join(" ")
    }

    /// The inode, and `MODE/UID/GID`.
    pub(crate) fn stat(&self, path: &str) -> (String, String) {
        let (folder, name) = path.rsplit_once('/').unwrap();
        let entry = self.entries(&format!("{folder}/")).into_iter().find(|entry| entry.0 == name);
        let (inode, rest) = entry.as_ref().unwrap_or_else(|| panic!("no {path}")).1.split_once('/').unwrap();
        (inode.into(), rest.into())
    }
}

pub(crate) fn e2fsprogs(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()));
    command
}
