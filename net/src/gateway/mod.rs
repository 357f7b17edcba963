//! The daemon's side of one guest's network: it opens what the operator and the sandbox's policy allow.
//!
//! The stack may be in a hostile guest's hands. Its flows, lookups and queued replies are bounded, and the
//! gateway keeps its own descriptor of each TCP socket, so that it can cut one without the stack's help.

mod dns;
mod resolved;

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{SendFlags, Shutdown};
use slipway_ipc::{AsyncReceiver, AsyncSender, Error, NO_DESCRIPTORS};
use tokio::io::Interest;
use tokio::net::{UdpSocket, UnixStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use self::resolved::Resolved;
use crate::dns::Transport;
use crate::link::{Ends, FlowId, Reply, Request, VERSION};
use crate::network::Route;
use crate::{GATEWAY, MAX_FLOWS, Network, Policy};

const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, dns::PORT);
const MAX_UDP_FLOWS: usize = 256;
const MAX_LOOKUPS: usize = 128;
const MAX_QUEUED_REPLIES: usize = 32;
const UDP_IDLE: Duration = Duration::from_secs(120);
/// How far ahead of its rate a guest may run.
const BURST: Duration = Duration::from_secs(1);

/// Serves one [`Stack`](crate::Stack) until it is dropped. Open TCP connections outlive it.
#[derive(Debug)]
pub struct Gateway {
    shared: Arc<Shared>,
    _link: Task,
}

/// Ends when it is dropped.
#[derive(Debug)]
struct Task(AbortHandle);

impl Task {
    fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(future).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[derive(Debug)]
struct Shared {
    network: Network,
    state: Mutex<State>,
    replies: mpsc::Sender<(Reply, Option<OwnedFd>)>,
    lookups: Arc<Semaphore>,
    /// When the flows that were let through so far would have started, had they kept to the rate.
    paced_until: Mutex<Instant>,
}

#[derive(Debug, Default)]
struct State {
    policy: Policy,
    resolved: Resolved,
    tcp: HashMap<FlowId, TcpFlow>,
    udp: HashMap<Ends, UdpFlow>,
}

#[derive(Debug)]
struct Destination {
    address: SocketAddrV4,
    /// The name that led to it, which keeps a flow allowed after the record has expired.
    domain: Option<String>,
}

#[derive(Debug)]
struct TcpFlow {
    to: Destination,
    socket: Option<OwnedFd>,
    _task: Option<Task>,
}

#[derive(Debug)]
struct UdpFlow {
    to: Destination,
    socket: Arc<UdpSocket>,
    used: Instant,
    _task: Task,
}

impl TcpFlow {
    /// Acts on the socket itself, whoever else holds it.
    fn end(&self, abort: bool) {
        let Some(socket) = &self.socket else { return };
        // Disconnecting sends a reset, so that the peer does not take half a stream for all of it. Either
        // call fails only if the connection is gone already.
        let _ = match abort {
            true => rustix::net::connect_unspec(socket),
            false => rustix::net::shutdown(socket, Shutdown::Both),
        };
    }
}

impl Destination {
    fn is_allowed(&self, policy: &Policy, resolved: &Resolved) -> bool {
        let address = *self.address.ip();
        self.address == NAME_SERVER
            || policy.allows_address(address)
            || resolved.domains(address).chain(self.domain.as_deref()).any(|name| policy.allows_domain(name))
    }
}

impl State {
    /// None if the policy forbids it.
    fn destination(&self, address: SocketAddrV4) -> Option<Destination> {
        let domain = self.resolved.domains(*address.ip()).find(|name| self.policy.allows_domain(name));
        let to = Destination { address, domain: domain.map(String::from) };
        to.is_allowed(&self.policy, &self.resolved).then_some(to)
    }
}

/// Where a socket for the guest's destination has to go.
fn outward(to: SocketAddrV4) -> SocketAddr {
    (if *to.ip() == GATEWAY { Ipv4Addr::LOCALHOST } else { *to.ip() }, to.port()).into()
}

impl Gateway {
    pub(crate) fn start(network: Network, policy: Policy, link: OwnedFd) -> io::Result<Self> {
        let (sender, receiver) = slipway_ipc::asynchronous(link)?;
        let (replies, queued) = mpsc::channel(MAX_QUEUED_REPLIES);
        let shared = Arc::new(Shared {
            network,
            state: Mutex::new(State { policy, ..State::default() }),
            replies,
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            paced_until: Mutex::new(Instant::now()),
        });
        let serving = shared.clone();
        let link = Task::spawn(async move {
            match tokio::try_join!(serving.read_requests(receiver), write_replies(sender, queued)) {
                Ok(_) | Err(Error::Closed) => {}
                Err(error) => tracing::warn!(%error, "a sandbox's network link failed"),
            }
        });
        Ok(Self { shared, _link: link })
    }

