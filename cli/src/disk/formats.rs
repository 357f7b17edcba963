//! Knows the files that people mistake for raw images, by their magic numbers.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const SECTOR: u64 = 512;

/// An offset, the bytes there, and what that makes the file.
type Magic = (usize, &'static [u8], &'static str);

const IMAGES: &[Magic] = &[
    (0, b"QFI\xfb", "a qcow2 image"),
    (0, b"QED\0", "a QED image"),
    (0, b"KDMV", "a VMDK image"),
    (0, b"COWD", "a VMDK image"),
    (0, b"# Disk DescriptorFile", "a VMDK descriptor"),
    (0, b"vhdxfile", "a VHDX image"),
    (0, b"conectix", "a VHD image"),
    (0, b"WithoutFreeSpace", "a Parallels image"),
    (0, b"WithouFreSpacExt", "a Parallels image"),
    (64, b"\x7f\x10\xda\xbe", "a VDI image"),
];
/// These are known by their last sector.
const TRAILERS: &[Magic] = &[(0, b"conectix", "a VHD image"), (0, b"koly\0\0\0\x04", "a DMG image")];
const ARCHIVES: &[Magic] = &[
    (0, b"\x1f\x8b\x08", "compressed with gzip"),
    (0, b"\xfd7zXZ\0", "compressed with xz"),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (0, b"\x04\x22\x4d\x18", "compressed with lz4"),
    (4, b"1AY&SY", "compressed with bzip2"),
    (0, b"PK\x03\x04", "a zip archive"),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7z archive"),
    (0, b"\x3a\xff\x26\xed", "an Android sparse image"),
    (257, b"ustar", "a tar archive"),
];

/// What the file is and how to get a raw image from it, unless it looks like one already.
pub(super) fn foreign(file: &File, size: u64) -> io::Result<Option<(&'static str, &'static str)>> {
    let sector = |offset| {
        let mut bytes = vec![0; size.min(SECTOR) as usize];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    };
    let (first, last) = (sector(0)?, sector(size.saturating_sub(SECTOR))?);
    let find = |known: &[Magic], bytes: &[u8]| {
        let found =
            known.iter().find(|(at, magic, _)| bytes.get(*at..).is_some_and(|rest| rest.starts_with(magic)));
        found.map(|(.., what)| *what)
    };
    let image = find(IMAGES, &first).or_else(|| find(TRAILERS, &last));
    let image = image.map(|what| (what, "convert it with `qemu-img convert -O raw`"));
    Ok(image.or_else(|| find(ARCHIVES, &first).map(|what| (what, "unpack it first"))))
}
