//! Journals that are still to replay. What e2fsck makes of each is the right answer.

use crate::image::{Image, OURS, position, sample};

const BLOCK: usize = 4096;
const MAGIC: [u8; 4] = [0xC0, 0x3B, 0x39, 0x98];

/// An image whose journal holds a new folder, and three changes to `noise` of which one was revoked.
pub(crate) fn journalled(options: &str, open: &str) -> Image {
    let image = Image::new(options, "8M", |tree| sample(tree, 3));
    let later = image.copy();
    later.put("new", "from the journal");
    later.debugfs("mkdir made; cd made; write new file; cd /; rm a.txt");
    let (old, new) = (image.bytes(), later.bytes());
    let changed =
        || old.chunks(BLOCK).zip(new.chunks(BLOCK)).enumerate().skip(1).filter(|(_, (old, new))| old != new);
    image.put("changes", changed().flat_map(|(_, (_, new))| new.to_vec()).collect::<Vec<u8>>());
    let blocks = changed().map(|(block, _)| block.to_string()).collect::<Vec<_>>().join(",");
    let [escaped, revoked, last] = [0, 1, 2].map(|block| image.block_of("noise", block));
    image.put("escaped", MAGIC.repeat(BLOCK / 4));
    image.put("filler", [b'x'; BLOCK]);
    let transactions = [
        format!("-b {blocks} changes"),
        format!("-b {escaped} escaped"),
        format!("-b {revoked} filler"),
        format!("-r {revoked}"),
        format!("-b {last} filler"),
    ];
    transactions.iter().for_each(|transaction| image.debugfs(&format!("jo {open}; jw {transaction}; jc")));
    image
}

fn replayed(image: &Image) -> Image {
    let copy = image.copy();
    copy.sh("e2fsck -y -E journal_only disk || test $? = 1");
    copy
}

/// Where the last commit block is.
fn last_commit(image: &Image) -> u64 {
    let header = [MAGIC, [0, 0, 0, 2]].concat();
    (image.bytes().chunks(BLOCK).rposition(|block| block.starts_with(&header)).unwrap() * BLOCK) as u64
}

#[test]
fn a_journal_is_replayed_as_e2fsck_replays_it() {
    let narrow = "-t ext4 -b 4096 -O ^64bit";
    let plain = "-t ext4 -b 4096 -O ^metadata_csum";
    for (options, open) in
        [(OURS, "-c -v 3"), (OURS, "-c -v 2"), (narrow, "-c -v 2"), (narrow, ""), (plain, "")]
    {
        let image = journalled(options, open);
        let (untouched, noise) = (image.bytes(), image.read("noise"));
        assert_eq!(image.read("made/file"), b"from the journal");
        assert_eq!(noise[..4], MAGIC);
        assert_ne!(noise[BLOCK..2 * BLOCK], [b'x'; BLOCK]);
        assert_eq!(noise[2 * BLOCK..3 * BLOCK], [b'x'; BLOCK]);
        assert!(image.tar() == replayed(&image).tar(), "{options} {open}");
        assert!(image.tar() == replayed(&image.used_part()).tar(), "{options} {open}");
        assert!(image.diff(&replayed(&image)).is_empty());
        assert!(image.bytes() == untouched);
    }
}

#[test]
fn a_transaction_without_a_whole_commit_does_not_count() {
    for (at, bytes) in [(0, &[0; BLOCK][..]), (2000, b"torn")] {
        let image = journalled(OURS, "-c -v 3");
        let whole = image.copy();
        image.patch(last_commit(&image) + at, bytes);
        assert_eq!(image.read("made/file"), b"from the journal");
        assert_eq!(whole.diff(&image), ["~ a/twin", "~ noise"]);
        assert_ne!(image.read("noise")[2 * BLOCK..3 * BLOCK], [b'x'; BLOCK]);
    }
}

#[test]
fn a_log_that_wraps_around_its_end_is_followed() {
    let image = journalled("-t ext4 -b 4096 -O ^metadata_csum", "");
    let (expected, bytes) = (image.tar(), image.bytes());
    let places = image.sh("debugfs -R 'blocks <8>' disk");
    let places: Vec<usize> =
        places.split_whitespace().map(|block| block.parse::<usize>().unwrap() * BLOCK).collect();
    let (ring, shift) = (&places[1..], places.len() - 5);
    for (index, &from) in ring.iter().enumerate() {
        image.patch(ring[(index + shift) % ring.len()] as u64, &bytes[from..from + BLOCK]);
    }
    image.patch(places[0] as u64 + 0x1C, &(1 + shift as u32).to_be_bytes());

    assert!(replayed(&image).tar() == expected);
    assert!(image.tar() == expected);
    assert!(image.used_part().tar() == expected);
}

#[test]
fn a_damaged_copy_is_an_error_and_a_finished_log_is_not_in_use() {
    let image = journalled(OURS, "-c -v 3");
    let done = replayed(&image);
    let logged = [MAGIC, [0, 0, 0, 1]].concat();
    assert!(position(&done.bytes(), &logged).is_some());
    assert_eq!(position(&done.used_part().bytes(), &logged), None);

    image.patch(last_commit(&image) - 100, b"flipped");
    let files = image.open();
    let error = files.archive(&files.lookup(b"/").unwrap(), std::io::sink()).unwrap_err();
    assert!(error.to_string().contains("journal holds a block with a wrong checksum"), "{error}");
}
