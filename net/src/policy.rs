//! What one sandbox may reach. A policy only ever narrows what the operator's [`Settings`](crate::Settings)
//! allow.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    #[default]
    Open,
    Deny,
    Allow(Vec<Rule>),
}

impl Policy {
    fn allows(&self, matches: impl Fn(&Pattern) -> bool) -> bool {
        match self {
            Self::Open => true,
            Self::Deny => false,
            Self::Allow(rules) => rules.iter().any(|rule| matches(&rule.0)),
        }
    }

    /// `domain` is in lower case, with no final dot.
    pub(crate) fn allows_domain(&self, domain: &str) -> bool {
        self.allows(|pattern| match pattern {
            Pattern::Domain(name) => name == domain,
            Pattern::Below(parent) => {
                domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            }
            Pattern::Addresses(_) => false,
        })
    }

    pub(crate) fn allows_address(&self, address: Ipv4Addr) -> bool {
        self.allows(
            |pattern| matches!(pattern, Pattern::Addresses(net) if net.contains(&IpAddr::V4(address))),
        )
    }
}

/// An entry of an allow list: `example.com`, `*.example.com`, an address or a CIDR range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule(Pattern);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Domain(String),
    /// This name, and every name under it at any depth.
    Below(String),
    Addresses(IpNet),
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a domain (example.com), a wildcard (*.example.com), an IP address or a CIDR range")]
pub struct InvalidRule(String);

pub(crate) fn is_label(label: &[u8]) -> bool {
    (1..=63).contains(&label.len()) && label.iter().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(c))
}

/// An address alone is a range of one.
pub(crate) fn parse_net(text: &str) -> Option<IpNet> {
    text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse()).ok().map(|net| net.trunc())
}

impl FromStr for Rule {
    type Err = InvalidRule;

    fn from_str(text: &str) -> Result<Self, InvalidRule> {
        if let Some(net) = parse_net(text) {
            return Ok(Self(Pattern::Addresses(net)));
        }
        let lower = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let parent = lower.strip_prefix("*.");
        let name = parent.unwrap_or(&lower);
        // No top-level domain is a number: that is a mistyped address.
        let numeric = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|c| c.is_ascii_digit()));
        if numeric || name.len() > 253 || !name.split('.').all(|label| is_label(label.as_bytes())) {
            return Err(InvalidRule(text.chars().take(300).collect()));
        }
        Ok(Self(if parent.is_some() { Pattern::Below(name.into()) } else { Pattern::Domain(name.into()) }))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Pattern::Domain(name) => write!(f, "{name}"),
            Pattern::Below(parent) => write!(f, "*.{parent}"),
            Pattern::Addresses(net) if net.prefix_len() == net.max_prefix_len() => {
                write!(f, "{}", net.addr())
            }
            Pattern::Addresses(net) => write!(f, "{net}"),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = InvalidRule;

    fn try_from(text: String) -> Result<Self, InvalidRule> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_on_whole_labels() {
        let rules = ["Example.COM.", "*.example.org"].map(|rule| rule.parse().unwrap());
        let policy = Policy::Allow(rules.to_vec());
        for name in ["example.com", "example.org", "a.example.org", "a.b.example.org"] {
            assert!(policy.allows_domain(name), "{name}");
        }
        for name in ["a.example.com", "notexample.org", "example.com.test", ""] {
            assert!(!policy.allows_domain(name), "{name}");
        }
    }

    #[test]
    fn rules_are_checked_and_normalised() {
        for (text, shown) in
            [("203.0.113.9/24", "203.0.113.0/24"), ("203.0.113.9", "203.0.113.9"), ("*.A.b", "*.a.b")]
        {
            assert_eq!(text.parse::<Rule>().unwrap().to_string(), shown);
        }
        for text in
            ["", "*", "*.", "a.*.b", "a..b", "http://a.b", "a.b:80", "1.2.3", "1.2.3.4/33", "é.fr", "a b"]
        {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
