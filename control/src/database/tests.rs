//! Requests that race, from two daemons where there can be two.

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use sqlx::Executor;

use super::*;
use crate::teams::{OwnerKind, Role, Terms};
use crate::testing::{Site, on_both};
use crate::{Caller, Control, Filter, Idempotency, NewSandbox, Paging, Update};

const RACERS: usize = 12;

on_both!(
    a_database_from_a_later_release_is_refused_by_name,
    a_name_is_given_once,
    an_idempotency_key_makes_one_sandbox,
    a_plan_admits_no_more_than_its_limit,
    no_credit_and_no_member_is_lost,
    no_edit_of_an_environment_is_lost,
    the_bucket_has_the_last_of_many_changes,
);

/// Gives how many succeeded. The others have to be refused with one of `codes`.
async fn race<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    pair: &[Arc<Control>; 2],
    codes: &[&str],
    request: impl Fn(Arc<Control>, Caller, usize) -> F,
) -> usize {
    let callers = [pair[0].operator().await, pair[1].operator().await];
    let each = |at: usize| tokio::spawn(request(pair[at % 2].clone(), callers[at % 2].clone(), at));
    let won = |outcome: &Result<T>| match outcome {
        Ok(_) => true,
        Err(Error::Refused { code, .. }) if codes.contains(code) => false,
        Err(error) => panic!("{}", crate::describe(error)),
    };
    join_all((0..RACERS).map(each)).await.into_iter().map(Result::unwrap).filter(won).count()
}

async fn count(control: &Control) -> usize {
    let all = Paging { limit: 100, cursor: None, oldest_first: true };
    control.list(&control.operator().await, &Filter::default(), &all).await.unwrap().items.len()
}

async fn a_database_from_a_later_release_is_refused_by_name(site: Site) {
    let mut config = site.config("");
    config.home = Home::at(&config.home.path().join("odd ?#% name")).unwrap();
    config.home.create().unwrap();
    let pool = open(&config).await.unwrap();
    pool.execute("INSERT INTO migrations (name) VALUES ('from-the-future')").await.unwrap();
    pool.close().await;
    assert_eq!(config.home.database().exists(), site.postgres.is_none());
    let error = open(&config).await.unwrap_err();
    assert!(error.to_string().contains("from-the-future"), "{error}");
}

#[tokio::test]
async fn daemons_that_start_at_once_make_one_schema() {
    let site = Site::new(Dialect::Postgres);
    let configs = [(); 4].map(|()| site.config(""));
    let pools = try_join_all(configs.iter().map(open)).await.unwrap();
    let rows: i64 = sqlx::query_scalar("SELECT COUNT(*) FROM catalog").fetch_one(&pools[0]).await.unwrap();
    assert_eq!(rows, 1);

    // A later start waits for no transaction of a daemon that is running.
    let mut busy = pools[0].begin().await.unwrap();
    busy.execute("DELETE FROM sandboxes").await.unwrap();
    open(&site.config("")).await.unwrap();
    busy.commit().await.unwrap();
}

async fn a_name_is_given_once(site: Site) {
    let pair = site.pair("").await;
    let made = race(&pair, &["name_taken"], async |control, caller, _| {
        let new = NewSandbox { name: Some("one".into()), unique_name: true, ..NewSandbox::default() };
        control.create_elsewhere(&caller, new).await
    });
    assert_eq!(made.await, 1);
    let disks = race(&pair, &["name_taken"], async |control, caller, _| {
        control.create_disk(&caller, "one", 4096).await
    });
    assert_eq!(disks.await, 1);
    // PostgreSQL's text cannot hold this one.
    assert!(matches!(pair[0].find(&pair[0].operator().await, "o\0ne").await, Err(Error::Refused { .. })));
}

async fn an_idempotency_key_makes_one_sandbox(site: Site) {
    let pair = site.pair("").await;
    for made in 1..=2 {
        race(&pair, &["idempotency_in_progress"], async |control, caller, _| {
            let key = Idempotency::new(&caller, b"key", b"request")?;
            let make = |mut wanted: Vec<NewSandbox>| {
                let (control, caller) = (control.clone(), caller.clone());
                async move { Ok(vec![control.create_elsewhere(&caller, wanted.remove(0)).await?]) }
            };
            control.once(&caller, Some(key), vec![NewSandbox::default()], make).await
        })
        .await;
        assert_eq!(count(&pair[0]).await, made);
        pair[0].database.execute("UPDATE idempotency SET created_at = 0").await.unwrap();
    }
}

async fn a_plan_admits_no_more_than_its_limit(site: Site) {
    let pair = site.pair("billing.plans.few = { running = 3 }").await;
    let terms = Terms { plan: Some(Some("few".into())), balance: None, credit: None };
    pair[0].set_terms(&pair[0].operator().await, OwnerKind::Personal, "operator", terms).await.unwrap();
    let made = race(&pair, &["limit_reached"], async |control, caller, _| {
        control.create_elsewhere(&caller, NewSandbox::default()).await
    });
    assert_eq!((made.await, count(&pair[1]).await), (3, 3));
}

