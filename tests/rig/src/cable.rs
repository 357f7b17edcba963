//! A relay on loopback to one PostgreSQL server, which counts statements and can be cut.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex};

use crate::door::Door;

/// Asks for TLS, which the server declines. The real first message comes after it.
const SSL_REQUEST: [u8; 4] = 80_877_103_u32.to_be_bytes();

#[derive(Default)]
struct Shared {
    cut: Mutex<bool>,
    mended: Condvar,
    statements: AtomicU64,
}

pub struct Cable {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _door: Door,
}

impl Cable {
    pub fn to(server: SocketAddr) -> Self {
        assert!(server.ip().is_loopback());
        let shared = Arc::<Shared>::default();
        let serving = shared.clone();
        let door = Door::open(move |client| drop(serving.join(client, server)));
        Self { address: door.address, shared, _door: door }
    }

    /// From now on nothing arrives either way, and neither end is told.
    pub fn cut(&self) {
        *self.shared.cut.lock() = true;
    }

    /// What was held up arrives now, as it would from TCP's retries.
    pub fn mend(&self) {
        *self.shared.cut.lock() = false;
        self.shared.mended.notify_all();
    }

    /// How many statements have been run since the last call, `BEGIN` and `COMMIT` included.
    pub fn take_count(&self) -> u64 {
        self.shared.statements.swap(0, Ordering::Relaxed)
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.mend();
    }
}

impl Shared {
    fn join(&self, client: &TcpStream, server: SocketAddr) -> io::Result<()> {
        let server = &TcpStream::connect(server)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (mut unread, mut started) = (Vec::new(), false);
        std::thread::scope(|scope| {
            scope.spawn(|| self.pass(server, client, |_| {}));
            self.pass(client, server, |bytes| {
                unread.extend_from_slice(bytes);
                self.count(&mut unread, &mut started);
            });
        });
        Ok(())
    }

    fn pass(&self, mut from: &TcpStream, mut to: &TcpStream, mut see: impl FnMut(&[u8])) {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            self.mended.wait_while(&mut self.cut.lock(), |cut| *cut);
            see(&buffer[..length]);
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                return drop(to.shutdown(Shutdown::Both));
            }
        }
    }

    /// A message is a letter, which those before the start lack, and a length that counts itself.
    fn count(&self, unread: &mut Vec<u8>, started: &mut bool) {
        while let Some(length) = unread.get(usize::from(*started)..).and_then(<[u8]>::first_chunk)
            && let end = usize::from(*started) + u32::from_be_bytes(*length) as usize
            && unread.len() >= end
        {
            // A simple query, or the execution of a prepared one.
            if *started && matches!(unread[0], b'Q' | b'E') {
                self.statements.fetch_add(1, Ordering::Relaxed);
            }
            *started |= unread.get(4..8) != Some(&SSL_REQUEST);
            unread.drain(..end);
        }
    }
}
