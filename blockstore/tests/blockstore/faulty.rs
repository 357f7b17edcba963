//! A bucket in memory that counts reads, and fails on request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;
use slipway_blockstore::Bucket;
use tokio::sync::watch;

use crate::harness::soon;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    #[default]
    None,
    Down,
    /// These three are for reads of packs.
    Missing,
    Empty,
    Altered,
    /// Writes and deletions wait.
    Held,
    /// Writes and deletions fail.
    ReadOnly,
    /// Each write of over 64 KiB waits for a [`Faulty::let_through`].
    Narrow,
}

#[derive(Debug, Default)]
pub(crate) struct Faulty {
    pub(crate) objects: Arc<InMemory>,
    fault: watch::Sender<Fault>,
    /// Requests that the fault has touched.
    touched: watch::Sender<u64>,
    let_through: watch::Sender<u64>,
    reads: AtomicU64,
    read_bytes: AtomicU64,
}

impl Faulty {
    pub(crate) fn remote() -> (Arc<Self>, Bucket) {
        let faulty = Arc::new(Self::default());
        (faulty.clone(), Bucket::custom(faulty, true))
    }

    pub(crate) fn set(&self, fault: Fault) {
        self.touched.send_replace(0);
        self.fault.send_replace(fault);
    }

    pub(crate) async fn touched(&self, times: u64) {
        soon(self.touched.subscribe().wait_for(|touched| *touched >= times)).await.unwrap();
    }

    pub(crate) fn touches(&self) -> u64 {
        *self.touched.borrow()
    }

    pub(crate) fn let_through(&self) {
        self.let_through.send_modify(|count| *count += 1);
    }

    /// The requests and bytes since the last call.
    pub(crate) fn take_reads(&self) -> (u64, u64) {
        (self.reads.swap(0, Relaxed), self.read_bytes.swap(0, Relaxed))
    }

    pub(crate) async fn everything(&self) -> Vec<(String, Bytes)> {
        let read = async |meta: ObjectMeta| {
            Ok((meta.location.to_string(), self.objects.get(&meta.location).await?.bytes().await?))
        };
        self.objects.list(None).and_then(read).try_collect().await.unwrap()
    }

    fn admit(&self, changes: bool) -> impl Future<Output = Result<()>> + use<> {
        let (mut fault, touched) = (self.fault.subscribe(), self.touched.clone());
        async move {
            let now = match *fault.borrow() {
                Fault::ReadOnly if changes => Fault::Down,
                other => other,
            };
            if now == Fault::Down || now == Fault::Held && changes {
                touched.send_modify(|touched| *touched += 1);
                fault.wait_for(|fault| *fault != Fault::Held).await.unwrap();
            }
            match now {
                Fault::Down => Err(Error::Generic { store: "test", source: "503 Slow Down".into() }),
                _ => Ok(()),
            }
        }
    }
}

impl std::fmt::Display for Faulty {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("faulty")
    }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.admit(true).await?;
        if *self.fault.borrow() == Fault::Narrow && payload.content_length() > 64 << 10 {
            self.touched.send_modify(|touched| *touched += 1);
            let place = self.touches();
            self.let_through.subscribe().wait_for(|count| *count >= place).await.unwrap();
        }
        self.objects.put_opts(path, payload, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.admit(false).await?;
        // As over a network, other requests can begin meanwhile.
        tokio::task::yield_now().await;
        let mut result = self.objects.get_opts(path, options.clone()).await?;
        let mut bytes = self.objects.get_opts(path, options).await?.bytes().await?.to_vec();
        self.reads.fetch_add(1, Relaxed);
        self.read_bytes.fetch_add(bytes.len() as u64, Relaxed);
        let (fault, middle) = (*self.fault.borrow(), bytes.len() / 2);
        match fault {
            _ if !path.as_ref().starts_with("packs/") => {}
            Fault::Missing => return Err(Error::NotFound { path: path.to_string(), source: "404".into() }),
            Fault::Empty => bytes.clear(),
            Fault::Altered => bytes[middle] ^= 1,
            _ => {}
        }
        result.payload = GetResultPayload::Stream(stream::iter([Ok(bytes.into())]).boxed());
        Ok(result)
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let (admit, objects) = (self.admit(true), self.objects.clone());
        stream::once(async move { admit.await.map(|()| objects.delete_stream(paths)) }).try_flatten().boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (admit, listed) = (self.admit(false), self.objects.list(prefix));
        stream::once(async move { admit.await.map(|()| listed) }).try_flatten().boxed()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        panic!("the store must not ask this of a bucket")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        panic!("the store must not ask this of a bucket")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        panic!("the store must not ask this of a bucket")
    }
}
