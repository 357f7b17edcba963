//! A pack: a header, an index of frames, the hashes of the blocks, then the frames.
//!
//! A frame is sixteen consecutive blocks, less any that thinning has dropped, compressed together. The index,
//! the hashes and each frame are sealed apart, so any range of frames can be fetched and verified alone.

use std::cell::RefCell;
use std::ops::Range;

use bytes::Bytes;
use zstd::bulk::{Compressor, Decompressor};

use super::block_set::BlockSet;
use super::ids::PACK_BLOCKS;
use super::seal::{Label, Seal, TAG};
use super::{CUT_SHORT, Magic, Malformed, after_preamble, ensure, preamble, take_u32};
use crate::BLOCK;

const MAGIC: &Magic = b"SWPACK";
const HEADER: usize = 16;
const INDEX_ENTRY: usize = 6;
const LEVEL: i32 = 3;
pub(crate) const FRAME_BLOCKS: u32 = 16;
pub(crate) const FRAME_BYTES: usize = FRAME_BLOCKS as usize * BLOCK;

pub(crate) type Hash = [u8; 32];

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = Compressor::new(LEVEL).expect("a zstd context").into();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = Decompressor::new().expect("a zstd context").into();
}

fn label(kind: u8, number: u32, mask: u16) -> Label {
    let ([a, b, c, d], [e, f]) = (number.to_le_bytes(), mask.to_le_bytes());
    [kind, a, b, c, d, e, f, 0, 0, 0, 0, 0]
}

/// A sealed frame, and which of its sixteen blocks it holds.
#[derive(Clone, Default)]
pub(crate) struct Frame {
    mask: u16,
    bytes: Bytes,
}

impl Frame {
    /// Compresses the first blocks of frame `number`.
    pub(crate) fn new(seal: &Seal, number: u32, blocks: &[u8]) -> Self {
        Self::sparse(seal, number, u16::MAX >> (FRAME_BLOCKS as usize - blocks.len() / BLOCK), blocks)
    }

    fn sparse(seal: &Seal, number: u32, mask: u16, blocks: &[u8]) -> Self {
        let mut packed = Vec::with_capacity(zstd::zstd_safe::compress_bound(blocks.len()) + TAG);
        COMPRESSOR.with_borrow_mut(|zstd| zstd.compress_to_buffer(blocks, &mut packed)).expect("it has room");
        let sealed = seal.close(label(b'F', number, mask), packed);
        Self { mask, bytes: sealed.into_boxed_slice().into() }
    }
}

/// The parts of a pack of `blocks` blocks, given the hashes of those that its frames hold.
pub(crate) fn assemble(seal: &Seal, blocks: u32, hashes: &[Hash], frames: Vec<Frame>) -> Vec<Bytes> {
    let mut head = preamble(MAGIC);
    head.extend(u32::from(seal.is_encrypted()).to_le_bytes());
    head.extend(blocks.to_le_bytes());
    let mut index = Vec::with_capacity(frames.len() * INDEX_ENTRY + TAG);
    for frame in &frames {
        index.extend(frame.mask.to_le_bytes());
        index.extend((frame.bytes.len() as u32).to_le_bytes());
    }
    head.extend(seal.close(label(b'I', blocks, 0), index));
    head.extend(seal.close(label(b'H', hashes.len() as u32, 0), hashes.concat()));
    std::iter::once(head.into()).chain(frames.into_iter().map(|frame| frame.bytes)).collect()
}

/// Where the parts of one generation of a pack lie.
pub(crate) struct Layout {
    pub(crate) seal: Seal,
    /// How many blocks the pack was made with.
    pub(crate) blocks: u32,
    /// Those that it still has.
    pub(crate) live: BlockSet,
    hashes_at: u64,
    /// Where each frame starts, and where the last ends.
    offsets: Vec<u64>,
}

impl Layout {
    /// This many bytes from the start of any pack are enough for [`Layout::parse`].
    pub(crate) const HEAD: u64 = 8 << 10;

    pub(crate) fn parse(seal: Seal, head: &[u8]) -> Result<Self, Malformed> {
        let mut rest = after_preamble(MAGIC, head)?;
        let (encrypted, blocks) = (take_u32(&mut rest)?, take_u32(&mut rest)?);
        ensure(encrypted == u32::from(seal.is_encrypted()), "it is not encrypted as the store is")?;
        ensure(blocks <= PACK_BLOCKS, "it claims too many blocks")?;
        let sealed = blocks.div_ceil(FRAME_BLOCKS) as usize * INDEX_ENTRY + TAG;
        let index = seal.open(label(b'I', blocks, 0), rest.get(..sealed).ok_or(CUT_SHORT)?)?;
        let (entries, _) = index.as_chunks::<INDEX_ENTRY>();
        let held = |&ordinal: &u32| {
            let [low, high, ..] = entries[(ordinal / FRAME_BLOCKS) as usize];
            u16::from_le_bytes([low, high]) >> (ordinal % FRAME_BLOCKS) & 1 == 1
        };
        let live: BlockSet = (0..blocks).filter(held).map(|ordinal| ordinal..ordinal + 1).collect();
        let hashes_at = (HEADER + sealed) as u64;
        let mut offsets = vec![hashes_at + u64::from(live.count()) * 32 + TAG as u64];
        for &[_, _, len @ ..] in entries {
            let len = u32::from_le_bytes(len);
            ensure(len as usize <= 2 * FRAME_BYTES, "a frame is too long")?;
            offsets.push(offsets[offsets.len() - 1] + u64::from(len));
        }
        Ok(Self { seal, blocks, live, hashes_at, offsets })
    }