    /// When this returns, the flows that `policy` forbids have been cut.
    pub fn set_policy(&self, policy: Policy) {
        let State { policy: current, resolved, tcp, udp } = &mut *self.shared.state.lock();
        udp.retain(|_, flow| flow.to.is_allowed(&policy, resolved));
        let mut cut = Vec::new();
        for (id, flow) in tcp.extract_if(|_, flow| !flow.to.is_allowed(&policy, resolved)) {
            flow.end(true);
            cut.push(id);
        }
        *current = policy;
        let shared = self.shared.clone();
        tokio::spawn(async move {
            for id in cut {
                shared.reply(Reply::Reset { id }, None).await;
            }
        });
    }
}

impl Drop for Gateway {
    /// The flows' tasks hold the state that holds them.
    fn drop(&mut self) {
        *self.shared.state.lock() = State { policy: Policy::Deny, ..State::default() };
    }
}

async fn write_replies(
    mut sender: AsyncSender,
    mut queued: mpsc::Receiver<(Reply, Option<OwnedFd>)>,
) -> Result<(), Error> {
    sender.send(&VERSION, NO_DESCRIPTORS).await?;
    while let Some((reply, socket)) = queued.recv().await {
        sender.send(&reply, socket.as_ref().map(AsFd::as_fd).as_slice()).await?;
    }
    Ok(())
}

impl Shared {
    async fn read_requests(self: &Arc<Self>, mut receiver: AsyncReceiver) -> Result<(), Error> {
        let (theirs, _) = receiver.recv::<u32>().await?;
        if theirs != VERSION {
            let message = format!("the VMM speaks version {theirs}, and this daemon {VERSION}");
            return Err(io::Error::other(message).into());
        }
        loop {
            match receiver.recv().await? {
                (Request::Open { id, to }, _) => self.open(id, to).await,
                (Request::Keep { id, to, domain }, mut sockets) => {
                    let domain = domain.filter(|name| name.len() < 256);
                    self.keep(id, Destination { address: to, domain }, sockets.pop()).await;
                }
                (Request::Close { id, abort }, _) => {
                    if let Some(flow) = self.state.lock().tcp.remove(&id) {
                        flow.end(abort);
                    }
                }
                (Request::Datagram { ends, payload }, _) if ends.remote == NAME_SERVER => {
                    self.look_up(ends, payload).await;
                }
                (Request::Datagram { ends, payload }, _) => self.send_datagram(ends, &payload).await,
            }
            // A guest that never stops asking must not keep a thread of the daemon to itself.
            tokio::task::consume_budget().await;
        }
    }

    /// Waits while the stack is not reading. Nobody is told if it has gone.
    async fn reply(&self, reply: Reply, socket: Option<OwnedFd>) {
        let _ = self.replies.send((reply, socket)).await;
    }

    /// Waits until the guest's rate allows another flow or lookup.
    async fn pace(&self) {
        let (now, each) =
            (Instant::now(), Duration::from_secs(1) / self.network.settings().flows_per_second.get());
        let ahead = {
            let mut until = self.paced_until.lock();
            *until = now.max(*until) + each;
            *until - now
        };
        if ahead > BURST {
            tokio::time::sleep(ahead - BURST).await;
        }
    }

    async fn open(self: &Arc<Self>, id: FlowId, address: SocketAddrV4) {
        self.pace().await;
        {
            let mut state = self.state.lock();
            if let Some(to) = state.destination(address)
                && state.tcp.len() < MAX_FLOWS
                && !state.tcp.contains_key(&id)
            {
                let shared = self.clone();
                let task = Task::spawn(async move {
                    if let Err(error) = shared.connect(id, address).await {
                        tracing::debug!(%address, %error, "a guest's connection failed");
                        shared.reply(Reply::Reset { id }, None).await;
                    }
                });
                state.tcp.insert(id, TcpFlow { to, socket: None, _task: Some(task) });
                return;
            }
        }
        self.reply(Reply::Reset { id }, None).await;
    }

    async fn connect(&self, id: FlowId, address: SocketAddrV4) -> io::Result<()> {
        if address == NAME_SERVER {
            let (ours, theirs) = UnixStream::pair()?;
            self.reply(Reply::Opened { id, domain: None }, Some(theirs.into_std()?.into())).await;
            dns::serve(self, ours).await;
            return Ok(());
        }
        let route = self.network.route(outward(address)).await.ok_or(io::ErrorKind::PermissionDenied)?;
        let socket = OwnedFd::from(self.network.tcp(outward(address), route).await?.into_std()?);
        let domain = {
            // A change of policy may have removed the flow meanwhile.
            let mut state = self.state.lock();
            let flow =
                state.tcp.get_mut(&id).filter(|flow| flow.to.address == address && flow.socket.is_none());
            let flow = flow.ok_or(io::ErrorKind::PermissionDenied)?;
            flow.socket = Some(socket.try_clone()?);
            flow.to.domain.clone()
        };
        self.reply(Reply::Opened { id, domain }, Some(socket)).await;
        Ok(())
    }

