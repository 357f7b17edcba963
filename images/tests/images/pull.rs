use std::fs;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::{Path, RawQuery};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect};
use axum::routing::get;
use slipway_images::{Credentials, Error, Progress, Pull};
use tokio::net::TcpListener;

use crate::disk::{Disk, images};
use crate::oci::{Image, Registry, digest};

async fn pull(reference: &str, password: Option<&str>, closed: Option<SocketAddr>) -> Result<(), Error> {
    let pull = Pull {
        reference: reference.parse()?,
        credentials: password
            .map(|password| Credentials { username: "user".into(), password: password.into() }),
        permits: Box::new(move |to| Box::pin(async move { to.ip().is_loopback() && Some(to) != closed })),
    };
    let folder = tempfile::tempdir().unwrap();
    let archive = folder.path().join("archive");
    images().pull(pull, &archive, Progress::none()).await?;
    let (disk, defaults) = Disk::import(&fs::read(archive).unwrap()).await?;
    Image::assert_is(&disk, &defaults);
    Ok(())
}

#[track_caller]
fn assert_says(result: Result<(), Error>, reason: &str) {
    let why = result.unwrap_err().to_string();
    assert!(why.contains(reason), "{why:?} should say {reason:?}");
}

#[tokio::test]
async fn an_image_is_pulled_from_a_real_registry_with_credentials() {
    let (registry, image) = (Registry::start(), Image::new("amd64"));
    registry.push(&image).await;
    let name = format!("{}/team/app", registry.address);
    for suffix in [String::new(), ":single".into(), format!(":ignored@{}", digest(&image.index))] {
        pull(&format!("{name}{suffix}"), Some("secret"), None).await.unwrap();
    }
    assert_says(pull(&name, None, None).await, "give credentials");
    assert_says(pull(&name, Some("wrong"), None).await, "check the name and the credentials");
    assert_says(pull(&format!("{name}:other"), Some("secret"), None).await, "404");
    assert_says(pull(&name, Some("secret"), registry.address.parse().ok()).await, "has not opened");
}

/// As the large public registries work: a token service, and blobs on another host.
#[tokio::test]
async fn tokens_and_redirects_are_followed_without_leaking_credentials() {
    let [registry, storage] =
        [TcpListener::bind("127.0.0.1:0").await, TcpListener::bind("127.0.0.1:0").await].map(Result::unwrap);
    let (address, storage_address) = (registry.local_addr().unwrap(), storage.local_addr().unwrap());
    let image: &Image = Box::leak(Box::new(Image::new("amd64")));

    let token = async |RawQuery(query): RawQuery, headers: HeaderMap| {
        assert_eq!(query.unwrap(), "service=test&scope=repository%3Aapp%3Apull");
        assert_eq!(headers["authorization"], "Basic dXNlcjpzZWNyZXQ=");
        r#"{"access_token": "granted"}"#
    };
    let api = move |Path((kind, name)): Path<(String, String)>, headers: HeaderMap| async move {
        if headers.get("authorization").is_none_or(|value| value != "Bearer granted") {
            let challenge = format!(r#"Bearer realm="http://{address}/token",service="test""#);
            (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
        } else if kind == "manifests" {
            image.manifest.clone().into_response()
        } else {
            Redirect::temporary(&format!("http://{storage_address}/{name}")).into_response()
        }
    };
    let blob = move |Path(name): Path<String>, headers: HeaderMap| async move {
        assert!(!headers.contains_key("authorization"));
        image.layers.iter().chain([&image.config]).find(|blob| digest(blob) == name).unwrap().clone()
    };
    let routes = Router::new().route("/token", get(token)).route("/v2/app/{kind}/{name}", get(api));
    tokio::spawn(axum::serve(registry, routes).into_future());
    tokio::spawn(axum::serve(storage, Router::new().route("/{name}", get(blob))).into_future());

    let name = format!("{address}/app");
    pull(&name, Some("secret"), None).await.unwrap();
    assert_says(pull(&name, Some("secret"), Some(storage_address)).await, "has not opened");
    assert_says(
        pull(&format!("{name}@{}", digest(b"")), Some("secret"), None).await,
        "does not have that digest",
    );
}
