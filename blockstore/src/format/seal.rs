//! Checks, and perhaps encrypts, a stored part. Either way it grows by one tag.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};

use super::{CUT_SHORT, Malformed, ensure};

pub(crate) const TAG: usize = 16;
pub(crate) type Key = [u8; 32];
/// Says which part this is, so that one part cannot stand in for another.
pub(crate) type Label = [u8; 12];

pub(crate) enum Seal {
    /// A keyed BLAKE3 tag, whose key is no secret. It finds damage.
    Plain(Key),
    /// AES-256-GCM-SIV with the label as its nonce. A repeated nonce shows only that two parts are equal.
    Encrypted(Box<LessSafeKey>),
}

impl Seal {
    /// The seal of the object called `name`, encrypted if there is a key.
    pub(crate) fn new(key: Option<&Key>, name: &[u8]) -> Self {
        let Some(key) = key else { return Self::Plain(blake3::derive_key("slipway 1 plain seal", name)) };
        let own = blake3::keyed_hash(key, name);
        let own = UnboundKey::new(&AES_256_GCM_SIV, own.as_bytes()).expect("the key has the right length");
        Self::Encrypted(Box::new(LessSafeKey::new(own)))
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        matches!(self, Self::Encrypted(_))
    }

    pub(crate) fn close(&self, label: Label, mut part: Vec<u8>) -> Vec<u8> {
        match self {
            Self::Plain(key) => part.extend(plain_tag(key, label, &part)),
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
            Self::Plain(key) => ensure(plain_tag(key, label, body) == *tag, ALTERED).map(|()| body.into()),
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

fn plain_tag(key: &Key, label: Label, body: &[u8]) -> [u8; TAG] {
    // The label goes last: a body that starts on a chunk boundary hashes on all SIMD lanes.
    let hash = blake3::Hasher::new_keyed(key).update(body).update(&label).finalize();
    std::array::from_fn(|i| hash.as_bytes()[i])
}
