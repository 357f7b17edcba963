//! The operator's name servers, for image builds, pulls and the bucket.

use std::sync::Arc;

use object_store::client::{DnsFuture, DnsResolver};
use slipway_net::Resolver;

use crate::Config;

#[derive(Debug)]
struct ForBucket(Resolver);

impl DnsResolver for ForBucket {
    fn resolve(&self, host: &str) -> DnsFuture {
        let (resolver, host) = (self.0.clone(), host.to_owned());
        Box::pin(async move { Ok(resolver.look_up(&host).await?) })
    }
}

impl Config {
    pub(crate) fn resolver(&self) -> Resolver {
        Resolver { servers: self.settings.network.dns.clone(), device: slipway_emulated_host::uplink() }
    }

    /// None leaves it to the client's own, which spreads connections over a name's addresses.
    pub(crate) fn bucket_resolver(&self) -> Option<Arc<dyn DnsResolver>> {
        (!self.settings.network.dns.is_empty()).then(|| Arc::new(ForBucket(self.resolver())) as _)
    }
}
