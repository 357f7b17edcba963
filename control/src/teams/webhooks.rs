//! An account's webhooks, and the events that are queued for them: those of the sandboxes that it created.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::AnyConnection;

use super::{Before, Caller};
use crate::database::{Transaction, lock, now};
use crate::{Control, Error, Refusal, Result, Sandbox, Sealed, State, describe, ids};

const MAX_WEBHOOKS: usize = 10;
const MAX_NAME: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
pub enum WebhookEvent {
    #[serde(rename = "sandbox.ready")]
    Ready,
    #[serde(rename = "sandbox.error")]
    Error,
    #[serde(rename = "sandbox.archived")]
    Archived,
    #[serde(rename = "sandbox.hydrated")]
    Hydrated,
    /// Its disk could not be saved.
    #[serde(rename = "sandbox.degraded")]
    Degraded,
    #[serde(rename = "sandbox.recovered")]
    Recovered,
}

impl WebhookEvent {
    pub const ALL: [Self; 6] =
        [Self::Ready, Self::Error, Self::Archived, Self::Hydrated, Self::Degraded, Self::Recovered];

    pub fn name(self) -> String {
        json!(self).as_str().unwrap_or_default().into()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    pub id: String,
    pub name: Option<String>,
    pub url: String,
    pub events: Vec<WebhookEvent>,
    /// Why the latest attempt failed, if it did.
    pub last_error: Option<String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

/// What is left out stays as it is.
pub struct WebhookChange {
    pub name: Option<Option<String>>,
    pub url: Option<String>,
    pub events: Option<Vec<WebhookEvent>>,
}

#[derive(Default)]
pub(super) struct Queued {
    pub(super) any: bool,
    /// It has become ready, and somebody wants to hear when its whole disk is there.
    pub(super) wants_hydrated: bool,
}

fn parse(records: Vec<String>) -> Result<Vec<Webhook>> {
    let mut all =
        records.iter().map(|record| serde_json::from_str(record)).collect::<Result<Vec<Webhook>, _>>()?;
    all.sort_by_key(|webhook| webhook.created_at);
    Ok(all)
}

/// Someone who has left an organization hears no more of its sandboxes.
async fn listeners(database: &mut AnyConnection, sandbox: &Sandbox) -> Result<Vec<Webhook>> {
    let find = "SELECT record FROM webhooks WHERE account = $1 \
                AND ($1 = $2 OR EXISTS (SELECT 1 FROM members WHERE org = $2 AND members.account = $1))";
    parse(
        sqlx::query_scalar(find)
            .bind(&sandbox.sharing.creator)
            .bind(&sandbox.owner)
            .fetch_all(database)
            .await?,
    )
}

/// Says whether anybody wanted it.
async fn queue(
    database: &mut AnyConnection,
    listeners: &[Webhook],
    event: WebhookEvent,
    previous: State,
    sandbox: &Sandbox,
) -> Result<bool> {
    let about = json!({ "id": sandbox.id, "name": sandbox.name });
    let data = match event {
        WebhookEvent::Hydrated => json!({ "sandbox": about }),
        WebhookEvent::Degraded | WebhookEvent::Recovered => {
            json!({ "sandbox": about, "state": sandbox.state, "reason": sandbox.save_error })
        }
        _ => json!({ "sandbox": about, "previousState": previous, "state": sandbox.state }),
    };
    let (id, at, mut any) = (ids::hex::<16>("evt_"), now(), false);
    let body = json!({ "id": id, "type": event, "createdAt": at, "data": data }).to_string();
    for webhook in listeners.iter().filter(|webhook| webhook.events.contains(&event)) {
        let add = "INSERT INTO deliveries (id, webhook, event, body, attempts, due_at) VALUES ($1, $2, $3, $4, 0, $5)";
        let add = sqlx::query(add).bind(&id).bind(&webhook.id).bind(event.name()).bind(&body);
        add.bind(at.as_millisecond()).execute(&mut *database).await?;
        any = true;
    }
    Ok(any)
}

pub(super) async fn queue_events(
    database: &mut AnyConnection,
    before: Before,
    sandbox: &Sandbox,
) -> Result<Queued> {
    let state = match sandbox.state {
        same if same == before.state => None,
        State::Ready => Some(WebhookEvent::Ready),
        State::Error => Some(WebhookEvent::Error),
        State::Archived => Some(WebhookEvent::Archived),
        _ => None,
    };
    let health = match (before.degraded, sandbox.save_error.is_some()) {
        (false, true) => Some(WebhookEvent::Degraded),
        (true, false) => Some(WebhookEvent::Recovered),
        _ => None,
    };
    let mut queued = Queued::default();
    for event in state.into_iter().chain(health) {
        let listeners = listeners(database, sandbox).await?;
        queued.any |= queue(database, &listeners, event, before.state, sandbox).await?;
        queued.wants_hydrated |= event == WebhookEvent::Ready
            && listeners.iter().any(|webhook| webhook.events.contains(&WebhookEvent::Hydrated));
    }
    Ok(queued)
}

async fn webhooks_of(database: &mut AnyConnection, caller: &Caller) -> Result<Vec<Webhook>> {
    let find = sqlx::query_scalar("SELECT record FROM webhooks WHERE account = $1");
    parse(find.bind(&caller.person().id).fetch_all(database).await?)
}

impl Control {
    /// A signing secret, and what is stored of it.
    async fn new_webhook_secret(&self) -> Result<(String, Sealed)> {
        let secret = ids::hex::<32>("whsec_");
        let sealed = self.seal(&secret).await?;
        Ok((secret, sealed))
    }

    /// Hydration is not in the record, so this one event is queued by the host that sees it.
    pub(super) async fn announce_hydrated(self: Arc<Self>, id: String) {
        let Some(slot) = self.slot(&id) else { return };
        tokio::select! {
            biased;
            () = slot.until_record(|record| record.state != State::Ready) => return,
            outcome = slot.hydrated(drop) => if outcome.is_err() { return },
        }
        let announce = async {
            let (sandbox, mut transaction) = (slot.record(), self.database.begin().await?);
            let listeners = listeners(&mut transaction, &sandbox).await?;
            queue(&mut transaction, &listeners, WebhookEvent::Hydrated, sandbox.state, &sandbox).await?;
            Result::<()>::Ok(transaction.commit().await?)
        };
        match announce.await {
            Ok(()) => self.teams.deliveries.notify_one(),
            Err(error) => tracing::error!(sandbox = id, "queueing an event: {}", describe(&error)),
        }
    }

    pub async fn webhooks(&self, caller: &Caller) -> Result<Vec<Webhook>> {
        webhooks_of(&mut *self.database.acquire().await?, caller).await
    }

    pub async fn webhook(&self, caller: &Caller, id: &str) -> Result<Webhook> {
        let found = self.webhooks(caller).await?.into_iter().find(|webhook| webhook.id == id);
        found.ok_or_else(|| Error::not_found("webhook", id))
    }

    /// Applies a change, and checks the result against the account's other webhooks. Gives the transaction
    /// in which to write it.
    async fn amend(
        &self,
        caller: &Caller,
        webhook: &mut Webhook,
        change: WebhookChange,
    ) -> Result<Transaction> {
        if let Some(url) = change.url {
            webhook.url = self.check_webhook_url(&url).await?.into();
        }
        if let Some(mut events) = change.events {
            events.sort();
            events.dedup();
            webhook.events = events;
        }
        webhook.name = change.name.unwrap_or(webhook.name.take());
        webhook.updated_at = now();
        let is_name = |name: &String| {
            (1..=MAX_NAME).contains(&name.chars().count()) && !name.contains(char::is_control)
        };
        if !webhook.name.as_ref().is_none_or(is_name) {
            return Err(Error::invalid(
                "invalid_name",
                format!("a webhook's name has 1 to {MAX_NAME} characters"),
            ));
        }
        if webhook.events.is_empty() {
            return Err(Error::invalid("invalid_webhook_events", "a webhook has at least one event"));
        }
        let mut transaction = self.database.begin().await?;
        lock(&mut transaction, &format!("webhooks {}", caller.person().id)).await?;
        let mut others = webhooks_of(&mut transaction, caller).await?;
        others.retain(|other| other.id != webhook.id);
        if let Some(same) = others.iter().find(|other| other.url == webhook.url) {
            return Err(Error::conflict("webhook_url_taken", format!("{} has that URL already", same.id)));
        }
        if others.len() >= MAX_WEBHOOKS {
            let message = format!("an account has at most {MAX_WEBHOOKS} webhooks");
            return Err(Error::refused(Refusal::Conflict, "limit_reached", message));
        }
        caller.note(&caller.person().id, webhook.id.clone());
        Ok(transaction)
    }

    /// A webhook and its signing secret.
    pub async fn create_webhook(
        &self,
        caller: &Caller,
        name: Option<String>,
        url: String,
        events: Vec<WebhookEvent>,
    ) -> Result<(Webhook, String)> {
        let (at, (secret, sealed)) = (now(), self.new_webhook_secret().await?);
        let mut webhook = Webhook {
            id: ids::hex::<12>("wh_"),
            name,
            url: String::new(),
            events: Vec::new(),
            last_error: None,
            created_at: at,
            updated_at: at,
        };
        let change = WebhookChange { name: None, url: Some(url), events: Some(events) };
        let mut transaction = self.amend(caller, &mut webhook, change).await?;
        let add = sqlx::query("INSERT INTO webhooks (id, account, secret, record) VALUES ($1, $2, $3, $4)");
        let add = add.bind(&webhook.id).bind(&caller.person().id).bind(&*sealed.0);
        add.bind(serde_json::to_string(&webhook)?).execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok((webhook, secret))
    }

    pub async fn update_webhook(&self, caller: &Caller, id: &str, change: WebhookChange) -> Result<Webhook> {
        let mut webhook = self.webhook(caller, id).await?;
        let mut transaction = self.amend(caller, &mut webhook, change).await?;
        let update = sqlx::query("UPDATE webhooks SET record = $2 WHERE id = $1").bind(id);
        update.bind(serde_json::to_string(&webhook)?).execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(webhook)
    }

    /// Attempts from now on, retries included, are signed with the new secret.
    pub async fn rotate_webhook(&self, caller: &Caller, id: &str) -> Result<(Webhook, String)> {
        let (webhook, (secret, sealed)) = (self.webhook(caller, id).await?, self.new_webhook_secret().await?);
        let update = sqlx::query("UPDATE webhooks SET secret = $2 WHERE id = $1").bind(id);
        update.bind(&*sealed.0).execute(&self.database).await?;
        caller.note(&caller.person().id, webhook.id.clone());
        Ok((webhook, secret))
    }

    pub async fn delete_webhook(&self, caller: &Caller, id: &str) -> Result<()> {
        self.webhook(caller, id).await?;
        let mut transaction = self.database.begin().await?;
        for statement in ["DELETE FROM deliveries WHERE webhook = $1", "DELETE FROM webhooks WHERE id = $1"] {
            sqlx::query(statement).bind(id).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        caller.note(&caller.person().id, id.into());
        self.acknowledge(&format!("{id} was deleted")).await
    }
}
