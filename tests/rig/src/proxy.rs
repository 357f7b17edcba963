//! An HTTP/1.1 proxy on loopback, to one fixed server, with a thread for each connection. It passes messages on
//! byte for byte, so signatures hold.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::door::Door;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// 404, as for an object that is not there.
    NotFound,
    /// 503, as from a server that throttles.
    SlowDown,
    /// The connection is reset before the server hears of the request.
    Reset,
    /// The server carries out the request, and the connection is reset before its reply.
    ReplyLost,
    /// The connection closes halfway through the reply's body.
    Truncated,
    /// 200 with no body.
    Empty,
    /// One bit in every 512 bytes of the reply's body is flipped.
    Altered,
    /// The request waits until the faults are changed.
    Held,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub range: Option<String>,
}

/// A request that has arrived, and what has come of it so far.
#[derive(Debug, Clone)]
pub struct Exchange {
    pub request: Request,
    pub fault: Option<Fault>,
    pub began: Instant,
    pub ended: Option<Instant>,
    /// The sizes of the two bodies.
    pub uploaded: u64,
    pub downloaded: u64,
}

type Rule = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

#[derive(Default)]
struct Shared {
    delay: Mutex<Duration>,
    rule: Mutex<Option<Rule>>,
    rule_changed: Condvar,
    log: Mutex<Vec<Arc<Mutex<Exchange>>>>,
}

pub struct Proxy {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _door: Door,
}

