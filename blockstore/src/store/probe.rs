//! Trying a bucket out, before a store depends on it.

use bytes::Bytes;

use super::Bucket;
use crate::format::ids::random;
use crate::{Error, Result};

impl Bucket {
    /// Makes each kind of request that a store does, on one small object that it then deletes.
    pub async fn try_out(&self) -> Result<()> {
        let name = format!("probes/{}", hex::encode(random::<8>()));
        let first = Bytes::from_static(b"first");
        self.create(&name, first.clone()).await?;
        let lacking = async {
            Ok::<_, Error>(if self.create(&name, Bytes::from_static(b"second")).await? != first {
                Some("it ignores If-None-Match on a write")
            } else if self.get_range(&name, 1..3).await? != first[1..3] {
                Some("it ignores Range on a read")
            } else if self.list("probes").await?.iter().all(|(listed, _)| *listed != name) {
                Some("a new object is missing from its list")
            } else {
                None
            })
        };
        let lacking = lacking.await;
        self.delete(&name).await?;
        lacking?.map_or(Ok(()), |why| Err(Error::Invalid(format!("the bucket's server will not do: {why}"))))
    }
}
