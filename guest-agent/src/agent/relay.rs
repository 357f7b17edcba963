//! Joins a stream to a TCP port in the guest. Each direction has its own back-pressure and its own end.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use super::channel::{Channel, poll};
use super::failure::{Context, Result};

const BUFFER: usize = 256 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn connect(channel: &mut Channel, own_address: Option<Ipv4Addr>, port: u16) -> Result {
    let dial = |address: IpAddr| TcpStream::connect_timeout(&(address, port).into(), CONNECT_TIMEOUT);
    let peer = (own_address.and_then(|address| dial(address.into()).ok()))
        .map_or_else(|| dial(Ipv4Addr::LOCALHOST.into()), Ok)
        .or_else(|refusal| dial(Ipv6Addr::LOCALHOST.into()).map_err(|_| refusal))
        .and_then(|peer| peer.set_nodelay(true).map(|()| peer))
        .context(format_args!("connecting to port {port}"))?;
    channel.reply(&())?;
    // From here on the stream carries no frames, so an error can only close it.
    let _ = relay([channel.as_fd(), peer.as_fd()]);
    Ok(())
}

fn relay(sockets: [BorrowedFd; 2]) -> Option<()> {
    let mut flows = [Flow::new(sockets[0], sockets[1]), Flow::new(sockets[1], sockets[0])];
    while flows.iter().any(|flow| !flow.ended) {
        let mut waits: Vec<_> = flows.iter().filter(|flow| !flow.ended).map(Flow::wait).collect();
        if flows[0].ended {
            // Nothing else would notice that a host which has finished writing has now left.
            waits.push(PollFd::new(&sockets[0], PollFlags::empty()));
        }
        poll(&mut waits, None).ok()?;
        let mut ready = waits.iter().map(|wait| !wait.revents().is_empty());
        for flow in flows.iter_mut().filter(|flow| !flow.ended) {
            if ready.next()? {
                flow.advance()
                    .or_else(|error| if error == Errno::AGAIN { Ok(()) } else { Err(error) })
                    .ok()?;
            }
        }
        if ready.next() == Some(true) {
            break;
        }
    }
    Some(())
}

struct Flow<'a> {
    from: BorrowedFd<'a>,
    to: BorrowedFd<'a>,
    buffer: Vec<u8>,
    sent: usize,
    ended: bool,
}

impl<'a> Flow<'a> {
    fn new(from: BorrowedFd<'a>, to: BorrowedFd<'a>) -> Self {
        Self { from, to, buffer: Vec::with_capacity(BUFFER), sent: 0, ended: false }
    }

    fn wait(&self) -> PollFd<'a> {
        match self.buffer.is_empty() {
            true => PollFd::from_borrowed_fd(self.from, PollFlags::IN),
            false => PollFd::from_borrowed_fd(self.to, PollFlags::OUT),
        }
    }

    fn advance(&mut self) -> rustix::io::Result<()> {
        if self.buffer.is_empty()
            && rustix::net::recv(self.from, spare_capacity(&mut self.buffer), RecvFlags::DONTWAIT)?.0 == 0
        {
            self.ended = true;
            // If that side has gone, what it sent before is still to be delivered.
            let _ = rustix::net::shutdown(self.to, Shutdown::Write);
            return Ok(());
        }
        match rustix::net::send(self.to, &self.buffer[self.sent..], SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
        {
            Ok(sent) => self.sent += sent,
            // It reads no more, but may have answered already.
            Err(Errno::PIPE | Errno::CONNRESET) => self.ended = true,
            Err(error) => return Err(error),
        }
        if self.sent == self.buffer.len() {
            self.buffer.clear();
            self.sent = 0;
        }
        Ok(())
    }
}
