//! A listener on loopback that gives each client a thread, until it is dropped.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct Door {
    pub(crate) address: SocketAddr,
    closed: Arc<AtomicBool>,
}

impl Door {
    pub(crate) fn open(serve: impl FnOnce(&TcpStream) + Clone + Send + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let door = Self { address: listener.local_addr().unwrap(), closed: Arc::default() };
        let closed = door.closed.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !closed.load(Ordering::SeqCst)) {
                let serve = serve.clone();
                std::thread::spawn(move || serve(&client));
            }
        });
        door
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::SeqCst);
        let _wakes_the_listener = TcpStream::connect(self.address);
    }
}