async fn no_credit_and_no_member_is_lost(site: Site) {
    let pair = site.pair("billing.plans.free = {}").await;
    let operator = pair[0].operator().await;
    // The first two race to make the wallet, and each has to keep what the other set.
    race(&pair, &[], async |control, caller, at| {
        let (plan, balance) =
            if at == 0 { (None, Some(Some(0.0))) } else { (Some(Some("free".into())), None) };
        control
            .set_terms(&caller, OwnerKind::Personal, "operator", Terms { plan, balance, credit: None })
            .await
    })
    .await;
    race(&pair, &[], async |control, caller, _| {
        let terms = Terms { plan: None, balance: None, credit: Some(1.0) };
        control.set_terms(&caller, OwnerKind::Personal, "operator", terms).await
    })
    .await;
    let standing = pair[0].standing(&operator).await.unwrap();
    assert_eq!((standing.plan.as_deref(), standing.balance_dollars), (Some("free"), Some(RACERS as f64)));

    pair[0].create_account(&operator, "ada", None).await.unwrap();
    pair[0].create_org(&operator, "team", None).await.unwrap();
    race(&pair, &[], async |control, caller, _| {
        control.set_member(&caller, "team", "ada", Some(Role::Member)).await
    })
    .await;
    assert_eq!(pair[1].members(&operator, "team").await.unwrap().len(), 2);
}

async fn no_edit_of_an_environment_is_lost(site: Site) {
    let pair = site.pair("").await;
    race(&pair, &[], async |control, caller, at| {
        let set =
            move |one: &mut crate::Environment| one.contents.set_variable(format!("V{at}"), Some("x".into()));
        control.edit_environment(&caller, None, set).await
    })
    .await;
    let base = pair[0].environment(&pair[0].operator().await, None).await.unwrap();
    assert_eq!((base.contents.variables.len(), base.version as usize), (RACERS, RACERS));
    let made = race(&pair, &["create_failed"], async |control, caller, _| {
        control.create_environment(&caller, "other", false).await
    });
    assert_eq!(made.await, 1);
}

async fn the_bucket_has_the_last_of_many_changes(site: Site) {
    let pair = site.pair("").await;
    let id = pair[0].create_elsewhere(&pair[0].operator().await, NewSandbox::default()).await.unwrap().id;
    let recorded_name = async || {
        let record = pair[0].store.get_record(&format!("sandboxes/{id}")).await.unwrap().unwrap();
        let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
        assert_eq!(record["row"]["name"], record["children"]["labels"][0]["value"], "it is of two instants");
        record["row"]["name"].as_str().unwrap().to_owned()
    };
    let rename = |name: String| Update {
        labels: Some([("name".into(), name.clone())].into()),
        name: Some(name),
        ..Update::default()
    };
    race(&pair, &[], |control, caller, at| {
        let id = id.clone();
        async move {
            control.update(&caller, &id, rename(format!("name-{at}"))).await?;
            control.recorded().await
        }
    })
    .await;
    let operator = pair[0].operator().await;
    assert_eq!(recorded_name().await, pair[0].find(&operator, &id).await.unwrap().name);

    // What a host left unwritten is written before anybody collects.
    pair[1].update(&operator, &id, rename("last".into())).await.unwrap();
    pair[0].clear_for_collection().await.unwrap();
    assert_eq!(recorded_name().await, "last");
}

#[tokio::test]
async fn a_move_that_was_cut_short_is_finished_and_no_other_store_is_overwritten() {
    let site = Site::new(Dialect::Postgres);
    let home_with = async |identity: &str| {
        let config = site.config("");
        let pool = open_sqlite(&config.home.database()).await.unwrap();
        sqlx::query("UPDATE catalog SET identity = $1").bind(identity).execute(&pool).await.unwrap();
        pool.close().await;
        config
    };
    let (config, other) = (home_with("ours").await, home_with("theirs").await);
    assert!(open(&config).await.unwrap_err().to_string().contains("keeps its state in SQLite"));
    config.move_database().await.unwrap();

    let file = config.home.database();
    std::fs::rename(file.with_extension("db.moved"), &file).unwrap();
    assert!(open(&config).await.unwrap_err().to_string().contains("cut short"));
    config.move_database().await.unwrap();
    config.check_database().unwrap();

    assert!(matches!(other.move_database().await, Err(Error::Refused { code: "database_in_use", .. })));
    Config { database: None, ..other }.check_database().unwrap();
    assert_eq!(site.postgres.unwrap().sql("SELECT identity FROM catalog"), "ours");
}
