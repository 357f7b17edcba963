//! Grants: signed leave to read or write one file of one sandbox for a while, for somebody who has no token.
//!
//! A grant is its terms and their keyed hash. Nothing is stored, so it holds across restarts and on every host.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::database::now;
use crate::{Control, Error, Guest, Refusal, Result};

#[derive(Serialize, Deserialize)]
pub struct Transfer {
    pub sandbox: String,
    pub path: String,
    pub upload: bool,
    pub expires_at: Timestamp,
}

fn refuse(why: &str) -> Error {
    Error::refused(Refusal::Forbidden, "forbidden", format!("this URL {why}"))
}

impl Control {
    async fn signature(&self, terms: &str) -> Result<blake3::Hash> {
        let key = blake3::derive_key("slipway transfer grant 1", self.store.export_key().await?.as_bytes());
        Ok(blake3::keyed_hash(&key, terms.as_bytes()))
    }

    /// The caller has been found to have the right to it.
    pub async fn grant(&self, transfer: &Transfer) -> Result<String> {
        let terms = BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(transfer)?);
        Ok(format!("{terms}.{}", self.signature(&terms).await?))
    }

    /// The terms of a grant that was signed here.
    pub async fn granted(&self, grant: &str) -> Result<Transfer> {
        let (terms, signature) = grant.split_once('.').unwrap_or_default();
        // Hashes compare in constant time.
        let signed = blake3::Hash::from_hex(signature).ok() == Some(self.signature(terms).await?);
        let terms = BASE64_URL_SAFE_NO_PAD.decode(terms).ok().filter(|_| signed);
        Ok(serde_json::from_slice(&terms.ok_or_else(|| refuse("was not signed here"))?)?)
    }

    /// The guest and the path that a grant opens, in this direction.
    pub async fn redeem(&self, grant: &str, upload: bool) -> Result<(Guest, String)> {
        let transfer = self.granted(grant).await?;
        if transfer.expires_at <= now() {
            return Err(refuse("has expired"));
        } else if transfer.upload != upload {
            return Err(refuse(if upload { "is for a GET" } else { "is for a PUT" }));
        }
        let sandbox = self.record(&transfer.sandbox).await?;
        let sandbox = sandbox.ok_or_else(|| Error::not_found("sandbox", &transfer.sandbox))?;
        Ok((self.guest_of(&sandbox).await?, transfer.path))
    }
}
