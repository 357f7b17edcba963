//! Which addresses anybody may reach, whatever a sandbox's policy says. Nothing here touches the network.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::policy::parse_net;

/// What it takes to reach an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Public,
    /// An open range that holds it.
    Private,
    /// An entry for this very address: the host and metadata services are never opened in passing.
    Guarded,
    Never,
}

/// From IANA's registries of special-purpose addresses. The first match counts.
const CLASSES: &[(Class, &str)] = &[
    // "This host", the guests' own range, multicast and broadcast.
    (Class::Never, "0.0.0.0/8 198.19.0.0/16 224.0.0.0/4 255.255.255.255 :: ff00::/8"),
    // Loopback and link-local, then the metadata services that lie elsewhere.
    (Class::Guarded, "127.0.0.0/8 169.254.0.0/16 ::1 fe80::/10"),
    (Class::Guarded, "100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::/32 fd20:ce::254"),
    (Class::Private, "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 240.0.0.0/4"),
    (Class::Private, "192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24"),
    (Class::Private, "2001::/23 2001:db8::/32 2002::/16 3fff::/20"),
    (Class::Public, "0.0.0.0/0 2000::/3"),
];

pub(crate) fn classify(address: IpAddr, host: &[IpAddr]) -> Class {
    static TABLE: LazyLock<Vec<(Class, IpNet)>> = LazyLock::new(|| {
        let parse = |class, net| (class, parse_net(net).expect("the table holds only ranges"));
        CLASSES.iter().flat_map(|&(class, nets)| nets.split(' ').map(move |net| parse(class, net))).collect()
    });
    match TABLE.iter().find(|(_, net)| net.contains(&address)).map_or(Class::Private, |&(class, _)| class) {
        Class::Public | Class::Private if host.contains(&address) => Class::Guarded,
        class => class,
    }
}

/// Addresses with all their ports or one: `10.1.0.0/16`, `10.1.0.0/16:5432`, `127.0.0.1:8080`, `[fd00::1]:80`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Range {
    net: IpNet,
    port: Option<u16>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an IP address or a CIDR range, with or without a :PORT")]
pub struct InvalidRange(String);

impl Range {
    pub(crate) fn contains(&self, to: SocketAddr) -> bool {
        self.net.contains(&to.ip()) && self.port.is_none_or(|port| port == to.port())
    }

    /// Whether, as an open range, this opens `to`.
    pub(crate) fn opens(&self, to: SocketAddr, class: Class) -> bool {
        let exact = self.net.prefix_len() == self.net.max_prefix_len();
        self.contains(to) && class != Class::Never && (class != Class::Guarded || exact)
    }
}

impl FromStr for Range {
    type Err = InvalidRange;

    fn from_str(text: &str) -> Result<Self, InvalidRange> {
        let with_port = || {
            let (net, port) = text.rsplit_once(':')?;
            Some(Self { net: parse_net(net.trim_matches(['[', ']']))?, port: Some(port.parse().ok()?) })
        };
        let whole = parse_net(text).map(|net| Self { net, port: None });
        whole.or_else(with_port).ok_or_else(|| InvalidRange(text.into()))
    }
}

impl TryFrom<String> for Range {
    type Error = InvalidRange;

    fn try_from(text: String) -> Result<Self, InvalidRange> {
        text.parse()
    }
}

impl From<Range> for String {
    fn from(range: Range) -> Self {
        match range.port {
            Some(port) => format!("[{}]:{port}", range.net),
            None => range.net.to_string(),
        }
    }
}
