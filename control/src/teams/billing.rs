//! Prices, plans, and the arithmetic of a wallet. Nothing here does I/O.
//!
//! Money is counted in billionths of a dollar, and time in milliseconds of a sandbox of the default size.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::metering::UNIT_WEIGHT;
use crate::database::timestamp;
use crate::units;

pub(super) const DOLLAR: f64 = 1e9;
pub(super) const HOUR: f64 = 3.6e6;

/// `[billing]` in `config.toml`.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Billing {
    /// Of a sandbox of the default size.
    pub(super) seconds_per_dollar: NonZeroU32,
    pub(super) plans: BTreeMap<String, Plan>,
}

impl Default for Billing {
    fn default() -> Self {
        Self { seconds_per_dollar: const { NonZeroU32::new(100_000).unwrap() }, plans: BTreeMap::new() }
    }
}

/// What each seat costs and adds. A limit that is left out is no limit.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    pub(super) dollars_per_month: f64,
    pub(super) included_hours: f64,
    pub(super) running: Option<u32>,
    pub(super) starts_per_hour: Option<u32>,
    #[serde(deserialize_with = "units::size")]
    pub(super) storage: Option<u64>,
}

pub(super) struct Stretch {
    pub(super) began_at: i64,
    pub(super) ended_at: i64,
    pub(super) weight: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Wallet {
    pub(super) plan: Option<String>,
    /// With none, it never runs out.
    pub(super) balance: Option<i64>,
    /// Everything before this has been paid for.
    pub(super) settled_at: i64,
    /// In the month of `settled_at`. Only a seat that is paid for adds its included time.
    pub(super) seats_paid: u32,
    pub(super) included_used: i64,
}

/// When the UTC month that holds `at` ends.
pub(super) fn month_end(at: i64) -> i64 {
    let next = timestamp(at).to_zoned_datetime(TimeZone::UTC).date().last_of_month().tomorrow();
    next.and_then(|day| day.to_zoned_datetime(TimeZone::UTC))
        .map_or(i64::MAX, |day| day.timestamp().as_millisecond())
}

impl Billing {
    /// A plan that is no longer in the settings costs and includes nothing.
    pub(super) fn plan_of(&self, wallet: &Wallet) -> Plan {
        wallet.plan.as_ref().and_then(|name| self.plans.get(name)).copied().unwrap_or_default()
    }

    pub(super) fn included(&self, wallet: &Wallet) -> i64 {
        (self.plan_of(wallet).included_hours * HOUR * f64::from(wallet.seats_paid)) as i64
    }

    pub(super) fn included_left(&self, wallet: &Wallet) -> i64 {
        self.included(wallet).saturating_sub(wallet.included_used).max(0)
    }

    /// How much more time it pays for, unless there is no end to that.
    pub(super) fn time_left(&self, wallet: &Wallet) -> Option<i64> {
        let bought =
            i128::from(wallet.balance?.max(0)) * i128::from(self.seconds_per_dollar.get()) / 1_000_000;
        Some(self.included_left(wallet).saturating_add(bought.try_into().unwrap_or(i64::MAX)))
    }

    /// Pays for the seats, as far as the balance goes, and for all that ran before `until`.
    pub(super) fn settle(&self, wallet: &mut Wallet, seats: u32, stretches: &[Stretch], until: i64) {
        let price = ((self.plan_of(wallet).dollars_per_month * DOLLAR) as i64).max(0);
        loop {
            while wallet.seats_paid < seats && (price == 0 || wallet.balance.is_none_or(|left| left >= price))
            {
                wallet.seats_paid += 1;
                wallet.balance = wallet.balance.map(|left| left - price);
            }
            if wallet.settled_at >= until {
                return;
            }
            let (from, month_end) = (wallet.settled_at, month_end(wallet.settled_at));
            let to = until.min(month_end);
            let within = |run: &Stretch| (run.ended_at.min(to) - run.began_at.max(from)).max(0) * run.weight;
            let used = stretches.iter().map(within).sum::<i64>() / UNIT_WEIGHT;
            let included = used.min(self.included_left(wallet));
            let cost = i128::from(used - included) * 1_000_000 / i128::from(self.seconds_per_dollar.get());
            wallet.included_used += included;
            wallet.balance =
                wallet.balance.map(|left| left.saturating_sub(cost.try_into().unwrap_or(i64::MAX)));
            wallet.settled_at = to;
            if to == month_end {
                (wallet.seats_paid, wallet.included_used) = (0, 0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> i64 {
        format!("2030-{time}:00Z").parse::<jiff::Timestamp>().unwrap().as_millisecond()
    }

    /// An hour costs a dollar, and a seat five with two hours included.
    fn terms(dollars: i64, from: &str) -> (Billing, Wallet) {
        let settings =
            "seconds_per_dollar = 3600\nplans.team = { dollars_per_month = 5, included_hours = 2 }";
        let (plan, balance) = (Some("team".into()), Some(dollars * DOLLAR as i64));
        (
            toml::from_str(settings).unwrap(),
            Wallet { plan, balance, settled_at: at(from), ..Wallet::default() },
        )
    }

    #[test]
    fn included_time_goes_first_and_comes_back_each_month() {
        let (billing, start) = terms(100, "01-31T20:00");
        let large = [Stretch { began_at: at("01-31T21:00"), ended_at: at("02-01T01:00"), weight: 36 }];
        let (mut at_once, mut in_steps) = (start.clone(), start);
        billing.settle(&mut at_once, 2, &large, at("02-01T05:00"));
        for step in ["01-31T22:30", "02-01T00:00", "02-01T00:00", "01-31T23:00", "02-01T05:00"] {
            billing.settle(&mut in_steps, 2, &large, at(step));
        }
        // Two seats twice, and January's six hours less the four that were included.
        assert_eq!(at_once.balance, Some(78 * DOLLAR as i64));
        assert_eq!(billing.included_left(&at_once), 2 * HOUR as i64);
        assert_eq!(at_once, in_steps);
    }

    #[test]
    fn a_seat_that_is_not_paid_for_adds_no_time() {
        let (billing, mut wallet) = terms(6, "03-01T00:00");
        billing.settle(&mut wallet, 3, &[], at("03-02T00:00"));
        assert_eq!((wallet.seats_paid, billing.time_left(&wallet)), (1, Some(3 * HOUR as i64)));
        let open = [Stretch { began_at: at("03-02T00:00"), ended_at: i64::MAX, weight: UNIT_WEIGHT }];
        billing.settle(&mut wallet, 3, &open, at("03-02T04:00"));
        assert_eq!((wallet.balance, billing.time_left(&wallet)), (Some(-DOLLAR as i64), Some(0)));
    }
}
