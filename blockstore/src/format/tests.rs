//! Seeded fuzzing of every parser, and models of the two collections. `make fuzz` runs them for longer.
//!
//! Checksums would stop nearly every mutation at the door, so most inputs are mutated first and sealed after.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::block_set::BlockSet;
use super::link::{Opening, ToDisk, ToStore};
use super::node::{Node, NodeRef, Run, reach};
use super::pack::{self, FRAME_BYTES, Frame, Layout};
use super::seal::Seal;
use super::{journal, preamble};
use crate::extent_map::{ExtentMap, Span};
use crate::{BLOCK, PackId, Root};

/// The same cases on each run, unless `PROPTEST_RNG_SEED` says otherwise.
pub(crate) fn seeded() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, ..config }
}

/// `bytes` with a few bytes changed, put in or taken out, or its end cut off. Its start is hit most.
pub(crate) fn mutated(bytes: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let place = prop_oneof![0..96usize, any::<usize>()];
    let value = prop_oneof![any::<u8>(), Just(0), Just(0xff), Just(0x80)];
    prop::collection::vec((0..8u8, place, value), 1..4).prop_map(move |edits| {
        let mut bytes = bytes.clone();
        for (kind, place, value) in edits {
            let Some(at) = place.checked_rem(bytes.len()) else { break };
            match kind {
                0 => bytes.truncate(at),
                1 => _ = bytes.remove(at),
                2 => _ = bytes.splice(at..at, [value; 9]),
                _ => bytes[at] = value,
            }
        }
        bytes
    })
}

/// What `format::encode` would give for a value whose postcard is `body`.
pub(crate) fn checksummed(magic: &super::Magic, body: &[u8]) -> Vec<u8> {
    let (len, crc) = (body.len() as u32, crc32fast::hash(body));
    [&preamble(magic)[..], &len.to_le_bytes(), &crc.to_le_bytes(), body].concat()
}

const TOP: NodeRef = NodeRef { height: 1, pack: PackId([1; 16]), first: 16000, count: 2, hash: [2; 32] };

fn node_bodies() -> impl Strategy<Value = Vec<u8>> {
    let runs = (0..9).map(|number| Run { start: 300, count: 100, pack: number % 2, first: 16200 }).collect();
    let leaf = Node {
        data_blocks: 900,
        packs: vec![(PackId([1; 16]), 500), (PackId([2; 16]), 400)],
        runs,
        children: vec![],
    };
    let branch = Node { runs: vec![], children: vec![(0, TOP), (127, TOP)], ..leaf.clone() };
    prop_oneof![mutated(postcard::to_stdvec(&leaf).unwrap()), mutated(postcard::to_stdvec(&branch).unwrap())]
}

fn pack_blocks() -> Vec<u8> {
    (0..40u8).flat_map(|block| [block + 1; BLOCK]).collect()
}

fn sample_pack(seal: &Seal) -> Vec<u8> {
    let frames = (0..)
        .zip(pack_blocks().chunks(FRAME_BYTES))
        .map(|(number, raw)| Frame::new(seal, number, raw))
        .collect();
    pack::assemble(seal, 40, &[[7; 32]; 40], frames).concat()
}

fn seal(encrypted: bool) -> Seal {
    Seal::new(encrypted.then_some(&[9; 32]), b"pack")
}

