//! Reads the entries of a tar that may be hostile or compressed, in bounded memory.
//!
//! The tar crate's own iterator takes long names of any length into memory, and splits pax records at
//! newlines, which binary attributes such as `security.capability` can contain.

use std::io::{self, BufRead, BufReader, Read};

use tar::{EntryType, Header};

use crate::error::{Error, bad, shown};

const BLOCK: u64 = 512;
/// For one entry's long names and attributes together.
const MAX_EXTENSIONS: u64 = 1 << 20;

pub(crate) type Bytes = Vec<u8>;

#[derive(Default)]
pub(crate) struct Metadata {
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) modified: u64,
    pub(crate) attributes: Vec<(String, Bytes)>,
}

pub(crate) struct Entry {
    pub(crate) kind: EntryType,
    pub(crate) path: Bytes,
    pub(crate) target: Bytes,
    pub(crate) size: u64,
    pub(crate) device: (u32, u32),
    pub(crate) metadata: Metadata,
}

/// Recognises the compression by its first bytes.
pub(crate) fn decompressed<'a>(input: impl Read + 'a) -> Result<Box<dyn Read + 'a>, Error> {
    let mut input = BufReader::with_capacity(1 << 16, input);
    Ok(match input.fill_buf().map_err(unreadable)? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(input).map_err(unreadable)?),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, ..] => {
            return Err(bad("only gzip and zstd compression are supported: decompress the tar first"));
        }
        _ => Box::new(input),
    })
}

/// Calls `visit` with each entry and its contents.
pub(crate) fn read(
    mut tar: impl Read,
    mut visit: impl FnMut(Entry, &mut dyn Read) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut records = Vec::<(Bytes, Bytes)>::new();
    let mut extension_bytes = 0_u64;
    while let Some(header) = header(&mut tar).map_err(unreadable)? {
        let kind = header.entry_type();
        let mut size = header.entry_size().map_err(unreadable)?;
        if kind.is_gnu_longname() || kind.is_gnu_longlink() || matches!(kind.as_byte(), b'x' | b'g') {
            extension_bytes = extension_bytes.saturating_add(size).saturating_add(BLOCK);
            if extension_bytes > MAX_EXTENSIONS {
                return Err(bad("an entry of the tar has more than 1 MiB of names and attributes"));
            }
            let mut body = vec![0; size as usize];
            tar.read_exact(&mut body).map_err(unreadable)?;
            let name = || body.split(|&byte| byte == 0).next().unwrap_or_default().to_vec();
            match kind {
                EntryType::GNULongName => records.push((b"path".into(), name())),
                EntryType::GNULongLink => records.push((b"linkpath".into(), name())),
                EntryType::XHeader => records.extend(pax_records(&body).ok_or_else(malformed_pax)?),
                _ => {}
            }
        } else {
            extension_bytes = 0;
            let entry = entry(&header, std::mem::take(&mut records))?;
            size = entry.size;
            let mut contents = tar.by_ref().take(size);
            let path = shown(&entry.path);
            visit(entry, &mut contents).map_err(|error| match error {
                Error::BadImage(why) => bad(format!("{path:?} in the image: {why}")),
                error => error,
            })?;
            io::copy(&mut contents, &mut io::sink()).map_err(unreadable)?;
        }
        // Some tools leave out the padding after the last file.
        let padding = (BLOCK - size % BLOCK) % BLOCK;
        io::copy(&mut tar.by_ref().take(padding), &mut io::sink()).map_err(unreadable)?;
    }
    // A compressed stream has its checksum at the very end.
    io::copy(&mut tar.take(MAX_EXTENSIONS), &mut io::sink()).map(drop).map_err(unreadable)
}

fn header(tar: &mut impl Read) -> io::Result<Option<Header>> {
    let mut block = Vec::with_capacity(BLOCK as usize);
    tar.take(BLOCK).read_to_end(&mut block)?;
    if block.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    if block.len() < BLOCK as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut header = Header::from_byte_slice(&block).clone();
    let recorded = header.cksum().ok();
    header.set_cksum();
    if recorded != header.cksum().ok() {
        return Err(io::Error::other("a header's checksum is wrong"));
    }
    Ok(Some(header))
}

/// Each is `LENGTH KEY=VALUE\n`, where the length counts all of it.
fn pax_records(mut body: &[u8]) -> Option<Vec<(Bytes, Bytes)>> {
    let mut records = Vec::new();
    while !body.is_empty() {
        let space = body.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = body.split_at_checked(str::from_utf8(&body[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.push((pair[..equals].to_vec(), pair[equals + 1..].to_vec()));
        body = rest;
    }
    Some(records)
}

fn entry(header: &Header, records: Vec<(Bytes, Bytes)>) -> Result<Entry, Error> {
    let sparse = || bad("sparse files are not supported: make the tar without --sparse");
    // Some tools leave a field empty to mean zero.
    let (mut uid, mut gid) = (header.uid().unwrap_or(0), header.gid().unwrap_or(0));
    let device = |number: io::Result<Option<u32>>| number.ok().flatten().unwrap_or(0);
    let mut entry = Entry {
        kind: header.entry_type(),
        path: header.path_bytes().into_owned(),
        target: header.link_name_bytes().unwrap_or_default().into_owned(),
        size: header.entry_size().map_err(unreadable)?,
        device: (device(header.device_major()), device(header.device_minor())),
        metadata: Metadata {
            mode: header.mode().map_err(unreadable)? & 0o7777,
            modified: header.mtime().unwrap_or(0),
            ..Metadata::default()
        },
    };
    for (key, value) in records {
        let number = || str::from_utf8(&value).ok()?.split('.').next()?.parse::<u64>().ok();
        match &*String::from_utf8_lossy(&key) {
            "path" => entry.path = value,
            "linkpath" => entry.target = value,
            "size" => entry.size = number().ok_or_else(malformed_pax)?,
            "uid" => uid = number().ok_or_else(malformed_pax)?,
            "gid" => gid = number().ok_or_else(malformed_pax)?,
            "mtime" => entry.metadata.modified = number().unwrap_or(0),
            key if key.starts_with("GNU.sparse.") => return Err(sparse()),
            key => {
                let name = key.strip_prefix("SCHILY.xattr.").filter(|name| is_kept(name));
                entry.metadata.attributes.extend(name.map(|name| (name.to_owned(), value)));
            }
        }
    }
    let id = |id: u64| id.try_into().map_err(|_| bad(format!("{id} is too large for a user or group id")));
    (entry.metadata.uid, entry.metadata.gid) = (id(uid)?, id(gid)?);
    match entry.kind {
        EntryType::GNUSparse => return Err(sparse()),
        EntryType::Regular | EntryType::Continuous if !entry.path.ends_with(b"/") => {}
        EntryType::Regular => (entry.kind, entry.size) = (EntryType::Directory, 0),
        // Whatever their headers say, other entries have no contents.
        _ => entry.size = 0,
    }
    Ok(entry)
}

/// Linux's own namespaces, less what describes only the machine that made the tar.
fn is_kept(attribute: &str) -> bool {
    let starts_with = |starts: &[&str]| starts.iter().any(|start| attribute.starts_with(start));
    starts_with(&["user.", "trusted.", "security.", "system.posix_acl_"])
        && !starts_with(&["user.overlay.", "trusted.overlay.", "security.selinux"])
}

fn malformed_pax() -> Error {
    bad("the tar has a malformed pax header")
}

pub(crate) fn unreadable(error: io::Error) -> Error {
    let why = shown(Error::chain(&error).as_bytes());
    bad(format!("the archive is damaged, cut short or not a tar: {}", why.escape_debug()))
}
