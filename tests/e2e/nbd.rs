//! The least of an NBD client, for a caller that must know exactly which requests were answered.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

pub(crate) struct Nbd(UnixStream);

impl Nbd {
    pub(crate) fn connect(socket: &Path) -> io::Result<Self> {
        let mut stream = UnixStream::connect(socket)?;
        stream.read_exact(&mut [0; 18])?;
        // The flags, then NBD_OPT_EXPORT_NAME with the empty name.
        stream.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0")?;
        stream.read_exact(&mut [0; 10])?;
        Ok(Self(stream))
    }

    fn call(&mut self, command: u32, offset: usize, len: usize, data: &[u8]) -> io::Result<()> {
        let head = [0x2560_9513, command, 0, 0, (offset >> 32) as u32, offset as u32, len as u32];
        self.0.write_all(&[head.map(u32::to_be_bytes).as_flattened(), data].concat())?;
        let mut reply = [0; 16];
        self.0.read_exact(&mut reply)?;
        match reply[7] {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno.into())),
        }
    }

    pub(crate) fn read(&mut self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        self.call(0, offset, len, &[])?;
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.call(1, offset, bytes.len(), bytes)
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.call(3, 0, 0, &[])
    }
}
