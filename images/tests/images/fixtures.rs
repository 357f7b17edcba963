//! Small tars and images, and a look into the disks made of them.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use slipway_images::{Defaults, Error, Images, Progress, Settings};
use tar::{EntryType, Header};

pub(crate) fn images() -> Images {
    Images::new(slipway_images::default_cache().unwrap(), Settings::default())
}

pub(crate) struct Tar(tar::Builder<Vec<u8>>);

impl Tar {
    pub(crate) fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    pub(crate) fn file(self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, contents.as_ref(), |_| {})
    }

    pub(crate) fn folder(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, &[], |_| {})
    }

    pub(crate) fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.pax("linkpath", target.as_bytes()).entry(kind, path, &[], |_| {})
    }

    pub(crate) fn pax(mut self, key: &str, value: &[u8]) -> Self {
        self.0.append_pax_extensions([(key, value)]).unwrap();
        self
    }

    pub(crate) fn entry(
        self,
        kind: EntryType,
        path: &str,
        contents: &[u8],
        adjust: impl Fn(&mut Header),
    ) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(contents.len() as u64);
        adjust(&mut header);
        let mut this = self.pax("path", path.as_bytes());
        this.0.append_data(&mut header, "short", contents).unwrap();
        this
    }

    pub(crate) fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes)))
}

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";

fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": kind, "digest": digest(bytes), "size": bytes.len()})
}

/// Two layers, of which the second deletes much of the first.
pub(crate) struct Image {
    pub(crate) layers: [Vec<u8>; 2],
    pub(crate) config: Vec<u8>,
    pub(crate) manifest: Vec<u8>,
    pub(crate) index: Vec<u8>,
}

impl Image {
    pub(crate) fn new(architecture: &str) -> Self {
        let lower = Tar::new()
            .file("a", "a")
            .file("d/old", "old")
            .file("d/sub/old", "old")
            .file("kept/file", "lower")
            .link(EntryType::Link, "kept/twin", "kept/file")
            .folder("usr/lib")
            .link(EntryType::Symlink, "lib", "/../usr/lib")
            .link(EntryType::Symlink, "was-link", "kept")
            .file("was-folder/file", "");
        let upper = Tar::new()
            .file(".wh.a", "")
            .file("d/sub/early", "")
            .file("d/.wh..wh..opq", "")
            .file("d/new", "new")
            .file("d/.wh.new", "")
            .file("kept/file", "upper")
            .file("lib/library", "through the link")
            .folder("was-link")
            .file("was-link/.wh..wh..opq", "")
            .file("was-folder", "a file");
        let tars = [lower.bytes(), upper.bytes()];
        let layers = [gzip(&tars[0]), zstd::encode_all(&tars[1][..], 1).unwrap()];
        let config = json!({
            "os": "linux", "architecture": architecture,
            "config": {"User": "7:8", "WorkingDir": "/srv/app", "Env": ["PATH=/bin", "A=b=c"]},
            "rootfs": {"type": "layers", "diff_ids": tars.map(|tar| digest(&tar))},
        });
        let config = config.to_string().into_bytes();
        let manifest = json!({
            "schemaVersion": 2, "mediaType": MANIFEST,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": [
                descriptor("application/vnd.oci.image.layer.v1.tar+gzip", &layers[0]),
                descriptor("application/vnd.oci.image.layer.v1.tar+zstd", &layers[1]),
            ],
        });
        let manifest = manifest.to_string().into_bytes();
        let on = |architecture: &str| {
            let mut entry = descriptor(MANIFEST, &manifest);
            entry["platform"] = json!({"os": "linux", "architecture": architecture});
            entry
        };
        let index =
            json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": [on("s390x"), on(architecture)]});
        Self { layers, config, manifest, index: index.to_string().into_bytes() }
    }

    pub(crate) fn layout(&self) -> Tar {
        let top = json!({"schemaVersion": 2, "manifests": [descriptor(INDEX, &self.index)]});
        let tar = Tar::new().file("./oci-layout", "{}").file("./index.json", top.to_string());
        let blobs = self.layers.iter().chain([&self.config, &self.manifest, &self.index]);
        blobs.fold(tar, |tar, blob| tar.file(&format!("./blobs/{}", digest(blob).replace(':', "/")), blob))
    }

    pub(crate) fn docker_save(&self) -> Tar {
        let manifest = json!([{"Config": "config.json", "Layers": ["one/layer.tar", "two/layer.tar"]}]);
        Tar::new()
            .file("manifest.json", manifest.to_string())
            .file("config.json", &self.config)
            .file("one/layer.tar", &self.layers[0])
            .file("same/layer.tar", &self.layers[1])
            .link(EntryType::Symlink, "two/layer.tar", "../same/layer.tar")
    }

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
