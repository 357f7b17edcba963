//! Writing the nodes that a writer's changes touch. All others are shared with the base.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};

use super::Writer;
use crate::extent_map::{ExtentMap, Span};
use crate::format::node::{Node, NodeRef, Run, SLOTS, reach};
use crate::store::tree::WIDTH;
use crate::{PackId, Result};

type Subtree = Option<(NodeRef, Arc<Node>)>;

/// The totals of a node, kept up to date as its children are replaced.
#[derive(Default)]
struct Totals {
    data_blocks: i64,
    packs: BTreeMap<PackId, i64>,
}

impl Totals {
    fn add_contents(&mut self, node: &Node, sign: i64) {
        self.data_blocks += sign * node.data_blocks as i64;
        for &(pack, blocks) in &node.packs {
            *self.packs.entry(pack).or_default() += sign * blocks as i64;
        }
    }

    fn add_child(&mut self, child: &Subtree, sign: i64) {
        if let Some((at, node)) = child {
            self.add_contents(node, sign);
            *self.packs.entry(at.pack).or_default() += sign * i64::from(at.count);
        }
    }
}

impl Writer {
    pub(super) async fn rewrite_tree(&mut self) -> Result<Option<NodeRef>> {
        if self.changes.is_empty() && self.shunned.is_empty() {
            return Ok(self.base.top);
        }
        let old = match self.base.top {
            Some(top) => Some((top, self.store.node(top).await?)),
            None => None,
        };
        Ok(self.rewrite(0, self.base.blocks(), old).await?.map(|(top, _)| top))
    }

    /// The subtree for the `len` blocks from `start`, which was `old`.
    fn rewrite(&mut self, start: u64, len: u64, old: Subtree) -> BoxFuture<'_, Result<Subtree>> {
        Box::pin(async move {
            let last_data = self.changes.within(start..start + len).rfind(|span| span.place.is_some());
            let needed = last_data.and_then(|span| (0..).find(|&height| reach(height) >= span.end() - start));
            let Some(height) = needed.max(old.as_ref().map(|(at, _)| at.height)) else { return Ok(None) };
            let node = match height {
                0 => self.leaf(start, old.as_ref().map(|(_, node)| &**node)),
                _ => self.branch(start, height, &old).await?,
            };
            match old {
                _ if node.packs.is_empty() => Ok(None),
                Some((at, old)) if *old == node && !self.shunned.contains(&at.pack) => Ok(Some((at, old))),
                _ => self.store_node(height, node).await.map(Some),
            }
        })
    }

    fn leaf(&mut self, start: u64, old: Option<&Node>) -> Node {
        let blocks = start..start + reach(0);
        let mut map = ExtentMap::default();
        for (block, run) in old.into_iter().flat_map(|old| old.runs_within(start, blocks.clone())) {
            map.insert(Span {
                block,
                count: run.count.into(),
                place: Some(self.place_of(run.pack, run.first)),
            });
        }
        self.changes.within(blocks).for_each(|span| map.insert(span));
        let mut spans: Vec<Span> = Vec::new();
        for span in map.iter().filter(|span| span.place.is_some()) {
            if !spans.last_mut().is_some_and(|last| last.absorb(span)) {
                spans.push(span);
            }
        }
        let pack_of = |span: &Span| self.numbered[(span.place.unwrap_or_default() >> 16) as usize];
        let mut packs = BTreeMap::new();
        spans.iter().for_each(|span| *packs.entry(pack_of(span)).or_default() += span.count);
        let packs: Vec<_> = packs.into_iter().collect();
        let runs = spans.iter().map(|span| Run {
            start: (span.block - start) as u16,
            count: span.count as u16,
            pack: packs.partition_point(|(pack, _)| *pack < pack_of(span)) as u16,
            first: span.place.unwrap_or_default() as u16,
        });
        let data_blocks = spans.iter().map(|span| span.count).sum();
        Node { data_blocks, runs: runs.collect(), packs, children: Vec::new() }
    }

    async fn branch(&mut self, start: u64, height: u8, old: &Subtree) -> Result<Node> {
        let mut totals = Totals::default();
        let mut children = BTreeMap::new();
        match old {
            Some((at, node)) if at.height == height => {
                totals.add_contents(node, 1);
                children.extend(node.children.iter().copied());
            }
            lower => {
                totals.add_child(lower, 1);
                children.extend(lower.as_ref().map(|(at, _)| (0, *at)));
            }
        }
        let step = reach(height - 1);
        let slot_start = |slot: u8| start + u64::from(slot) * step;
        let changed = |changes: &ExtentMap, slot| {
            changes.within(slot_start(slot)..slot_start(slot) + step).next().is_some()
        };
        let has_shunned = totals.packs.keys().any(|pack| self.shunned.contains(pack));
        let slots = (0..SLOTS as u8).filter(|&slot| has_shunned || changed(&self.changes, slot));
        let slots: Vec<_> = slots.map(|slot| (slot, children.get(&slot).copied())).collect();
        let store = &self.store;
        let load = |(slot, at): (u8, Option<NodeRef>)| async move {
            let Some(at) = at else { return Ok((slot, None)) };
            store.node(at).await.map(|node| (slot, Some((at, node))))
        };
        let loaded: Vec<(u8, Subtree)> = stream::iter(slots).map(load).buffered(WIDTH).try_collect().await?;
        for (slot, old) in loaded {
            let names_shunned = old.as_ref().is_some_and(|(at, node)| {
                node.packs
                    .iter()
                    .map(|(pack, _)| pack)
                    .chain([&at.pack])
                    .any(|pack| self.shunned.contains(pack))
            });
            if names_shunned || changed(&self.changes, slot) {
                totals.add_child(&old, -1);
                let new = self.rewrite(slot_start(slot), step, old).await?;
                totals.add_child(&new, 1);
                match new {
                    Some((at, _)) => children.insert(slot, at),
                    None => children.remove(&slot),
                };
                tokio::task::coop::consume_budget().await;
            }
        }
        let packs = totals.packs.into_iter().filter(|(_, blocks)| *blocks > 0);
        Ok(Node {
            data_blocks: totals.data_blocks as u64,
            packs: packs.map(|(pack, blocks)| (pack, blocks as u64)).collect(),
            runs: Vec::new(),
            children: children.into_iter().collect(),
        })
    }

    async fn store_node(&mut self, height: u8, node: Node) -> Result<(NodeRef, Arc<Node>)> {
        let bytes = node.encode();
        let blocks = self.packs.push_hashing(&bytes).await?;
        let hash = blake3::hash(&bytes).into();
        let at = NodeRef {
            height,
            pack: blocks.pack,
            first: blocks.first as u16,
            count: blocks.count as u16,
            hash,
        };
        let node = Arc::new(node);
        self.store.0.nodes.insert(at, node.clone());
        Ok((at, node))
    }
}