    pub(crate) fn hash_bytes(&self) -> Range<u64> {
        self.hashes_at..self.offsets[0]
    }

    /// The ordinal and hash of each live block, from the bytes at [`Layout::hash_bytes`].
    pub(crate) fn hashes(&self, sealed: &[u8]) -> Result<Vec<(u32, Hash)>, Malformed> {
        let hashes = self.seal.open(label(b'H', self.live.count(), 0), sealed)?;
        Ok(self.live.runs().flatten().zip(hashes.as_chunks().0.iter().copied()).collect())
    }

    /// The frames that cover whichever of `ordinals` the pack was made with.
    pub(crate) fn frames(&self, ordinals: Range<u32>) -> Range<u32> {
        let end = ordinals.end.min(self.blocks).div_ceil(FRAME_BLOCKS);
        (ordinals.start / FRAME_BLOCKS).min(end)..end
    }

    pub(crate) fn frame_bytes(&self, frames: Range<u32>) -> Range<u64> {
        self.offsets[frames.start as usize]..self.offsets[frames.end as usize]
    }

    /// Frame `number` within `bytes`, which start at `origin` in the pack.
    fn sealed<'a>(&self, number: u32, bytes: &'a [u8], origin: u64) -> Result<&'a [u8], Malformed> {
        part(bytes, self.frame_bytes(number..number + 1), origin)
    }

    /// Verifies `frames` from `bytes`, which start at `origin` in the pack, and gives sixteen blocks for each.
    /// Those that are not live are zeros.
    pub(crate) fn unpack(&self, frames: Range<u32>, bytes: &[u8], origin: u64) -> Result<Vec<u8>, Malformed> {
        let mut blocks = vec![0; frames.len() * FRAME_BYTES];
        self.unpack_into(frames.start, bytes, origin, &mut blocks).map(|()| blocks)
    }

    /// As [`Layout::unpack`], for as many frames from `first` as fill `blocks`.
    pub(crate) fn unpack_into(
        &self,
        first: u32,
        bytes: &[u8],
        origin: u64,
        blocks: &mut [u8],
    ) -> Result<(), Malformed> {
        for (number, out) in (first..).zip(blocks.chunks_mut(FRAME_BYTES)) {
            let mask = self.live.mask(number * FRAME_BLOCKS);
            if mask == 0 {
                out.fill(0);
                continue;
            }
            let packed = self.seal.open(label(b'F', number, mask), self.sealed(number, bytes, origin)?)?;
            let len = DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress_to_buffer(&packed, out));
            let mut held = mask.count_ones() as usize;
            ensure(len.is_ok_and(|len| len == held * BLOCK), "a frame does not decompress")?;
            for place in (0..FRAME_BLOCKS as usize).rev() {
                if held == place + 1 {
                    break;
                } else if mask >> place & 1 == 1 {
                    held -= 1;
                    out.copy_within(held * BLOCK..(held + 1) * BLOCK, place * BLOCK);
                } else {
                    out[place * BLOCK..][..BLOCK].fill(0);
                }
            }
        }
        Ok(())
    }

    /// The `whole` pack with only the blocks in `keep`, under `seal`. Untouched frames are not recompressed.
    pub(crate) fn rewrite(
        &self,
        whole: &[u8],
        keep: &BlockSet,
        seal: &Seal,
    ) -> Result<Vec<Bytes>, Malformed> {
        let hashes = self.hashes(part(whole, self.hash_bytes(), 0)?)?;
        let hashes: Vec<_> =
            hashes.into_iter().filter(|(at, _)| keep.contains(*at)).map(|kept| kept.1).collect();
        let frames = self.frames(0..self.blocks).map(|number| {
            let held = self.live.mask(number * FRAME_BLOCKS);
            match held & keep.mask(number * FRAME_BLOCKS) {
                0 => Ok(Frame::default()),
                mask if mask == held => {
                    let label = label(b'F', number, mask);
                    let packed = self.seal.open(label, self.sealed(number, whole, 0)?)?;
                    Ok(Frame { mask, bytes: seal.close(label, packed.into_owned()).into() })
                }
                mask => {
                    let all = self.unpack(number..number + 1, whole, 0)?;
                    let kept = all.chunks(BLOCK).enumerate().filter(|(place, _)| mask >> place & 1 == 1);
                    let kept: Vec<_> = kept.map(|(_, block)| block).collect();
                    Ok(Frame::sparse(seal, number, mask, &kept.concat()))
                }
            }
        });
        Ok(assemble(seal, self.blocks, &hashes, frames.collect::<Result<_, _>>()?))
    }
}

/// The `range` of a pack, within `bytes` that start at `origin`.
pub(crate) fn part(bytes: &[u8], range: Range<u64>, origin: u64) -> Result<&[u8], Malformed> {
    bytes.get((range.start - origin) as usize..(range.end - origin) as usize).ok_or(CUT_SHORT)
}
