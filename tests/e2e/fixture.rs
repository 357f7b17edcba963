//! What format version 1 stored, which every later release must read. `scripts/make-fixture` made it, and says what
//! it holds. It is never made again to have this pass.

use std::fs;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};
use slipway_rig::TestBucket;

use crate::assert_contains;
use crate::bucket::storage_on;
use crate::harness::{Host, files_under, text};

const FIXTURE: &[u8] = include_bytes!("../fixtures/format-1.tar.zst");

fn unpack(into: &Path) {
    tar::Archive::new(zstd::Decoder::new(FIXTURE).unwrap()).unpack(into).unwrap();
}

/// Later releases may say more, but not less and nothing else.
fn differences(at: &str, was: &Value, is: &Value) -> Vec<String> {
    match (was, is) {
        (Value::Object(was), Value::Object(is)) => was
            .iter()
            .flat_map(|(name, was)| {
                differences(&format!("{at}.{name}"), was, is.get(name).unwrap_or(&json!("absent")))
            })
            .collect(),
        (Value::Array(was), Value::Array(is)) if was.len() == is.len() => {
            was.iter().zip(is).flat_map(|(was, is)| differences(&format!("{at}[]"), was, is)).collect()
        }
        (Value::Number(was), Value::Number(is)) if was.as_f64() == is.as_f64() => Vec::new(),
        _ if was == is => Vec::new(),
        _ => vec![format!("{at} was {was}, and is {is}")],
    }
}

/// Asks every question of the fixture in `folder`. `source` is `home`, or `bucket` for what a restore gives.
fn check_answers(host: &Host, folder: &Path, source: &str) {
    let answers = fs::read_to_string(folder.join("answers")).unwrap();
    let answers = answers.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let (mut wrong, mut asked) = (Vec::new(), 0);
    for answer in answers.filter(|answer| answer["only"].is_null() || answer["only"] == source) {
        asked += 1;
        let token = fs::read_to_string(folder.join("tokens").join(answer["who"].as_str().unwrap())).unwrap();
        if let Some(path) = answer["path"].as_str() {
            let (client, request) = host.api("GET", path).build_split();
            let mut request = request.unwrap();
            request
                .headers_mut()
                .insert("authorization", format!("Bearer {}", token.trim()).parse().unwrap());
            wrong.extend(differences(
                path,
                &answer["json"],
                &client.execute(request).unwrap().json().unwrap(),
            ));
            continue;
        }
        let args: Vec<&str> = answer["args"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
        let mut command = host.command(&args);
        let output =
            command.args(answer.get("json").map(|_| "--json")).env("SLIPWAY_TOKEN", token).output().unwrap();
        assert!(output.status.success(), "{args:?}: {}\n{}", text(&output.stderr), host.log());
        let (was, is) = match answer.get("json") {
            Some(was) => (was, serde_json::from_slice(&output.stdout).unwrap()),
            None => {
                let file = host.folder.join("out");
                let sum = hex::encode(digest(&SHA256, &fs::read(&file).unwrap()));
                fs::remove_file(file).unwrap();
                (&answer["sha256"], sum.into())
            }
        };
        wrong.extend(differences(&args.join(" "), was, &is));
    }
    // A restore starts the times of keeping again.
    wrong.retain(|line| {
        source == "home" || ![".stoppedAt was", ".updatedAt was"].iter().any(|time| line.contains(time))
    });
    assert!(wrong.is_empty() && asked > 20, "of {asked} answers from the {source}:\n{}", wrong.join("\n"));
    let checked = host.json(&["store", "check"]);
    assert_eq!(json!([checked["problems"], checked["droppedCacheFiles"]]), json!([[], 0]), "{checked}");
}

#[test]
fn a_home_of_format_version_1_opens_whole() {
    let host = Host::storage("");
    unpack(&host.folder);
    assert_contains!(fs::read_to_string(host.folder.join("answers")).unwrap(), "kept-under-the-master-key");
    assert!(!files_under(&host.home.join("store/overlays")).is_empty());
    check_answers(&host, &host.folder, "home");

    // Nothing that it needs is taken for garbage, and the bucket alone has all of it.
    host.ok(&["store", "gc"]);
    host.ok(&["store", "evict"]);
    check_answers(&host, &host.folder, "home");
}

#[test]
fn buckets_of_format_version_1_are_restored_whole() {
    let folder = tempfile::tempdir().unwrap();
    unpack(folder.path());
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let encrypted = TestBucket::new();
    for object in files_under(&folder.path().join("s3")) {
        encrypted.put(&object, fs::read(path(&format!("s3/{object}"))).unwrap());
    }
    let plain =
        Host::with_env("", &[("SLIPWAY_HYPERVISOR", "none"), ("SLIPWAY_BUCKET", &path("home/bucket"))]);
    for host in [plain, storage_on(&encrypted, "")] {
        fs::copy(path("home/config.toml"), host.home.join("config.toml")).unwrap();
        host.ok(&["store", "restore", "--key", &path("home/key")]);
        check_answers(&host, folder.path(), "bucket");
    }
}
