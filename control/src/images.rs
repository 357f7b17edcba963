//! An account's own images: importing, pulling, listing and removing them.
//!
//! An image is a disk in its owner's domain, and never changes. A sandbox copies its root, and from then on
//! does not depend on it.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::pin::pin;

use futures::{FutureExt, Stream, StreamExt};
use jiff::Timestamp;
use slipway_blockstore::{Domain, Root};
use slipway_images::{BuiltIn, Credentials, Defaults, MAX_IMAGE_BYTES, Progress, Pull, Step};
use tempfile::TempDir;
use tokio::io::{AsyncWriteExt, BufWriter};

use crate::database::{now, timestamp};
use crate::request::is_word;
use crate::units::{GIB, format_size};
use crate::{Caller, Control, Error, Refusal, Result, Sandbox, catalog, home, ids};

const ARCHIVE: &str = "archive";
const DISK: &str = "disk";

#[derive(Debug, Clone)]
pub struct Image {
    pub id: String,
    pub name: String,
    pub root: Root,
    pub defaults: Defaults,
    /// The reference that it was pulled from, or `archive`.
    pub source: String,
    pub created_at: Timestamp,
}

/// An archive that is on its way to becoming an image. Dropping it removes its files.
pub struct Incoming {
    owner: String,
    name: String,
    source: String,
    folder: TempDir,
}

type Row = (String, String, String, String, String, i64);

fn from_row((id, name, root, defaults, source, created_at): Row) -> Result<Image> {
    let (root, defaults) = (root.parse()?, serde_json::from_str(&defaults)?);
    Ok(Image { id, name, root, defaults, source, created_at: timestamp(created_at) })
}

impl Control {
    /// The caller's own, by name.
    pub async fn images(&self, caller: &Caller) -> Result<Vec<Image>> {
        let rows = sqlx::query_as(
            "SELECT id, name, root, defaults, source, created_at FROM images WHERE owner = $1 ORDER BY name",
        );
        rows.bind(&caller.account).fetch_all(&self.database).await?.into_iter().map(from_row).collect()
    }

    pub(crate) async fn find_image(&self, owner: &str, name: &str) -> Result<Option<Image>> {
        let row = sqlx::query_as(
            "SELECT id, name, root, defaults, source, created_at FROM images WHERE owner = $1 AND name = $2",
        );
        row.bind(owner).bind(name).fetch_optional(&self.database).await?.map(from_row).transpose()
    }

    /// Ties a new sandbox to the image that its name means now, and refuses a disk too small for it.
    pub(crate) async fn choose_image(&self, sandbox: &mut Sandbox) -> Result<()> {
        let least_gib = match BuiltIn::named(&sandbox.image) {
            Some(BuiltIn::Base) => 2,
            Some(BuiltIn::Minimal) => 1,
            None => {
                let image = self.find_image(&sandbox.owner, &sandbox.image).await?;
                let image = image.ok_or_else(|| unknown(&sandbox.image))?;
                sandbox.own_image = Some(image.id);
                image.root.size().div_ceil(GIB)
            }
        };
        if u64::from(sandbox.size.disk_gib) < least_gib {
            let message = format!("the image {} needs a disk of at least {least_gib} GiB", sandbox.image);
            return Err(Error::invalid("invalid_size", message));
        }
        Ok(())
    }

    /// Takes in a root tar, a tar of an OCI layout or the output of `docker save`.
    pub async fn receive_image(
        &self,
        caller: &Caller,
        name: &str,
        archive: impl Stream<Item = Result<impl AsRef<[u8]>>>,
    ) -> Result<Incoming> {
        let incoming = self.expect_image(caller, name, ARCHIVE).await?;
        let path = incoming.folder.path().join(ARCHIVE);
        let file = tokio::fs::File::create_new(&path).await.map_err(Error::file("creating", &path))?;
        let (mut file, mut archive, mut length) = (BufWriter::with_capacity(1 << 20, file), pin!(archive), 0);
        while let Some(bytes) = archive.next().await.transpose()? {
            length += bytes.as_ref().len() as u64;
            if length > MAX_IMAGE_BYTES {
                let message = format!("an archive may have at most {}", format_size(MAX_IMAGE_BYTES));
                return Err(Error::invalid("invalid_image", message));
            }
            file.write_all(bytes.as_ref()).await.map_err(Error::file("writing", &path))?;
        }
        file.flush().await.map_err(Error::file("writing", &path))?;
        Ok(incoming)
    }

    /// Downloads an image. An operator may name a registry on this host or its private networks; anyone else
    /// reaches only what guests may.
    pub async fn pull_image(
        &self,
        caller: &Caller,
        name: &str,
        reference: &str,
        credentials: Option<Credentials>,
        progress: Progress,
    ) -> Result<Incoming> {
        let (network, operator) = (self.network.clone(), caller.operator);
        let permits = Box::new(move |to: SocketAddr| {
            let network = network.clone();
            async move { (operator && !is_metadata(to.ip())) || network.permits(to).await }.boxed()
        });
        let pull = Pull { reference: reference.parse().map_err(refusal)?, credentials, permits };
        let incoming = self.expect_image(caller, name, reference).await?;
        self.edition()
            .images
            .pull(pull, &incoming.folder.path().join(ARCHIVE), progress)
            .await
            .map_err(refusal)?;
        Ok(incoming)
    }