    /// The stack's word is taken for where the socket leads. A lie gains it nothing that it would not get by
    /// keeping quiet about a socket that it holds already.
    async fn keep(&self, id: FlowId, to: Destination, socket: Option<OwnedFd>) {
        let permitted = self.network.permits(outward(to.address)).await;
        let flow = TcpFlow { to, socket, _task: None };
        {
            let mut state = self.state.lock();
            let allowed = permitted && flow.to.is_allowed(&state.policy, &state.resolved);
            if allowed && state.tcp.len() < MAX_FLOWS && !state.tcp.contains_key(&id) {
                state.tcp.insert(id, flow);
                return;
            }
        }
        flow.end(true);
        self.reply(Reply::Reset { id }, None).await;
    }

    async fn look_up(self: &Arc<Self>, ends: Ends, query: Vec<u8>) {
        self.pace().await;
        let permit = self.lookups.clone().try_acquire_owned();
        let (Ok(permit), ..=dns::MAX_QUERY) = (permit, query.len()) else { return };
        let shared = self.clone();
        tokio::spawn(async move {
            if let Some(payload) = dns::answer(&shared, &query, Transport::Udp).await {
                shared.reply(Reply::Datagram { ends, payload }, None).await;
            }
            drop(permit);
        });
    }

    async fn send_datagram(self: &Arc<Self>, ends: Ends, payload: &[u8]) {
        let known = self.touch(ends);
        let Some(socket) = (if known.is_some() { known } else { self.open_udp(ends).await }) else {
            return self.reply(Reply::Unreachable { ends }, None).await;
        };
        // A full socket drops the datagram, as a router would.
        if rustix::net::send(&socket, payload, SendFlags::DONTWAIT) == Err(rustix::io::Errno::CONNREFUSED) {
            self.reply(Reply::Unreachable { ends }, None).await;
        }
    }

    fn touch(&self, ends: Ends) -> Option<Arc<UdpSocket>> {
        let mut state = self.state.lock();
        let flow = state.udp.get_mut(&ends)?;
        flow.used = Instant::now();
        Some(flow.socket.clone())
    }

    async fn open_udp(self: &Arc<Self>, ends: Ends) -> Option<Arc<UdpSocket>> {
        self.pace().await;
        // An HTTP proxy carries no UDP, and the operator who set one does not want it bypassed.
        self.network.route(outward(ends.remote)).await.filter(|route| *route == Route::Direct)?;
        let socket = Arc::new(crate::socket::udp(self.network.device(), outward(ends.remote)).await.ok()?);
        let mut state = self.state.lock();
        let to = state.destination(ends.remote)?;
        if state.udp.len() >= MAX_UDP_FLOWS {
            let oldest = *state.udp.iter().min_by_key(|(_, flow)| flow.used)?.0;
            state.udp.remove(&oldest);
        }
        let task = Task::spawn(self.clone().receive_datagrams(ends, socket.clone()));
        state.udp.insert(ends, UdpFlow { to, socket: socket.clone(), used: Instant::now(), _task: task });
        Some(socket)
    }

    async fn receive_datagrams(self: Arc<Self>, ends: Ends, socket: Arc<UdpSocket>) {
        let receive = || {
            let mut payload = Vec::with_capacity(u16::MAX.into());
            let into = rustix::buffer::spare_capacity(&mut payload);
            rustix::net::recv(&socket, into, rustix::net::RecvFlags::DONTWAIT)?;
            payload.shrink_to_fit();
            Ok(payload)
        };
        loop {
            let next = socket.async_io(Interest::READABLE | Interest::ERROR, receive);
            match tokio::time::timeout(UDP_IDLE, next).await {
                Ok(Ok(payload)) => {
                    self.touch(ends);
                    self.reply(Reply::Datagram { ends, payload }, None).await;
                }
                Ok(Err(_)) => self.reply(Reply::Unreachable { ends }, None).await,
                Err(_) => {
                    let mut state = self.state.lock();
                    if state.udp.get(&ends).is_none_or(|flow| flow.used.elapsed() >= UDP_IDLE) {
                        state.udp.remove(&ends);
                        return;
                    }
                }
            }
        }
    }
}
