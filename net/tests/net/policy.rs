//! What is refused, shown on listeners and name servers that the test owns.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use slipway_net::{GATEWAY, Policy, Settings};

use crate::rig::*;

const LOOPBACK: [u8; 4] = [127, 0, 0, 1];
const REFUSED: u8 = 5;

fn allow(rules: &[&str]) -> Policy {
    Policy::Allow(rules.iter().map(|rule| rule.parse().unwrap()).collect())
}

fn framed(stream: &mut TcpStream, message: Option<&[u8]>) -> Vec<u8> {
    if let Some(message) = message {
        stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).unwrap();
    }
    let mut len = [0; 2];
    let _ = stream.read_exact(&mut len);
    let mut reply = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut reply).unwrap();
    reply
}

/// Resolves names that start with `host` to the host, and all others to `PUBLIC`. Logs every query.
fn name_server() -> (Settings, Arc<Mutex<Vec<Vec<u8>>>>) {
    let log = Arc::new(Mutex::new(Vec::new()));
    let queries = log.clone();
    let answer = move |query: &[u8]| {
        queries.lock().unwrap().push(query.to_vec());
        let address = if query[13..].starts_with(b"host") { HOST } else { PUBLIC };
        let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4];
        [&query[..2], &[0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0], &query[12..], &record, &address].concat()
    };
    let over_tcp = answer.clone();
    let address = server(LOOPBACK, move |mut stream| {
        let reply = over_tcp(&framed(&mut stream, None));
        framed(&mut stream, Some(&reply));
    });
    (Settings { dns: vec![udp_server(address, answer)], ..Settings::default() }, log)
}

/// The address or the error code, which must be the same over UDP and TCP.
fn resolve(guest: &Guest, name: &str) -> Result<[u8; 4], u8> {
    let mut query = vec![7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        query.push(label.len() as u8);
        query.extend(label.bytes());
    }
    query.extend(b"\0\0\x01\0\x01smuggled");
    let server = (GATEWAY, 53).into();
    let reply = guest.exchange(server, &query).unwrap();
    assert_eq!(framed(&mut guest.connect(server).unwrap(), Some(&query)), reply);
    assert_eq!(reply[..2], [7, 7]);
    if reply[3] & 15 == 0 { Ok(*reply.last_chunk().unwrap()) } else { Err(reply[3] & 15) }
}

