//! SeaweedFS, listening on loopback only. It ends, and its folder goes, when this process does.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use serde_json::json;
use tokio::runtime::Runtime;

pub const BUCKET: &str = "slipway";
pub(crate) const ACCESS_KEY: &str = "test-access-key";
pub(crate) const SECRET_KEY: &str = "test-secret-key";

/// Left to itself it picks an address beyond loopback.
const FLAGS: &str = "server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=127.0.0.1 -s3.port.iceberg=0 \
    -master.telemetry=false -master.electionTimeout=100ms -master.volumeSizeLimitMB=4096 -volume.max=64 \
    -volume.minFreeSpace=0 -volume.preStopSeconds=0 -s3.config=identities.json -dir=. \
    -filer.localSocket=filer.sock -s3.localSocket=s3.sock";

pub struct S3Server {
    pub address: SocketAddr,
    client: AmazonS3,
    runtime: Runtime,
    _keeper: Child,
}

impl S3Server {
    pub(crate) fn start() -> Self {
        let folder = tempfile::Builder::new().prefix("slipway-s3-").tempdir().unwrap().keep();
        let credentials = [json!({ "accessKey": ACCESS_KEY, "secretKey": SECRET_KEY })];
        let identities = json!({ "identities": [
            { "name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"] },
            // For peers that read over plain HTTP.
            { "name": "anonymous", "actions": ["Read"] },
        ]});
        std::fs::write(folder.join("identities.json"), identities.to_string()).unwrap();
        let services = ["s3", "master", "volume", "filer"];
        let flags =
            services.into_iter().flat_map(|name| [format!("-{name}.port"), format!("-{name}.port.grpc")]);
        let ports: Vec<_> = flags.map(|flag| (flag, crate::free_port())).collect();
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, ports[0].1));
        // Its input closes however this process ends.
        let script = r#""$@" >log 2>&1 & cat; kill -9 $!; wait; rm -rf "$PWD""#;
        let keeper = Command::new("setsid")
            .args(["sh", "-c", script, "sh"])
            .arg(crate::tool("weed"))
            .args(FLAGS.split_whitespace())
            .args(ports.iter().map(|(flag, port)| format!("{flag}={port}")))
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("TMPDIR", &folder)
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let client = AmazonS3Builder::new()
            .with_client_options(ClientOptions::new().with_allow_http(true).with_timeout_disabled())
            .with_endpoint(format!("http://{address}"))
            .with_access_key_id(ACCESS_KEY)
            .with_secret_access_key(SECRET_KEY)
            .with_bucket_name(BUCKET)
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .build()
            .unwrap();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        // An administrator's first write makes the bucket.
        let deadline = Instant::now() + Duration::from_secs(120);
        while let Err(error) = runtime.block_on(client.put(&"ready".into(), vec![0; 4096].into())) {
            let log = || std::fs::read_to_string(folder.join("log")).unwrap_or_default();
            assert!(Instant::now() < deadline, "SeaweedFS did not start: {error}\n{}", log());
            std::thread::sleep(Duration::from_millis(100));
        }
        Self { address, client, runtime, _keeper: keeper }
    }

    pub(crate) fn list(&self, folder: &str) -> Vec<(String, u64)> {
        let listed =
            self.client.list(Some(&folder.into())).map_ok(|object| (object.location.into(), object.size));
        let mut listed: Vec<_> = self.runtime.block_on(listed.try_collect()).unwrap();
        listed.sort();
        listed
    }

    pub(crate) fn get(&self, key: &str) -> Vec<u8> {
        self.runtime.block_on(async { self.client.get(&key.into()).await?.bytes().await }).unwrap().into()
    }

    pub(crate) fn put(&self, key: &str, bytes: Vec<u8>) {
        self.runtime.block_on(self.client.put(&key.into(), bytes.into())).unwrap();
    }

    pub(crate) fn delete(&self, key: &str) {
        self.runtime.block_on(self.client.delete(&key.into())).unwrap();
    }
}