impl Proxy {
    pub fn start(server: SocketAddr) -> Self {
        assert!(server.ip().is_loopback());
        let shared = Arc::<Shared>::default();
        let serving = shared.clone();
        let door = Door::open(move |client| drop(serving.serve(client, server)));
        Self { address: door.address, shared, _door: door }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Adds this much to every request.
    pub fn delay(&self, delay: Duration) {
        *self.shared.delay.lock() = delay;
    }

    /// Has `rule` choose each request's fault, in place of any earlier rule.
    pub fn inject(&self, rule: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        *self.shared.rule.lock() = Some(Box::new(rule));
        self.shared.rule_changed.notify_all();
    }

    pub fn mend(&self) {
        self.inject(|_| None);
    }

    /// The requests since the last [`Proxy::take`], in order of arrival.
    pub fn seen(&self) -> Vec<Exchange> {
        self.shared.log.lock().iter().map(|exchange| exchange.lock().clone()).collect()
    }

    /// As [`Proxy::seen`], and starts counting again.
    pub fn take(&self) -> Vec<Exchange> {
        self.shared.log.lock().drain(..).map(|exchange| exchange.lock().clone()).collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.mend();
    }
}

/// A message's first line and headers.
struct Head(String);

impl Head {
    fn read(from: &mut impl BufRead) -> io::Result<Self> {
        let mut text = String::new();
        while !text.ends_with("\r\n\r\n") {
            if from.read_line(&mut text)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(Self(text))
    }

    fn word(&self, at: usize) -> &str {
        self.0.split_whitespace().nth(at).unwrap_or_default()
    }

    fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.0.lines().filter_map(|line| line.split_once(':'));
        headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    /// Copies the body that follows, with its framing, and gives its size.
    fn copy_body(&self, from: &mut impl BufRead, to: &mut impl Write) -> io::Result<u64> {
        if self.header("transfer-encoding").is_none() {
            let length = self.header("content-length").map_or(Ok(0), str::parse).map_err(io::Error::other)?;
            return copy_exactly(from, to, length);
        }
        let mut total = 0;
        loop {
            let mut line = String::new();
            from.read_line(&mut line)?;
            to.write_all(line.as_bytes())?;
            let length = u64::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
            copy_exactly(from, to, length + 2)?;
            if length == 0 {
                return Ok(total);
            }
            total += length;
        }
    }
}

fn copy_exactly(from: &mut impl BufRead, to: &mut impl Write, length: u64) -> io::Result<u64> {
    match io::copy(&mut from.take(length), to)? {
        copied if copied == length => Ok(length),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

fn error_reply(status: &str, code: &str) -> String {
    let body = format!("<Error><Code>{code}</Code></Error>");
    format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

/// Makes the closing of this connection a reset.
fn reset(client: &TcpStream) -> io::Result<()> {
    rustix::net::sockopt::set_socket_linger(client, Some(Duration::ZERO))?;
    Err(io::ErrorKind::ConnectionReset.into())
}

impl Shared {
    fn serve(&self, client: &TcpStream, server: SocketAddr) -> io::Result<()> {
        client.set_nodelay(true)?;
        let (mut requests, mut upstream) = (BufReader::new(client), None);
        loop {
            let head = Head::read(&mut requests)?;
            let range = head.header("range").map(Into::into);
            let request = Request { method: head.word(0).into(), target: head.word(1).into(), range };
            let exchange = Exchange {
                request,
                fault: None,
                began: Instant::now(),
                ended: None,
                uploaded: 0,
                downloaded: 0,
            };
            let exchange = Arc::new(Mutex::new(exchange));
            self.log.lock().push(exchange.clone());
            let delay = *self.delay.lock();
            std::thread::sleep(delay);
            self.judge(&exchange);
            // The server closes idle connections, which the client's request must not pay for.
            let kept =
                upstream.take().filter(|(_, used): &(_, Instant)| used.elapsed() < Duration::from_secs(5));
            let connection =
                kept.map_or_else(|| TcpStream::connect(server), |(connection, _)| Ok(connection))?;
            connection.set_nodelay(true)?;
            let outcome = relay(&head, &mut requests, &connection, &exchange);
            exchange.lock().ended = Some(Instant::now());
            outcome?;
            upstream = Some((connection, Instant::now()));
        }
    }

    fn judge(&self, exchange: &Mutex<Exchange>) {
        let (request, mut rule) = (exchange.lock().request.clone(), self.rule.lock());
        loop {
            let fault = rule.as_mut().and_then(|rule| rule(&request));
            exchange.lock().fault = fault;
            if fault != Some(Fault::Held) {
                return;
            }
            self.rule_changed.wait(&mut rule);
        }
    }
}

fn relay(
    head: &Head,
    requests: &mut BufReader<&TcpStream>,
    mut server: &TcpStream,
    exchange: &Mutex<Exchange>,
) -> io::Result<()> {
    let (mut client, fault, is_head) = (*requests.get_ref(), exchange.lock().fault, head.word(0) == "HEAD");
    let made_up = match fault {
        Some(Fault::Reset) => return reset(client),
        Some(Fault::NotFound) => Some(error_reply("404 Not Found", "NoSuchKey")),
        Some(Fault::SlowDown) => Some(error_reply("503 Service Unavailable", "SlowDown")),
        Some(Fault::Empty) => Some("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n".into()),
        _ => None,
    };
    if let Some(reply) = made_up {
        head.copy_body(requests, &mut io::sink())?;
        let without_body = reply.split_inclusive("\r\n\r\n").next().filter(|_| is_head);
        return client.write_all(without_body.unwrap_or(&reply).as_bytes());
    }
    server.write_all(head.0.as_bytes())?;
    let uploaded = head.copy_body(requests, &mut server)?;
    exchange.lock().uploaded = uploaded;
    let mut replies = BufReader::new(server);
    let reply = Head::read(&mut replies)?;
    if fault == Some(Fault::ReplyLost) {
        return reset(client);
    }
    client.write_all(reply.0.as_bytes())?;
    if is_head {
        return Ok(());
    }
    if fault.is_none() {
        let downloaded = reply.copy_body(&mut replies, &mut client)?;
        exchange.lock().downloaded = downloaded;
        return Ok(());
    }
    let mut body = Vec::new();
    reply.copy_body(&mut replies, &mut body)?;
    if fault == Some(Fault::Truncated) {
        client.write_all(&body[..body.len() / 2])?;
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    body.iter_mut().rev().step_by(512).for_each(|byte| *byte ^= 1);
    client.write_all(&body)
}