#[test]
fn the_host_is_closed_but_for_ports_that_the_operator_opens() {
    isolated(|| {
        let closed = TcpListener::bind("0.0.0.0:0").unwrap();
        let port = closed.local_addr().unwrap().port();
        let opened = server(LOOPBACK, echo);
        udp_server((LOOPBACK, port).into(), <[u8]>::to_vec);
        let settings = Settings { open: vec![opened.to_string().parse().unwrap()], ..Settings::default() };
        let guest = Guest::new(settings, Policy::Open);
        assert_echoes(&guest.connect((GATEWAY, opened.port()).into()).unwrap());
        for policy in [Policy::Open, allow(&["0.0.0.0/0"])] {
            guest.set_policy(policy);
            for to in [SocketAddr::from((GATEWAY, port)), (HOST, port).into()] {
                assert!(guest.is_refused(to), "{to}");
                assert_eq!(guest.exchange(to, b"?").unwrap_err().kind(), ErrorKind::ConnectionRefused);
            }
        }
        closed.set_nonblocking(true).unwrap();
        assert_eq!(closed.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    });
}

#[test]
fn a_denied_guest_gets_no_lookup_out() {
    isolated(|| {
        let (settings, log) = name_server();
        let guest = Guest::new(settings, Policy::Deny);
        assert_eq!(resolve(&guest, "x.example.test"), Err(REFUSED));
        assert!(guest.is_refused(server(PUBLIC, echo)));
        assert!(log.lock().unwrap().is_empty());

        guest.set_policy(Policy::Open);
        assert_eq!(resolve(&guest, "x.example.test"), Ok(PUBLIC));
        assert_eq!(resolve(&guest, "host.slipway.internal"), Ok(GATEWAY.octets()));
        let log = log.lock().unwrap();
        assert_eq!(log.len(), 2);
        assert!(log.iter().all(|query| query.ends_with(b"test\0\0\x01\0\x01")), "only the question leaves");
    });
}

#[test]
fn an_allowed_domain_opens_only_what_it_resolved_to() {
    isolated(|| {
        let (settings, log) = name_server();
        let guest = Guest::new(settings, allow(&["*.example.test"]));
        let [named, other, host] = [PUBLIC, OTHER_PUBLIC, HOST].map(|address| server(address, echo));
        assert_eq!(resolve(&guest, "elsewhere.test"), Err(REFUSED));
        assert!(log.lock().unwrap().is_empty());
        assert!(guest.is_refused(named));

        assert_eq!(resolve(&guest, "WWW.example.test"), Ok(PUBLIC));
        assert_eq!(resolve(&guest, "host.example.test"), Ok(HOST));
        assert_echoes(&guest.connect(named).unwrap());
        assert!(guest.is_refused(other));
        assert!(guest.is_refused(host));
    });
}

#[test]
fn a_new_policy_cuts_only_what_it_forbids() {
    isolated(|| {
        let mut guest = Guest::new(name_server().0, Policy::Open);
        let listener = TcpListener::bind(SocketAddr::from((OTHER_PUBLIC, 0))).unwrap();
        let datagrams = udp_server((OTHER_PUBLIC, 0).into(), <[u8]>::to_vec);
        resolve(&guest, "example.test").unwrap();
        let kept = guest.connect(server(PUBLIC, echo)).unwrap();
        let cut = guest.connect(listener.local_addr().unwrap()).unwrap();

        // With the stack held still, the cut must be the gateway's own doing.
        let held = guest.stack.lock().unwrap();
        guest.set_policy(allow(&["example.test"]));
        assert_reset(&listener.accept().unwrap().0);
        drop(held);
        assert_reset(&cut);
        assert_eq!(guest.exchange(datagrams, b"?").unwrap_err().kind(), ErrorKind::ConnectionRefused);

        guest.start_daemon(allow(&["example.test", "11.0.0.2/31"]));
        assert_eq!(guest.exchange(datagrams, b"?").unwrap(), b"?");
        assert_echoes(&kept);
    });
}

#[test]
fn public_connections_go_through_the_proxy() {
    isolated(|| {
        let proxy = server(LOOPBACK, |mut stream| {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let known = head.contains(&"Proxy-Authorization: Basic bWU6cEBzcw==".into());
            let status = if known && head[0] == "CONNECT 11.0.0.1:443 HTTP/1.1" { 200 } else { 403 };
            write!(stream, "HTTP/1.1 {status} So\r\n\r\nfirst").unwrap();
        });
        let proxy = Some(format!("http://me:p%40ss@{proxy}").parse().unwrap());
        let guest = Guest::new(Settings { proxy, ..Settings::default() }, Policy::Open);
        let stream = guest.connect((PUBLIC, 443).into()).unwrap();
        assert_eq!(std::io::read_to_string(stream).unwrap(), "first");
        assert!(guest.is_refused(server(PUBLIC, echo)));
        let datagrams = udp_server((PUBLIC, 0).into(), <[u8]>::to_vec);
        assert_eq!(guest.exchange(datagrams, b"?").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn connections_past_the_rate_are_delayed_not_lost() {
    isolated(|| {
        let settings = Settings { flows_per_second: 10.try_into().unwrap(), ..Settings::default() };
        let (guest, server) = (Guest::new(settings, Policy::Open), server(PUBLIC, echo));
        let started = Instant::now();
        thread::scope(|scope| {
            for _ in 0..18 {
                scope.spawn(|| assert_echoes(&guest.connect(server).unwrap()));
            }
        });
        assert!(started.elapsed() >= Duration::from_millis(800));
    });
}
