//! Loading and walking snapshots' trees.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt, stream};
use quick_cache::sync::Cache;

use super::Store;
use crate::format::block_set::BlockSet;
use crate::format::ensure;
use crate::format::ids::Blocks;
use crate::format::node::{Node, NodeRef, reach};
use crate::{Error, PackId, Result};

const CACHE_BYTES: u64 = 32 << 20;
/// How many nodes a walk loads at once.
pub(super) const WIDTH: usize = 16;

#[derive(Clone)]
struct Weigher;

impl quick_cache::Weighter<[u8; 32], Arc<Node>> for Weigher {
    fn weight(&self, _: &[u8; 32], node: &Arc<Node>) -> u64 {
        node.weight() as u64
    }
}

/// Verified nodes, by hash.
pub(super) struct Nodes(Cache<[u8; 32], Arc<Node>, Weigher>);

impl Default for Nodes {
    fn default() -> Self {
        Self(Cache::with_weighter(8192, CACHE_BYTES, Weigher))
    }
}

impl Nodes {
    pub(super) fn get(&self, at: NodeRef) -> Option<Arc<Node>> {
        self.0.get(&at.hash)
    }

    pub(super) fn insert(&self, at: NodeRef, node: Arc<Node>) {
        self.0.insert(at.hash, node);
    }

    pub(super) fn forget_all(&self) {
        self.0.clear();
    }
}

/// Blocks, by pack.
#[derive(Default)]
pub(super) struct Marks(pub(super) BTreeMap<PackId, BlockSet>);

impl Marks {
    pub(super) fn insert(&mut self, blocks: Blocks) {
        self.0.entry(blocks.pack).or_default().insert(blocks.ordinals());
    }
}

/// What a range of a disk is made of.
#[derive(Default)]
pub(super) struct Resolved {
    pub(super) nodes: Vec<NodeRef>,
    /// Where each run starts on the disk, in order.
    pub(super) runs: Vec<(u64, Blocks)>,
}

fn verify(at: NodeRef, bytes: &[u8]) -> Result<Node> {
    let node = ensure(blake3::hash(bytes) == at.hash, "its hash is wrong")
        .and_then(|()| Node::decode(bytes, at.height));
    node.map_err(|problem| Error::malformed(format!("a tree node in pack {}", at.pack), problem))
}

impl Store {
    pub(super) async fn node(&self, at: NodeRef) -> Result<Arc<Node>> {
        let load = async {
            let wanted = std::iter::once(at.blocks().ordinals()).collect();
            let mut node = verify(at, &self.read_through(at.pack, &wanted).await?);
            if node.is_err() {
                self.distrust(at.pack).await;
                node = verify(at, &self.read_through(at.pack, &wanted).await?);
            }
            node.map(Arc::new)
        };
        self.0.nodes.0.get_or_insert_async(&at.hash, load).await
    }

    pub(super) async fn uncached_node(&self, at: NodeRef) -> Result<Node> {
        let ordinals = at.blocks().ordinals();
        verify(at, self.fetch(at.pack, ordinals.clone()).await?.get(ordinals)?)
    }

    /// The node, if that needs no request.
    pub(super) async fn local_node(&self, at: NodeRef) -> Option<Arc<Node>> {
        match self.0.nodes.get(at) {
            Some(node) => Some(node),
            None => self.cached(at.blocks()).await.ok()?.map(|_| self.node(at))?.await.ok(),
        }
    }

    pub(super) async fn resolve(&self, top: Option<NodeRef>, blocks: Range<u64>) -> Result<Resolved> {
        self.resolve_where(top, blocks, |_, _| true).await
    }

    /// Resolves only the parts of `blocks` that are under nodes that pass `enter`.
    pub(super) async fn resolve_where(
        &self,
        top: Option<NodeRef>,
        blocks: Range<u64>,
        enter: impl Fn(NodeRef, &Node) -> bool,
    ) -> Result<Resolved> {
        let overlaps =
            |&(start, at): &(u64, NodeRef)| start < blocks.end && blocks.start < start + reach(at.height);
        let mut resolved = Resolved::default();
        let mut level: Vec<_> = top.map(|top| (0, top)).into_iter().filter(overlaps).collect();
        while !level.is_empty() {
            let load = |(start, at)| async move { Ok::<_, Error>((start, at, self.node(at).await?)) };
            let mut loads = stream::iter(std::mem::take(&mut level)).map(load).buffered(WIDTH);
            while let Some((start, at, node)) = loads.try_next().await? {
                if enter(at, &node) {
                    resolved.nodes.push(at);
                    resolved.runs.extend(node.runs_within(start, blocks.clone()));
                    level.extend(node.children_at(start, at.height).filter(overlaps));
                }
            }
        }
        resolved.runs.sort_by_key(|(start, _)| *start);
        Ok(resolved)
    }

    /// Adds the blocks of these trees, nodes included, to `marks`, passing over the nodes in `seen`.
    pub(super) async fn mark(
        &self,
        tops: Vec<NodeRef>,
        seen: &mut HashSet<(PackId, u16)>,
        marks: &mut Marks,
    ) -> Result<()> {
        let (mut waiting, mut loads) = (tops, FuturesUnordered::new());
        loop {
            while loads.len() < WIDTH
                && let Some(at) = waiting.pop()
            {
                if seen.insert((at.pack, at.first)) {
                    marks.insert(at.blocks());
                    loads.push(self.node(at));
                }
            }
            let Some(node) = loads.try_next().await? else { return Ok(()) };
            node.runs_within(0, 0..reach(0)).for_each(|(_, blocks)| marks.insert(blocks));
            waiting.extend(node.children.iter().map(|(_, child)| *child));
            tokio::task::coop::consume_budget().await;
        }
    }
}
