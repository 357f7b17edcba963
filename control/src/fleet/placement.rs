//! Which host has a sandbox or a disk, and which should start one.
//!
//! Placement only orders the hosts, by figures that may be seconds old. Each admits a start by the memory that it
//! really has, and the next is tried if it refuses.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::units::MIB;
use crate::{Caller, Control, Error, Hypervisor, Refusal, Result, Sandbox, ids};

/// How many hosts one start is offered to.
const OFFERS: usize = 5;
/// What a start is taken to cost the host that was chosen, until that next reports.
const EXPECTED_USE: u64 = 128 * MIB;

#[derive(Default)]
pub struct Whereabouts {
    /// The host that answers for it, if any must.
    pub holder: Option<String>,
    /// That host has its machine or unsaved writes, so no other can start it.
    pub is_held: bool,
    /// Where it last ran, and so where its blocks and its console are.
    pub last_host: Option<String>,
}

impl Whereabouts {
    fn of(sandbox: &Sandbox) -> Self {
        let holder = sandbox.host.clone().filter(|_| sandbox.stranded.is_none());
        Self { is_held: holder.is_some() && sandbox.is_held(), holder, last_host: sandbox.last_host.clone() }
    }
}

/// The host with the blocks comes first unless it has far less room than another, and then this one unless it has
/// somewhat less. The rest go by their room, shaken by `luck` so that hosts do not all pick the same.
fn rank(mut rooms: Vec<(String, u64)>, preferred: Option<&str>, own: &str, luck: fn() -> u8) -> Vec<String> {
    let most = rooms.iter().map(|(_, room)| *room).max().unwrap_or(0);
    rooms.sort_by_cached_key(|(id, room)| {
        let has_blocks = Some(id.as_str()) == preferred && *room >= most / 4;
        let is_near = id == own && *room >= most / 4 * 3;
        Reverse((has_blocks, is_near, room / 1024 * (768 + u64::from(luck()))))
    });
    rooms.into_iter().take(OFFERS).map(|(id, _)| id).collect()
}

impl Control {
    /// What starts could use.
    pub(super) fn free_memory(&self) -> u64 {
        if self.launcher.is_none() || self.closing.load(Ordering::SeqCst) {
            return 0;
        }
        self.memory.available().unwrap_or(0).saturating_sub(self.memory_reserve())
    }

    /// The hosts to offer a start to, in order.
    pub fn placement(&self, preferred: Option<&str>) -> Vec<String> {
        let Some(fleet) = &self.fleet else { return vec![self.host.clone()] };
        let (own_room, mut ranked) = (self.free_memory(), Vec::new());
        fleet.hosts.send_if_modified(|hosts| {
            let open =
                hosts.iter().filter(|host| !host.draining && host.hypervisor != Hypervisor::None.name());
            let rooms = open.filter_map(|host| match host.id == self.host {
                true => Some((host.id.clone(), own_room)),
                false => host.is_live().then(|| (host.id.clone(), host.memory_free_bytes)),
            });
            ranked = rank(rooms.collect(), preferred, &self.host, || ids::random::<1>()[0]);
            if let Some(chosen) = hosts.iter_mut().find(|host| Some(&host.id) == ranked.first()) {
                chosen.memory_free_bytes = chosen.memory_free_bytes.saturating_sub(EXPECTED_USE);
            }
            false
        });
        ranked
    }

    /// For a start that every host has refused, each with its reason.
    pub fn fleet_is_full(&self, refusals: &[(String, String)]) -> Error {
        let reasons: Vec<_> = refusals.iter().map(|(host, why)| format!("on {host}, {why}")).collect();
        let reasons = match reasons.is_empty() {
            true => "none that runs sandboxes is up and not draining. See `slipway hosts`".into(),
            false => reasons.join("; "),
        };
        Error::refused(Refusal::Unavailable, "out_of_capacity", format!("no host has room: {reasons}"))
    }

    pub fn holds(&self, sandbox: &str) -> bool {
        self.slot(sandbox).is_some()
    }

    /// A sandbox that this host holds needs no query. One that does not exist is nowhere.
    pub async fn whereabouts(self: &Arc<Self>, id: &str) -> Result<Whereabouts> {
        self.confirm_slot(id).await?;
        if let Some(slot) = self.slot(id) {
            return Ok(slot.read(|held| Whereabouts::of(&held.record)));
        }
        let Some(sandbox) = self.record(id).await? else { return Ok(Whereabouts::default()) };
        if sandbox.host.as_ref() == Some(&self.host) {
            // The news of it is still on its way.
            self.read_again(id).await?;
        }
        Ok(Whereabouts::of(&sandbox))
    }

    /// The host that serves a disk or has its last writes, if that is up.
    pub async fn host_of_disk(&self, caller: &Caller, name: &str) -> Option<String> {
        self.find_disk(caller, name).await.ok()?.host.filter(|host| self.is_up(host))
    }

    /// What a deletion is erasing, whoever asked for it.
    pub async fn target_of_deletion(&self, id: &str) -> Option<String> {
        let find = sqlx::query_scalar("SELECT target FROM deletions WHERE id = $1 AND completed_at IS NULL");
        find.bind(id).fetch_optional(&self.database).await.ok()?
    }

    /// Where clients reach this host's own ports.
    pub(crate) fn fleet_address(&self) -> Option<std::net::IpAddr> {
        self.fleet.as_ref().map(|fleet| fleet.member.address.ip())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_count_for_more_than_nearness_and_neither_for_more_than_room() {
        let ranked = |rooms: [u64; 3], preferred| {
            let rooms = ["own", "b", "c"].map(String::from).into_iter().zip(rooms.map(|room| room << 30));
            rank(rooms.collect(), preferred, "own", || 0).join(" ")
        };
        assert_eq!(ranked([8, 9, 10], None), "own c b");
        assert_eq!(ranked([7, 9, 10], None), "c b own");
        assert_eq!(ranked([8, 3, 10], Some("b")), "b own c");
        assert_eq!(ranked([8, 2, 10], Some("b")), "own c b");
    }
}
