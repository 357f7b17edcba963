//! Checks, and perhaps encrypts, a stored part. Either way it grows by one tag.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128_with_seed};

use super::{CUT_SHORT, Malformed, ensure};

pub(crate) const TAG: usize = 16;
pub(crate) type Key = [u8; 32];
/// Says which part this is, so that one part cannot stand in for another.
pub(crate) type Label = [u8; 12];

pub(crate) enum Seal {
    /// A 128-bit checksum, with the hash of the name in its seed. It finds damage. With no secret, a cryptographic
    /// hash would stop no forgery either.
    Plain(u64),
    /// AES-256-GCM-SIV with the label as its nonce. A repeated nonce shows only that two parts are equal.
    Encrypted(Box<LessSafeKey>),
}

impl Seal {
    /// The seal of the object called `name`, encrypted if there is a key.
    pub(crate) fn new(key: Option<&Key>, name: &[u8]) -> Self {
        let Some(key) = key else { return Self::Plain(xxh3_64(name)) };
        let own = blake3::keyed_hash(key, name);
        let own = UnboundKey::new(&AES_256_GCM_SIV, own.as_bytes()).expect("the key has the right length");
        Self::Encrypted(Box::new(LessSafeKey::new(own)))
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        matches!(self, Self::Encrypted(_))
    }

    pub(crate) fn close(&self, label: Label, mut part: Vec<u8>) -> Vec<u8> {
        match self {
            Self::Plain(name) => part.extend(plain_tag(*name, label, &part)),
            Self::Encrypted(key) => key
                .seal_in_place_append_tag(Nonce::assume_unique_for_key(label), Aad::empty(), &mut part)
                .expect("a part is far below the cipher's limit"),
        }
        part
    }

    pub(crate) fn open<'a>(
        &self,
        label: Label,
        sealed: &'a [u8],
    ) -> Result<std::borrow::Cow<'a, [u8]>, Malformed> {
        const ALTERED: &str = "its bytes have been altered";
        let (body, tag) = sealed.split_last_chunk::<TAG>().ok_or(CUT_SHORT)?;
        match self {
            Self::Plain(name) => ensure(plain_tag(*name, label, body) == *tag, ALTERED).map(|()| body.into()),
            Self::Encrypted(key) => {
                let mut part = sealed.to_vec();
                let opened = key.open_in_place(Nonce::assume_unique_for_key(label), Aad::empty(), &mut part);
                ensure(opened.is_ok(), ALTERED)?;
                part.truncate(body.len());
                Ok(part.into())
            }
        }
    }
}

fn plain_tag(name: u64, label: Label, body: &[u8]) -> [u8; TAG] {
    xxh3_128_with_seed(body, xxh3_64_with_seed(&label, name)).to_le_bytes()
}
