//! Secrets as the database holds them: JSON under AES-256-GCM-SIV, with a key derived from the master key.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Control, Error, Result, ids};

/// The magic and the version. After it, in base64, come the nonce, the encrypted value and its tag.
const PREFIX: &str = "SWSECRET1:";

/// The empty one stands for a type's default, and needs no key.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sealed(pub(crate) Arc<str>);

impl Sealed {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn close(key: &LessSafeKey, mut bytes: Vec<u8>) -> Self {
        let nonce = ids::random();
        key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(PREFIX), &mut bytes)
            .expect("a secret is far below the cipher's limit");
        Self(format!("{PREFIX}{}", STANDARD.encode([&nonce[..], &bytes].concat())).into())
    }

    fn open<T: DeserializeOwned>(&self, key: &LessSafeKey) -> Option<T> {
        let mut bytes = STANDARD.decode(self.0.strip_prefix(PREFIX)?).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut()?;
        let plain = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(PREFIX), rest).ok()?;
        // The parser's own error could quote a secret.
        serde_json::from_slice(plain).ok()
    }
}

fn key_from(master: &str) -> LessSafeKey {
    let key = blake3::derive_key("slipway 1 secrets in the database", master.as_bytes());
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &key).expect("the key has the right length"))
}

/// Neither uses the database, so both may be called within a transaction.
impl Control {
    pub(crate) async fn seal<T: Serialize + Default + PartialEq>(&self, value: &T) -> Result<Sealed> {
        if *value == T::default() {
            return Ok(Sealed::default());
        }
        Ok(Sealed::close(&key_from(&self.store.export_key().await?), serde_json::to_vec(value)?))
    }

    pub(crate) async fn unseal<T: DeserializeOwned + Default>(&self, sealed: &Sealed) -> Result<T> {
        if sealed.is_empty() {
            return Ok(T::default());
        }
        sealed.open(&key_from(&self.store.export_key().await?)).ok_or_else(|| {
            let file = self.config.key_file.display();
            let message =
                format!("stored secrets are damaged, or were encrypted with another key than {file}");
            Error::conflict("secrets_unreadable", message)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_opens_an_unaltered_secret() {
        let sealed = Sealed::close(&key_from("one"), br#""hidden""#.to_vec());
        assert_eq!(sealed.open::<String>(&key_from("one")).unwrap(), "hidden");
        assert!(sealed.open::<String>(&key_from("two")).is_none());
        for length in 0..sealed.0.len() {
            assert!(Sealed(sealed.0[..length].into()).open::<String>(&key_from("one")).is_none());
        }
    }
}
