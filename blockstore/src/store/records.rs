//! Small named objects in the bucket, from which a caller can rebuild its database.

use super::Store;
use super::keys::{unwrap, wrap};
use crate::{Error, Result};

const MAX_RECORD: usize = 16 << 20;

/// Whether `name` is safe as one part of a file's or an object's name.
pub(super) fn is_plain(name: &str) -> bool {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    plain && (1..=128).contains(&name.len()) && !matches!(name, "." | "..")
}

fn object(name: &str) -> Result<String> {
    if name.len() > 512 || !name.split('/').all(is_plain) {
        return Err(Error::Invalid(format!("{name:?} is not a record's name: use letters, digits and _.-/")));
    }
    Ok(format!("records/{name}"))
}

impl Store {
    /// Writes or replaces a record. Its bytes are encrypted if the store is. Its name is not, so use ids.
    pub async fn put_record(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let object = object(name)?;
        if bytes.len() > MAX_RECORD {
            return Err(Error::Invalid(format!("record {name} is over the limit of 16 MiB")));
        }
        self.0.bucket.put(&object, [wrap(self.0.keys.for_records().await?, &object, bytes)]).await
    }

    pub async fn get_record(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let object = object(name)?;
        let key = self.0.keys.for_records().await?;
        let Some(wrapped) = self.0.bucket.get(&object).await? else { return Ok(None) };
        unwrap(key, &object, &wrapped).map(Some).map_err(|problem| Error::malformed(object, problem))
    }

    /// The names that start with `prefix`, in order.
    pub async fn list_records(&self, prefix: &str) -> Result<Vec<String>> {
        let folder = prefix.rsplit_once('/').map_or(Ok("records".into()), |(folder, _)| object(folder))?;
        let listed = self.0.bucket.list(&folder).await?;
        let names = listed.iter().filter_map(|(name, _)| name.strip_prefix("records/"));
        Ok(names.filter(|name| name.starts_with(prefix)).map(String::from).collect())
    }

    /// Deletes a record, if it is there.
    pub async fn delete_record(&self, name: &str) -> Result<()> {
        let object = object(name)?;
        self.0.bucket.delete(&object).await?;
        // A folder does not sync its deletions, and a record that came back would revive what was deleted.
        let Some(path) = self.0.bucket.path(&object) else { return Ok(()) };
        super::blocking(move || match super::sync_parent(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            synced => synced.map_err(Error::file("syncing the removal of", &path)),
        })
        .await
    }
}
