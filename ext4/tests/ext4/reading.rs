//! Sound file systems.

use slipway_ext4::{Error, Kind};

use crate::image::{Image, OURS, position, sample};

/// Small groups, so that a small image has several blocks of descriptors.
const LAYOUTS: [&str; 5] = [
    OURS,
    "-t ext4 -b 1024 -g 512 -N 1024 -J size=1 -O ^resize_inode,meta_bg",
    "-t ext4 -b 1024 -g 512 -N 1024 -J size=1 -O ^resize_inode,^flex_bg,^64bit,sparse_super2",
    "-t ext4 -b 2048 -g 1024 -N 1024 -O ^has_journal",
    "-t ext3 -b 1024 -I 128",
];

#[test]
fn every_layout_gives_back_the_tree_that_it_was_made_from() {
    for layout in LAYOUTS {
        let image = Image::new(layout, "24M", |tree| sample(tree, 700));
        // Gives the large folder an index.
        image.sh("e2fsck -fyD disk || test $? = 1");
        image.put("tar", image.tar());
        image.sh(
            "mkdir out && tar -xpf tar -C out && rmdir out/lost+found && diff -r --no-dereference tree out",
        );
        let about = |tree| image.sh(&format!("cd {tree} && find . -type f -printf '%p %m %n %Ts\\n' | sort"));
        assert_eq!(about("out"), about("tree"), "{layout}");
    }
}

#[test]
fn the_blocks_in_use_are_those_that_dumpe2fs_does_not_call_free() {
    for layout in LAYOUTS {
        let image = Image::new(layout, "24M", |tree| sample(tree, 100));
        image.debugfs("rm many/file-0010; rm many/file-0012; rm sparse");
        let report = image.sh("dumpe2fs disk");
        let number = |name: &str| {
            report
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .map(|value| value.trim().parse::<u64>().unwrap())
        };
        let size = number("Block size:").unwrap();
        let mut used = vec![true; number("Block count:").unwrap() as usize];
        let free = report.lines().filter_map(|line| line.strip_prefix("  Free blocks: "));
        for run in free.flat_map(|runs| runs.split(", ")).filter(|run| !run.is_empty()) {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            used[first.parse().unwrap()..=last.parse().unwrap()].fill(false);
        }
        for range in image.open().in_use().unwrap() {
            let blocks = &mut used[(range.start / size) as usize..(range.end / size) as usize];
            assert!(blocks.iter().all(|&used| used), "{layout}: {range:?} is free");
            blocks.fill(false);
        }
        let log = number("Total journal blocks:").map_or(0, |blocks| blocks - 1);
        assert_eq!(used.iter().filter(|&&used| used).count() as u64, log, "{layout}");

        let copy = image.used_part();
        copy.sh("e2fsck -fn disk");
        assert!(copy.tar() == image.tar(), "{layout}");
    }
}

#[test]
fn a_deleted_file_is_not_in_use_even_under_reserved_blocks() {
    let image =
        Image::new(OURS, "16M", |tree| std::fs::write(tree.join("key"), "a secret ".repeat(3000)).unwrap());
    let block = image.block_of("key", 0);
    image.debugfs("rm key; write /dev/null reserved; fallocate reserved 0 2; sif reserved size 12288");
    assert!(image.sh("debugfs -R 'bmap reserved 0' disk").starts_with(&block.to_string()));

    assert!(position(&image.bytes(), b"a secret").is_some());
    assert_eq!(image.read("reserved"), [0; 12288]);
    assert_eq!(position(&image.used_part().bytes(), b"a secret"), None);
}

#[test]
fn paths_follow_links_and_stay_inside() {
    let image = Image::new(OURS, "16M", |tree| sample(tree, 0));
    image.debugfs("symlink round round");
    for path in ["short/c/note", "/a/long", "../../a//b/./c/note", "short/../b/c/note"] {
        assert_eq!(image.read(path), b"note", "{path}");
    }
    let files = image.open();
    let refusal = |path: &str| files.lookup(path.as_bytes()).unwrap_err().to_string();
    assert_eq!(refusal("/a/nothing"), "/a/nothing: No such file or directory");
    assert_eq!(refusal("noise/x"), "noise/x: Not a directory");
    assert_eq!(refusal("round"), "round: Too many levels of symbolic links");

    let listed = files.walk(&files.lookup(b"a").unwrap(), false).unwrap().map(Result::unwrap);
    let listed: Vec<_> =
        listed.map(|entry| (String::from_utf8(entry.path).unwrap(), entry.inode.kind)).collect();
    assert_eq!(
        listed,
        [("b".into(), Kind::Folder), ("long".into(), Kind::Symlink), ("twin".into(), Kind::File)]
    );
}

#[test]
fn a_diff_has_what_changed_and_nothing_that_only_moved_or_was_touched() {
    let before = Image::new(OURS, "16M", |tree| sample(tree, 3));
    let after = before.copy();
    assert!(before.diff(&after).is_empty());

    after.put("one", "1");
    after.debugfs("rm a/b/c/note; rmdir a/b/c; mkdir a/new; cd a/new; write one file; cd /many");
    after.debugfs("cd many; rm file-0001; write /dev/null filler; fallocate filler 0 0; write one file-0001");
    after.debugfs("sif empty mode 0100600; sif a.txt mtime 20300101; rm short; symlink short a/c");
    // In place, with the same size and times.
    after.patch(after.block_of("noise", 70) * 4096, b"other");
    let expected = [
        "- a/b/c",
        "- a/b/c/note",
        "+ a/new",
        "+ a/new/file",
        "~ a/twin",
        "~ empty",
        "+ many/filler",
        "~ noise",
        "~ short",
    ];
    assert_eq!(before.diff(&after), expected);
}

#[test]
fn other_disks_are_named_as_such() {
    let image = Image::new("-t ext4 -O bigalloc", "16M", |_| {});
    assert!(matches!(image.try_open(), Err(Error::Unsupported("bigalloc"))));
    image.patch(1024, &[0; 1024]);
    assert!(matches!(image.try_open(), Err(Error::NotExt4)));
}