fn spans(blocks: u64) -> impl Strategy<Value = Vec<Span>> {
    let span = (0..blocks, 1..12u64, prop::option::of(0..40u64)).prop_map(|(block, count, place)| Span {
        block,
        count,
        place,
    });
    prop::collection::vec(span, 1..24)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_node_that_parses_is_safe_to_walk(body in node_bodies(), height in 0..4u8) {
        if let Ok(node) = Node::decode(&checksummed(b"SWNODE", &body), height) {
            let mut end = 0;
            for (block, run) in node.runs_within(0, 0..reach(0)) {
                prop_assert!(block >= end && run.ordinals().end <= super::ids::PACK_BLOCKS);
                end = block + u64::from(run.count);
            }
            prop_assert!(node.children_at(0, height).all(|(start, child)| start < reach(height) && child.height < height));
            prop_assert_eq!(Node::decode(&node.encode(), height), Ok(node));
        }
    }

    #[test]
    fn a_root_that_parses_prints_the_same(mut body in mutated(postcard::to_stdvec(&(1u64 << 40, Some(TOP), [Some(TOP.pack); 2])).unwrap()), text in "v?[0-9]{0,6}-?\\PC{0,20}") {
        body.extend(crc32fast::hash(&body).to_le_bytes());
        for text in [format!("v1-{}", hex::encode(body)), text] {
            if let Ok(root) = text.parse::<Root>() {
                prop_assert!(root.to_string().len() < 256 && root.to_string().parse::<Root>().unwrap() == root);
            }
        }
    }

    #[test]
    fn an_altered_pack_gives_the_right_blocks_or_an_error((encrypted, bytes) in any::<bool>().prop_flat_map(|encrypted| (Just(encrypted), mutated(sample_pack(&seal(encrypted)))))) {
        if let Ok(layout) = Layout::parse(seal(encrypted), &bytes) {
            for frame in 0..3 {
                if let Ok(blocks) = layout.unpack(frame..frame + 1, &bytes, 0) {
                    prop_assert!(blocks.starts_with(pack_blocks().chunks(FRAME_BYTES).nth(frame as usize).unwrap()));
                }
            }
            if let Ok(parts) = layout.rewrite(&bytes, &layout.live, &seal(false)) {
                prop_assert_eq!(parts.concat(), sample_pack(&seal(false)));
            }
        }
    }

    #[test]
    fn a_forged_pack_index_is_safe_to_use(index in prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 18), rest in mutated(sample_pack(&seal(false))[50..].to_vec())) {
        let label = [b'I', 40, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let bytes = [&sample_pack(&seal(false))[..16], &seal(false).close(label, index), &rest].concat();
        if let Ok(layout) = Layout::parse(seal(false), &bytes) {
            prop_assert!(layout.live.count() <= 40);
            let _ = (layout.unpack(0..3, &bytes, 0), layout.rewrite(&bytes, &layout.live, &seal(false)));
        }
    }

    #[test]
    fn a_thinned_pack_keeps_its_addresses(keep in any::<[bool; 40]>()) {
        let (whole, set) = (sample_pack(&seal(false)), (0..40).filter(|&at| keep[at as usize]).map(|at| at..at + 1).collect());
        let thin = Layout::parse(seal(false), &whole).unwrap().rewrite(&whole, &set, &seal(true)).unwrap().concat();
        let blocks = Layout::parse(seal(true), &thin).unwrap().unpack(0..3, &thin, 0).unwrap();
        for (at, kept) in keep.into_iter().enumerate() {
            let byte = if kept { at as u8 + 1 } else { 0 };
            prop_assert!(blocks[at * BLOCK..][..BLOCK] == [byte; BLOCK]);
        }
    }

    #[test]
    fn a_journal_replays_a_prefix_of_its_records_or_nothing((records, bytes) in prop::collection::vec(spans(64), 1..4).prop_flat_map(|records| {
        let bytes = records.iter().fold(Vec::new(), |bytes, spans| [&bytes[..], &journal::encode(bytes.len() as u64, spans)].concat());
        (Just(records), mutated(bytes))
    })) {
        if let Ok(found) = journal::replay(&bytes) {
            let mut map = ExtentMap::default();
            let mut matched = found.map.is_empty();
            for spans in records {
                spans.into_iter().for_each(|span| map.insert(span));
                matched |= map.iter().eq(found.map.iter());
            }
            prop_assert!(matched);
        }
    }

    #[test]
    fn a_forged_journal_stays_in_range(fields in prop::collection::vec(prop_oneof![any::<u64>(), 0..9u64, Just(u64::from(u32::MAX))], 3..12)) {
        let spans: Vec<_> = fields.as_chunks().0.iter().map(|&[block, count, slot]| Span { block, count, place: Some(slot) }).collect();
        if let Ok(found) = journal::replay(&journal::encode(0, &spans)) {
            prop_assert!(found.slots <= journal::MAX_SLOTS && found.map.iter().all(|span| span.end() <= 1 << 32));
        }
    }

    #[test]
    fn any_bytes_are_safe_as_a_message(bytes in prop::collection::vec(prop_oneof![0..8u8, any::<u8>()], 0..80)) {
        let _ = (postcard::from_bytes::<ToDisk>(&bytes), postcard::from_bytes::<Opening>(&bytes));
        if let Ok(ToStore::Reads(reads)) = postcard::from_bytes(&bytes) {
            prop_assert!(reads.len() < bytes.len());
        }
    }

    #[test]
    fn an_extent_map_is_an_array(spans in spans(64), from in 0..80u64, len in 1..40u64) {
        let (mut map, mut model) = (ExtentMap::default(), [None; 128]);
        let each = |span: Span| (0..span.count).map(move |i| (span.block + i, span.place.map(|place| place + i)));
        for span in spans {
            map.insert(span);
            each(span).for_each(|(block, place)| model[block as usize] = Some(place));
        }
        let expected: Vec<_> = (from..from + len).filter_map(|block| Some((block, model[block as usize]?))).collect();
        prop_assert_eq!(map.within(from..from + len).flat_map(each).collect::<Vec<_>>(), expected.clone());
        match map.lookup(from..from + len) {
            Ok(span) => prop_assert!(span.block == from && expected.starts_with(&each(span).collect::<Vec<_>>())),
            Err(gap) => prop_assert_eq!(from + gap, expected.first().map_or(from + len, |first| first.0)),
        }
    }

    #[test]
    fn a_block_set_is_an_array(runs in prop::collection::vec((0..300u32, 0..140u32), 0..5), from in 0..400u32, len in 0..200u32, members in any::<bool>()) {
        let set: BlockSet = runs.iter().map(|&(first, count)| first..first + count).collect();
        let has = |at: &u32| runs.iter().any(|&(first, count)| (first..first + count).contains(at)) == members;
        prop_assert!(set.stretches(from..from + len, members).flatten().eq((from..from + len).filter(has)));
    }
}
