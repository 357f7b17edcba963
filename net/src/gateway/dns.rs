//! The guests' DNS server: a forwarder that obeys the policy and remembers which name led to which address.
//!
//! A query is built afresh from the guest's question, so nothing but an allowed name leaves the host.

use std::time::Duration;

use tokio::net::UnixStream;
use tokio::time::timeout;

use super::Shared;
use crate::dns::{A, AAAA, INTERNET, NO_ERROR, Query, REFUSED, SERVER_FAILURE, Transport, code};
use crate::dns::{read_message, write_message};
use crate::{GATEWAY, GATEWAY_NAME, Network};

pub(super) const PORT: u16 = 53;
pub(super) const MAX_QUERY: usize = 1024;
const IDLE: Duration = Duration::from_secs(30);

/// None for a message that is not a query.
pub(super) async fn answer(shared: &Shared, message: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let query = Query::parse(message)?;
    let allowed = |domain: &&str| query.class == INTERNET && shared.state.lock().policy.allows_domain(domain);
    let Some(domain) = query.domain.as_deref().filter(allowed) else {
        return Some(query.reply(REFUSED, None));
    };
    let reply = match query.kind {
        A if domain == GATEWAY_NAME => query.reply(NO_ERROR, Some(GATEWAY)),
        _ if domain == GATEWAY_NAME => query.reply(NO_ERROR, None),
        // Guests have no IPv6, and would only try these addresses in vain.
        AAAA => query.reply(NO_ERROR, None),
        _ => forward(&shared.network, &query, transport).await,
    };
    let mut state = shared.state.lock();
    for (address, lifetime) in query.addresses(&reply).unwrap_or_default() {
        state.resolved.insert(address, domain, lifetime);
    }
    Some(reply)
}

async fn forward(network: &Network, query: &Query<'_>, transport: Transport) -> Vec<u8> {
    let mut last = query.reply(SERVER_FAILURE, None);
    for server in network.name_servers().await.unwrap_or_default() {
        match query.ask(network.device(), server, transport).await {
            Ok(reply) if matches!(code(&reply), SERVER_FAILURE | REFUSED) => last = reply,
            Ok(reply) => return reply,
            Err(error) => tracing::debug!(%server, %error, "a name server did not answer"),
        }
    }
    last
}

/// Answers one TCP connection's queries in turn.
pub(super) async fn serve(shared: &Shared, mut stream: UnixStream) -> Option<()> {
    loop {
        let query = timeout(IDLE, read_message(&mut stream, MAX_QUERY)).await.ok()?.ok()?;
        shared.pace().await;
        let _permit = shared.lookups.acquire().await.ok()?;
        let reply = answer(shared, &query, Transport::Tcp).await?;
        timeout(IDLE, write_message(&mut stream, &reply)).await.ok()?.ok()?;
    }
}
