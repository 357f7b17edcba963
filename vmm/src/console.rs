//! The console's log: a ring in a file, so that a guest can never fill the host's disk with it.
//!
//! A zero byte follows the newest text, and whatever follows that is the oldest.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;

const CAPACITY: usize = 256 << 10;
const LONGEST_LINE: usize = 512;

/// Clones write whole lines to the same log.
#[derive(Clone)]
pub(crate) struct Console {
    /// The file, and where its newest text ends.
    log: Arc<Mutex<(File, usize)>>,
    line: Vec<u8>,
}

impl Console {
    pub(crate) fn new(file: File) -> Self {
        Self { log: Arc::new(Mutex::new((file, 0))), line: Vec::new() }
    }

    /// Writes out an unfinished line too. A log that cannot be written is no reason to stop a guest.
    pub(crate) fn write_out(&mut self) {
        if self.line.is_empty() {
            return;
        }
        self.line.push(0);
        let (file, position) = &mut *self.log.lock();
        let (here, wrapped) = self.line.split_at(self.line.len().min(CAPACITY - *position));
        let _ = file.write_all_at(here, *position as u64);
        let _ = file.write_all_at(wrapped, 0);
        *position = (*position + self.line.len() - 1) % CAPACITY;
        self.line.clear();
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes.iter().filter(|&&byte| byte != 0 && byte != b'\r') {
            self.line.push(byte);
            if byte == b'\n' || self.line.len() == LONGEST_LINE {
                self.write_out();
            }
        }
        Ok(bytes.len())
    }

    /// The UART flushes after every byte, which is too often for a file.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The last 256 KiB that a machine wrote to its console, oldest first.
pub fn read_console(file: &File) -> io::Result<Vec<u8>> {
    let mut ring = vec![0; file.metadata()?.len().min(CAPACITY as u64) as usize];
    file.read_exact_at(&mut ring, 0)?;
    if let Some(end) = ring.iter().position(|&byte| byte == 0) {
        ring.rotate_left(end);
        ring.retain(|&byte| byte != 0);
    }
    Ok(ring)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_only_its_end() {
        let file = tempfile::tempfile().unwrap();
        let mut console = Console::new(file.try_clone().unwrap());
        let text: String = (0..7000).map(|line| format!("{line:0100}\n")).collect();
        console.write_all(&text.as_bytes()[..202]).unwrap();
        assert_eq!(read_console(&file).unwrap(), text.as_bytes()[..202]);
        console.write_all(&text.as_bytes()[202..]).unwrap();
        assert_eq!(file.metadata().unwrap().len(), CAPACITY as u64);
        assert!(read_console(&file).unwrap() == text.as_bytes()[text.len() - (CAPACITY - 1)..]);
    }
}
