//! Which names a guest has resolved to which addresses. An allowed domain opens these and no others.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

const CAPACITY: usize = 4096;
/// Programs keep addresses for longer than their records say, and records of 20 s are common.
const SHORTEST: Duration = Duration::from_secs(15 * 60);
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// The value is when the entry expires.
#[derive(Debug, Default)]
pub(super) struct Resolved(BTreeMap<(Ipv4Addr, String), Instant>);

impl Resolved {
    pub(super) fn insert(&mut self, address: Ipv4Addr, domain: &str, lifetime: Duration) {
        if self.0.len() >= CAPACITY {
            let mut expiries: Vec<_> = self.0.values().copied().collect();
            let median = *expiries.select_nth_unstable(CAPACITY / 2).1;
            self.0.retain(|_, expiry| *expiry > median);
        }
        self.0.insert((address, domain.into()), Instant::now() + lifetime.clamp(SHORTEST, LONGEST));
    }

    pub(super) fn domains(&self, address: Ipv4Addr) -> impl Iterator<Item = &str> {
        let now = Instant::now();
        let entries = self.0.range((address, String::new())..).take_while(move |(key, _)| key.0 == address);
        entries.filter(move |(_, expiry)| **expiry > now).map(|(key, _)| key.1.as_str())
    }
}
