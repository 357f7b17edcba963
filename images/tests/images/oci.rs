//! Small tars and images, and a real registry to hold them. The end-to-end tests use these too.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tar::{EntryType, Header};

/// A program that `scripts/install-prerequisites` unpacks without installing it.
pub(crate) fn tool(name: &str) -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let places = ["target/tools/usr/bin", "target/tools/bin", "../target/tools/usr/bin", "/usr/bin"];
    let found = places.into_iter().map(|place| package.join(place).join(name)).find(|file| file.exists());
    found.unwrap_or_else(|| panic!("{name} is needed: run scripts/install-prerequisites test"))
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

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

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
        Self::on(Tar::new(), architecture)
    }

    /// With more files in its first layer.
    pub(crate) fn on(files: Tar, architecture: &str) -> Self {
        let lower = files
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
}

/// The password is `secret`.
const HTPASSWD: &str = "user:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n";

pub(crate) struct Registry {
    process: Child,
    pub(crate) address: String,
    _folder: tempfile::TempDir,
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

impl Registry {
    pub(crate) fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let config = "{version: 0.1, storage: {filesystem: {rootdirectory: data}}, http: {addr: '127.0.0.1:0'}, \
            auth: {htpasswd: {realm: test, path: htpasswd}}}";
        fs::write(folder.path().join("config.yml"), config).unwrap();
        fs::write(folder.path().join("htpasswd"), HTPASSWD).unwrap();
        let mut command = Command::new(tool("docker-registry"));
        command.args(["serve", "config.yml"]).current_dir(&folder);
        let process = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut process = process.expect("starting the registry");
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address =
            log.find_map(|line| Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned()));
        std::thread::spawn(|| log.count());
        Self { process, address: address.expect("the registry did not start"), _folder: folder }
    }

    pub(crate) async fn push(&self, image: &Image) {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let send = async |request: reqwest::RequestBuilder| {
            request.basic_auth("user", Some("secret")).send().await.unwrap().error_for_status().unwrap()
        };
        let repository = format!("http://{}/v2/team/app", self.address);
        for blob in image.layers.iter().chain([&image.config]) {
            let upload = send(client.post(format!("{repository}/blobs/uploads/"))).await;
            let location = upload.headers()["location"].to_str().unwrap();
            send(client.put(format!("{location}&digest={}", digest(blob))).body(blob.clone())).await;
        }
        for (name, kind, body) in [("single", MANIFEST, &image.manifest), ("latest", INDEX, &image.index)] {
            let request = client.put(format!("{repository}/manifests/{name}")).header("content-type", kind);
            send(request.body(body.clone())).await;
        }
    }
}
