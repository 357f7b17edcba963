//! Empties the pipes that background processes hold after their command has ended.
//!
//! Closing such a pipe would kill its writer with SIGPIPE, and leaving it unread would stall it. One
//! thread, started on first need, serves them all.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::buffer::spare_capacity;
use rustix::event::epoll;

use crate::agent::failure::{Context, log};
use crate::agent::lock;

static DRAIN: Mutex<Option<Arc<Drain>>> = Mutex::new(None);

struct Drain {
    epoll: OwnedFd,
    pipes: Mutex<HashMap<u64, OwnedFd>>,
}

pub(super) fn discard(pipe: OwnedFd) {
    log(add(pipe).context("keeping a background process's output open"));
}

fn add(pipe: OwnedFd) -> std::io::Result<()> {
    let mut slot = lock(&DRAIN);
    let drain = match &*slot {
        Some(drain) => drain,
        None => {
            let drain = Arc::new(Drain {
                epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
                pipes: Mutex::default(),
            });
            let shared = drain.clone();
            std::thread::Builder::new().spawn(move || shared.run())?;
            slot.insert(drain)
        }
    };
    let (key, mut pipes) = (pipe.as_raw_fd() as u64, lock(&drain.pipes));
    epoll::add(&drain.epoll, &pipe, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?;
    pipes.insert(key, pipe);
    Ok(())
}

impl Drain {
    fn run(&self) {
        let (mut events, mut scratch) = (Vec::with_capacity(16), vec![0; 64 << 10]);
        loop {
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), None);
            for key in events.drain(..).map(|event| event.data.u64()) {
                let mut pipes = lock(&self.pipes);
                if let Some(pipe) =
                    pipes.get(&key).filter(|pipe| rustix::io::read(pipe, &mut scratch[..]) == Ok(0))
                {
                    let _ = epoll::delete(&self.epoll, pipe);
                    pipes.remove(&key);
                }
            }
        }
    }
}