    async fn expect_image(&self, caller: &Caller, name: &str, source: &str) -> Result<Incoming> {
        if !is_word(name, 120, |first| first.is_ascii_alphanumeric(), "._:/-") {
            let message = "an image's name is 1 to 120 letters, digits and ._:/-, from a letter or digit";
            return Err(Error::invalid("invalid_name", message));
        }
        if BuiltIn::named(name).is_some() || self.find_image(&caller.account, name).await?.is_some() {
            return Err(name_taken(name));
        }
        let imports = self.config.home.imports();
        home::private_folder(&imports)?;
        let folder = tempfile::tempdir_in(&imports).map_err(Error::file("making a folder in", &imports))?;
        Ok(Incoming { owner: caller.account.clone(), name: name.into(), source: source.into(), folder })
    }

    /// Converts what has arrived, and stores it.
    pub async fn add_image(&self, incoming: Incoming, progress: Progress) -> Result<Image> {
        let Incoming { owner, name, source, folder } = incoming;
        let (archive, disk) = (folder.path().join(ARCHIVE), folder.path().join(DISK));
        let imported =
            self.edition().images.import(&archive, &disk, progress.clone()).await.map_err(refusal)?;
        home::remove_if_present(&archive)?;

        let file = std::fs::File::open(&disk).map_err(Error::file("opening", &disk))?;
        let report = |done: u64| {
            let percent = (done * 100 / imported.bytes) as u8;
            progress.report(Step { what: "the image".into(), doing: "storing".into(), percent });
        };
        let stored = self.store.import(Domain::named(&owner), file, report).await?;
        let (id, defaults) = (ids::hex::<12>("img_"), imported.defaults);
        let image = Image { id, name, root: stored.root, defaults, source, created_at: now() };

        let mut transaction = self.database.begin().await?;
        catalog::commit(&mut transaction, &stored.ticket).await?;
        let added = sqlx::query(
            "INSERT INTO images (id, owner, name, root, defaults, source, created_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING",
        )
        .bind(&image.id)
        .bind(&owner)
        .bind(&image.name)
        .bind(image.root.to_string())
        .bind(serde_json::to_string(&image.defaults)?)
        .bind(&image.source)
        .bind(image.created_at.as_millisecond())
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        self.acknowledge("the image was stored").await?;
        if added.rows_affected() == 0 {
            return Err(name_taken(&image.name));
        }
        Ok(image)
    }

    /// Sandboxes that were made from it keep their disks.
    pub async fn remove_image(&self, caller: &Caller, name: &str) -> Result<Image> {
        if BuiltIn::named(name).is_some() {
            return Err(Error::conflict(
                "built_in_image",
                format!("{name} is built in, and cannot be removed"),
            ));
        }
        let row = sqlx::query_as(
            "DELETE FROM images WHERE owner = $1 AND name = $2 \
             RETURNING id, name, root, defaults, source, created_at",
        );
        let mut transaction = self.database.begin().await?;
        let row = row.bind(&caller.account).bind(name).fetch_optional(&mut *transaction).await?;
        transaction.commit().await?;
        let image = from_row(row.ok_or_else(|| Error::not_found("image", name))?)?;
        self.forget_origins_of(&image.id).await?;
        self.upkeep.expect(crate::upkeep::Garbage::Erased);
        self.acknowledge("the image was removed").await?;
        Ok(image)
    }
}

/// Removes what a daemon that was killed in the middle of an import left.
pub(crate) fn clear_imports(folder: &Path) -> Result<()> {
    home::if_present(std::fs::remove_dir_all(folder)).map(drop).map_err(Error::file("removing", folder))
}

/// Where clouds hand out their machines' credentials. No registry is there, but one could redirect there.
fn is_metadata(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.segments()[..2] == [0xfd00, 0xec2],
    }
}

pub(crate) fn unknown(name: &str) -> Error {
    let known = BuiltIn::ALL.map(BuiltIn::name).join(", ");
    let message =
        format!("there is no image {name:?}: the images are {known} and those in `slipway image ls`");
    Error::invalid("unknown_image", message)
}

fn name_taken(name: &str) -> Error {
    Error::conflict(
        "name_taken",
        format!("there is an image {name:?} already: choose another name, or remove it"),
    )
}

fn refusal(error: slipway_images::Error) -> Error {
    match error {
        slipway_images::Error::BadImage(why) => Error::invalid("invalid_image", why),
        slipway_images::Error::Registry(why) => Error::refused(Refusal::Conflict, "pull_failed", why),
        error => error.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operators_pull_may_go_anywhere_but_to_a_metadata_service() {
        for address in ["169.254.169.254", "::ffff:169.254.169.254", "fe80::1", "fd00:ec2::254"] {
            assert!(is_metadata(address.parse().unwrap()), "{address}");
        }
        for address in ["127.0.0.1", "10.0.0.1", "fd00::1"] {
            assert!(!is_metadata(address.parse().unwrap()), "{address}");
        }
    }
}
