//! What follows from a sandbox's changes of state, on both databases.

use std::time::Duration;

use aws_lc_rs::hmac;
use slipway_blockstore::Root;
use slipway_rig::Receiver;

use super::*;
use crate::testing::{Site, on_both};
use crate::{NewSandbox, StopRequest};

on_both!(
    a_webhook_needs_a_trusted_certificate_and_its_secret_is_sealed,
    an_account_that_keeps_nothing_loses_only_what_it_stopped
);

async fn a_webhook_needs_a_trusted_certificate_and_its_secret_is_sealed(site: Site) {
    let ((trusted, authority), (unknown, _)) = (Receiver::start_tls(200), Receiver::start_tls(200));
    let file = site.folder.path().join("authority.pem");
    std::fs::write(&file, authority).unwrap();
    let open = format!("network.open = ['127.0.0.1:{}', '127.0.0.1:{}']", trusted.port, unknown.port);
    let control = Control::open(site.config(&format!("ca_file = {file:?}\n{open}"))).await.unwrap();
    let caller = control.operator().await;
    let hook = async |receiver: &Receiver| {
        let url = format!("https://localhost:{}/", receiver.port);
        control.create_webhook(&caller, None, url, vec![WebhookEvent::Error]).await.unwrap()
    };
    let ((good, first_secret), (bad, _)) = (hook(&trusted).await, hook(&unknown).await);
    let stored = async || -> String {
        let find = sqlx::query_scalar("SELECT secret FROM webhooks WHERE id = $1");
        find.bind(&good.id).fetch_one(&control.database).await.unwrap()
    };
    assert!(!stored().await.contains(&first_secret));
    let (_, secret) = control.rotate_webhook(&caller, &good.id).await.unwrap();
    assert!(!stored().await.contains(&secret));

    let id = control.create_elsewhere(&caller, NewSandbox::default()).await.unwrap().id;
    control.apply(&id, |sandbox| sandbox.failed("lost".into())).await.unwrap();
    let heard = tokio::task::spawn_blocking(move || trusted.wait_for("sandbox.error", 200)).await.unwrap();
    let signed = format!(
        "{}.{}.{}",
        heard.headers["x-ascii-delivery"], heard.headers["x-ascii-timestamp"], heard.body
    );
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), signed.as_bytes());
    assert_eq!(heard.headers["x-ascii-signature"], format!("v1={}", hex::encode(signature)));
    let is_refused = |error: String| error.contains("certificate");
    while !control.webhook(&caller, &bad.id).await.unwrap().last_error.is_some_and(is_refused) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert!(unknown.heard().is_empty());
}

async fn an_account_that_keeps_nothing_loses_only_what_it_stopped(site: Site) {
    let control = Control::open(site.config("")).await.unwrap();
    let caller = control.operator().await;
    let stopped = async |reason: &str| {
        let id = control.create_elsewhere(&caller, NewSandbox::default()).await.unwrap().id;
        let stop = |sandbox: &mut Sandbox| {
            sandbox.host = None;
            sandbox.request_stop(StopRequest::default(), reason);
        };
        control.apply(&id, stop).await.unwrap()
    };
    let set = async |on: bool, confirmation: &str| {
        let (erases_stopped, confirmation) = (Some(on), Some(confirmation.into()));
        let change =
            DataPolicyChange { erases_stopped, snapshots_off: None, monitoring_off: None, confirmation };
        control.set_data_policy(&caller, change).await.map(|(_, queued)| queued)
    };
    let earlier = stopped("requested").await;
    assert!(matches!(set(true, "yes").await, Err(Error::Refused { code: "confirmation_required", .. })));
    assert_eq!(set(true, "delete archived sandbox data").await.unwrap(), 1);
    let (later, by_the_host) = (stopped("auto-stop").await, stopped("the daemon stopped").await);
    let paused = stopped("paused").await;
    let keep_memory = |sandbox: &mut Sandbox| {
        sandbox.memory = Some(sandbox.memory_with("kept", None, Root::empty(4096).unwrap()));
    };
    assert!(!control.apply(&paused.id, keep_memory).await.unwrap().erase_now);
    let stop = |sandbox: &mut Sandbox| sandbox.request_stop(StopRequest::default(), "requested");
    control.apply(&paused.id, stop).await.unwrap();
    let restarted = stopped("paused").await;
    control.apply(&restarted.id, keep_memory).await.unwrap();
    let for_restart = StopRequest { restart: true, ..StopRequest::default() };
    let restarted = control.stop(&caller, &restarted.id, for_restart).await.unwrap();
    assert_eq!(stopped(wallets::EMPTY).await.due_at, None);
    assert_eq!(set(false, "").await.unwrap(), 0);
    for Sandbox { id, .. } in [earlier, later, paused] {
        while control.find(&caller, &id).await.unwrap().data_expired_at.is_none() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
    for kept in [by_the_host, restarted, stopped("requested").await] {
        assert!(kept.due_at > Some(crate::database::now() + Duration::from_secs(86_400)));
    }
}
