//! File systems that no kernel would write.

use std::cell::RefCell;
use std::io;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use slipway_ext4::{FileSystem, Result, Source};

use crate::image::{Image, OURS, Random, position, sample};
use crate::journal::journalled;

fn check(files: &FileSystem) -> Result<()> {
    files.check_archive(&files.lookup(b"/")?)
}

#[track_caller]
fn refused(image: &Image, why: &str) {
    let error = image.try_open().and_then(|files| check(&files)).unwrap_err().to_string();
    assert!(error.contains(why), "expected {why:?} in: {error}");
}

#[test]
fn each_impossible_structure_is_named() {
    let sound = Image::new(OURS, "8M", |tree| sample(tree, 3));
    let cases = [
        ("ln /a /a/b/c/up", "in two places, or in itself"),
        ("ln /a/b /many/again", "in two places, or in itself"),
        ("sif noise size 0x7fffffffffffffff", "larger than any file can be"),
        ("sif noise size 0x10000000000", "larger than the whole disk"),
        ("sif many size 0x10000000000", "folder larger than the disk"),
        ("sif short size 100000", "link of an impossible length"),
        ("sif noise block[5] 0xfffffff0", "blocks outside the file system"),
        ("sif noise block[0] 0xfffff30a", "broken extent tree"),
        ("sif noise links_count 0", "was deleted"),
        ("sif noise mode 0", "no known kind"),
        ("ssv blocks_count 0xffffffffffff", "larger than the disk"),
        ("ssv inodes_per_group 0", "impossible size of group"),
        ("ssv inode_size 3", "impossible size of inode"),
        ("set_bg 0 inode_table 0xffffffffffffffff", "past the end of the disk"),
    ];
    for (command, why) in cases {
        let image = sound.copy();
        image.debugfs(command);
        refused(&image, why);
    }

    let name = position(&sound.bytes(), b"file-0001").unwrap();
    let patches = [
        (name, &b"../../etc"[..], "impossible name"),
        (name, b"file\0", "impossible name"),
        (name, b"file-0002", "one name in it twice"),
        (name - 4, &[0, 0], "broken entry"),
        (name - 8, &[0xff; 4], "does not exist"),
    ];
    for (offset, bytes, why) in patches {
        let image = sound.copy();
        image.patch(offset, bytes);
        refused(&image, why);
    }
}

#[test]
fn trees_of_blocks_that_lead_to_themselves_end() {
    let image = Image::new(OURS, "8M", |tree| sample(tree, 0));
    let block = image.block_of("noise", 0) as u32;
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    image.patch(u64::from(block) * 4096, &words(&[0x1_F30A, 0x1_0004, 0, 0, block, 0]));
    image.debugfs(&format!("sif noise block[1] 0x20004; sif noise block[4] {block}; sif noise block[5] 0"));
    refused(&image, "broken extent tree");

    // A billion blocks, from one that lists itself at every level.
    image.patch(u64::from(block) * 4096, &words(&[block; 1024]));
    let cleared = (0..6).map(|word| format!("sif noise block[{word}] 0; ")).collect::<String>();
    image.debugfs(&format!("{cleared}sif noise flags 0; sif noise block[TIND] {block}"));
    refused(&image, "more than two million pieces");
}

#[test]
fn a_path_without_end_is_refused() {
    let image = Image::new(OURS, "8M", |_| {});
    let name = "d".repeat(250);
    image.debugfs(&format!("mkdir {name}; cd {name}; ").repeat(70));
    refused(&image, "longer than 16 KiB");
}

#[derive(Clone)]
struct Memory(Rc<RefCell<Vec<u8>>>);

impl Source for Memory {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.borrow().len() as u64)
    }

    /// Panics at a read outside the disk.
    fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        assert!(len <= 1 << 20);
        Ok(self.0.borrow()[offset as usize..][..len].to_vec())
    }
}

/// `FUZZ_ROUNDS` and `FUZZ_SEED` make this a longer or another run.
#[test]
fn random_damage_gives_a_result_or_an_error() {
    let setting = |name, default| std::env::var(name).map_or(default, |value: String| value.parse().unwrap());
    let (rounds, seed) = (setting("FUZZ_ROUNDS", 1000), setting("FUZZ_SEED", 1));
    let images = [
        journalled(OURS, "-c -v 3"),
        journalled("-t ext4 -b 4096 -O ^metadata_csum,^64bit", ""),
        Image::new("-t ext3 -b 1024", "4M", |tree| sample(tree, 3)),
    ];
    for (number, image) in images.iter().enumerate() {
        let (original, sound) = (image.bytes(), image.open());
        // Metadata is sparse and files' contents are not, so damage goes near bytes that have zeros around them.
        let sparse =
            |&at: &usize| (1..14).contains(&original[at..at + 16].iter().filter(|&&byte| byte != 0).count());
        let targets: Vec<usize> = (0..original.len()).step_by(16).filter(sparse).collect();
        let (disk, mut random) = (Memory(Rc::new(RefCell::new(original.clone()))), Random(seed * 7919 + 1));
        let mut refusals = 0;
        for round in 0..rounds {
            let places: Vec<usize> = (0..=random.below(12))
                .map(|_| targets[random.below(targets.len())] + random.below(7) * 2)
                .collect();
            for &at in &places {
                let values =
                    [vec![0; 4], vec![0xff; 4], vec![0xff; 2], vec![1], random.bytes(1), random.bytes(4)];
                let value = &values[random.below(values.len())];
                disk.0.borrow_mut()[at..at + value.len()].copy_from_slice(value);
            }
            let read = || {
                let files = FileSystem::open(disk.clone())?;
                let everything = std::slice::from_ref(&(0..u64::MAX));
                let compared = sound.diff(&files, everything, |_| ControlFlow::Continue(()));
                let archived = files.archive(&files.lookup(b"/")?, io::sink());
                files.in_use().and(files.lookup(b"short/../long")).and(compared).and(archived)
            };
            let outcome = catch_unwind(AssertUnwindSafe(read));
            refusals += u64::from(
                outcome.unwrap_or_else(|_| panic!("seed {seed}, image {number}, round {round}")).is_err(),
            );
            places
                .iter()
                .for_each(|&at| disk.0.borrow_mut()[at..at + 4].copy_from_slice(&original[at..at + 4]));
        }
        assert!((rounds / 10..rounds).contains(&refusals), "{refusals} of {rounds} were refused");
    }
}
