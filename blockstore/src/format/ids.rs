//! Names of packs and domains, and the addresses of blocks.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// The most blocks in a pack: 64 MiB.
pub(crate) const PACK_BLOCKS: u32 = 16384;

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub(crate) [u8; 16]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:032x}", u128::from_be_bytes(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let bytes = hex::FromHex::from_hex(text);
                bytes.map(Self).map_err(|_| Error::Invalid(format!("{text:?} is not {}", $what)))
            }
        }
    };
}

id!(
    /// The random name of a pack of blocks.
    PackId,
    "a pack id"
);
id!(
    /// Whose blocks they are. Deduplication and keys stop at a domain, though all may share public blocks.
    Domain,
    "a domain"
);

impl Domain {
    pub const PUBLIC: Self = Self([0; 16]);

    /// The domain of an account or an organization. The name cannot be read back from it.
    pub fn named(name: &str) -> Self {
        let hash = blake3::derive_key("slipway 1 domain name", name.as_bytes());
        let mut id: [u8; 16] = std::array::from_fn(|i| hash[i]);
        id[15] &= !1;
        Self(id)
    }

    /// This domain's sibling for secrets such as saved memory. Its packs are encrypted in any bucket, and
    /// readers and writers leave no copy of its data in the cache.
    pub fn secret(mut self) -> Self {
        self.0[15] |= 1;
        self
    }

    pub(crate) fn is_secret(self) -> bool {
        self.0[15] & 1 == 1
    }
}

/// Consecutive blocks of a pack. A block's address never changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Blocks {
    pub(crate) pack: PackId,
    pub(crate) first: u32,
    pub(crate) count: u32,
}

impl Blocks {
    pub(crate) fn new(pack: PackId, ordinals: Range<u32>) -> Self {
        Self { pack, first: ordinals.start, count: ordinals.end - ordinals.start }
    }

    pub(crate) fn ordinals(&self) -> Range<u32> {
        self.first..self.first + self.count
    }
}
