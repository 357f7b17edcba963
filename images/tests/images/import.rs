use slipway_images::Error;
use tar::EntryType;

use crate::disk::Disk;
use crate::oci::{Image, Tar, digest, gzip};

#[tokio::test]
async fn layers_merge_and_deleted_files_stay_deleted() {
    let image = Image::new("amd64");
    for archive in [image.layout().bytes(), gzip(&image.docker_save().bytes())] {
        let (disk, defaults) = Disk::import(&archive).await.unwrap();
        Image::assert_is(&disk, &defaults);
    }
}

#[tokio::test]
async fn a_root_tar_keeps_owners_modes_links_and_attributes() {
    // Its bits for CAP_DAC_OVERRIDE and CAP_FOWNER make a newline.
    let capability = [&[1, 0, 0, 2, b'\n'][..], &[0; 15]].concat();
    let long = format!("{}/ő {}", "folder".repeat(30), "name".repeat(50));
    let target = format!("..//{}/.", "x".repeat(200));
    let archive = Tar::new()
        .folder("./")
        .folder("./etc/")
        .entry(EntryType::Regular, "owned", b"", |header| {
            header.set_uid(1234);
            header.set_gid(5678);
        })
        .pax("uid", b"4000000")
        .file("large-owner", "")
        .pax("SCHILY.xattr.security.capability", &capability)
        .entry(EntryType::Regular, "/setuid", b"program", |header| header.set_mode(0o4755))
        .link(EntryType::Link, "etc/twin", "./setuid")
        .pax("SCHILY.xattr.user.a \"note\"", b"text")
        .file("odd \" name", "")
        .file(&long, "far")
        .link(EntryType::Link, "near", &long)
        .link(EntryType::Symlink, "untidy", &target)
        .entry(EntryType::Fifo, "fifo", b"", |_| {})
        .entry(EntryType::Char, "null", b"", |header| {
            header.set_device_major(1).and(header.set_device_minor(3)).unwrap();
        })
        .file("lost+found/file", "found")
        .file("manifest.json", "[]");
    let (disk, defaults) = Disk::import(&archive.bytes()).await.unwrap();

    assert_eq!((&*defaults.user, &*defaults.cwd), ("0", "/"));
    assert_eq!(disk.stat("/etc").1, "040755/0/0");
    assert_eq!(disk.stat("/owned").1, "100755/1234/5678");
    assert_eq!(disk.stat("/large-owner").1, "100755/4000000/0");
    assert_eq!(disk.stat("/setuid").1, "104755/0/0");
    assert_eq!(disk.stat("/setuid"), disk.stat("/etc/twin"));
    assert_eq!(
        disk.ask("ea_get -V /setuid security.capability").as_bytes(),
        [&capability[..], b"\n"].concat()
    );
    assert_eq!(disk.ask(r#"ea_get -V "/odd "" name" "user.a ""note""""#).trim_end(), "text");
    assert_eq!(disk.read("/near"), "far");
    assert_eq!(disk.read(&format!("\"/{long}\"")), "far");
    assert_eq!(disk.read("/untidy"), target);
    assert_eq!(disk.stat("/fifo").1, "010755/0/0");
    assert!(disk.ask("stat /null").contains("major/minor number: 01:03"));
    assert_eq!(disk.read("/lost+found/file"), "found");
}

#[tokio::test]
async fn many_small_files_get_enough_inodes() {
    let files = (0..20_000).fold(Tar::new(), |tar, i| tar.file(&format!("{}/{i}", i % 200), ""));
    let (disk, _) = Disk::import(&files.bytes()).await.unwrap();
    assert_eq!(disk.list("/7").split(' ').count(), 100);
}

#[tokio::test]
async fn a_bad_archive_is_refused_with_its_reason() {
    let image = Image::new("amd64");
    let first_layer = format!("blobs/{}", digest(&image.layers[0]).replace(':', "/"));
    let other_layer = Tar::new().file("other", "").bytes();
    let whole = Tar::new().file("file", [1; 5000]).bytes();
    let mut bad_checksum = gzip(&whole);
    *bad_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    let (mut crowded, mut empty) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    empty.set_size(0);
    empty.set_mode(0);
    (0..=100_000).for_each(|name| crowded.append_data(&mut empty, name.to_string(), &[][..]).unwrap());
    let tar = Tar::new;
    let cases = [
        (Vec::new(), "no files"),
        (crowded.into_inner().unwrap(), "100000 names"),
        (b"plain text\n".repeat(100), "not a tar"),
        (b"\xfd7zXZ\0".repeat(100), "only gzip and zstd"),
        (whole[..3000].to_vec(), "cut short"),
        (bad_checksum, "damaged"),
        (tar().file("../outside", "").bytes(), "`..`"),
        (tar().file(&"n".repeat(256), "").bytes(), "no such name"),
        (tar().file(&"n/".repeat(1 << 20), "").bytes(), "1 MiB"),
        (tar().file("file", "").file("file/child", "").bytes(), "not a folder"),
        (tar().link(EntryType::Symlink, "loop", "loop").file("loop/file", "").bytes(), "symbolic links"),
        (tar().link(EntryType::Link, "link", "/etc/passwd").bytes(), "hard link"),
        (tar().pax("size", b"999999999999999").file("huge", "").bytes(), "64 GiB"),
        (tar().pax("SCHILY.xattr.user.a", b"").file("two\nlines", "").bytes(), "oddly named"),
        (image.layout().file(&first_layer, &other_layer).bytes(), "does not have that digest"),
        (image.docker_save().file("one/layer.tar", &other_layer).bytes(), "does not have that digest"),
        (image.layout().folder(&first_layer).bytes(), "lacks its part"),
        (Image::new("arm64").layout().bytes(), "linux/arm64"),
        (Image::new("arm64").docker_save().bytes(), "linux/arm64"),
    ];
    for (archive, reason) in cases {
        match Disk::import(&archive).await.err() {
            Some(Error::BadImage(why)) => assert!(why.contains(reason), "{why:?} should say {reason:?}"),
            other => panic!("{other:?} should say {reason:?}"),
        }
    }
}
