//! Bytes, ends and resets get through as they would without us in between.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketType, ipproto};
use slipway_net::{Connections, GATEWAY, Policy, Settings, Stack};

use crate::rig::*;

fn guest() -> Guest {
    Guest::new(Settings::default(), Policy::Open)
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len as u64).map(|at| (at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
}

/// Sends `len` bytes and the end of the stream to an echo server, reading only after `delay`.
fn assert_round_trip(stream: &TcpStream, len: usize, delay: Duration) {
    let (sent, mut received) = (pattern(len), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            { stream }.write_all(&sent).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        thread::sleep(delay);
        { stream }.read_to_end(&mut received).unwrap();
    });
    assert!(received == sent, "{} of {len} bytes came back, or other ones", received.len());
}

fn connected(guest: &Guest) -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind(SocketAddr::from((PUBLIC, 0))).unwrap();
    let client = guest.connect(listener.local_addr().unwrap()).unwrap();
    let (server, _) = listener.accept().unwrap();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    (client, server)
}

/// The host's side has an MTU of 1400 in all these tests.
#[test]
fn streams_survive_full_buffers_and_a_smaller_mtu_on_the_host() {
    isolated(|| {
        let (guest, server) = (guest(), server(PUBLIC, echo));
        assert_round_trip(&guest.connect(server).unwrap(), 32 << 20, Duration::from_millis(700));
        guest.ip("link set eth0 mtu 1500");
        assert_round_trip(&guest.connect(server).unwrap(), 5 << 20, Duration::ZERO);
    });
}

#[test]
fn lost_frames_are_sent_again() {
    isolated(|| {
        let (guest, server) = (guest(), server(PUBLIC, echo));
        guest.loss.store(15, Relaxed);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let stream = guest.connect(server).unwrap();
                    // A run of losses doubles the kernel's wait to send again, up to two minutes.
                    stream.set_read_timeout(Some(10 * PATIENCE)).unwrap();
                    stream.set_write_timeout(Some(10 * PATIENCE)).unwrap();
                    assert_round_trip(&stream, 400_000, Duration::ZERO);
                });
            }
        });
    });
}

#[test]
fn finished_connections_leave_nothing_behind_and_no_timer() {
    isolated(|| {
        let (guest, server) = (guest(), server(PUBLIC, echo));
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let idle = guest.connect(server).unwrap();
        assert_echoes(&idle);
        let before = descriptors();
        let streams: Vec<_> = (0..100).map(|_| guest.connect(server).unwrap()).collect();
        streams.into_iter().for_each(|stream| assert_round_trip(&stream, 1000, Duration::ZERO));
        let deadline = Instant::now() + PATIENCE;
        loop {
            let stack = guest.stack.lock().unwrap();
            let quiet = Timespec { tv_sec: 0, tv_nsec: 600_000_000 };
            if poll(&mut [PollFd::new(&stack.as_fd(), PollFlags::IN)], Some(&quiet)) == Ok(0)
                && descriptors() == before
            {
                break;
            }
            drop(stack);
            assert!(Instant::now() < deadline, "{} descriptors, {before} before", descriptors());
            thread::sleep(Duration::from_millis(50));
        }
    });
}

#[test]
fn resets_and_half_closes_pass_both_ways() {
    isolated(|| {
        let guest = guest();
        let abort = |stream: TcpStream| {
            rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO)).unwrap()
        };
        let (client, server) = connected(&guest);
        abort(client);
        assert_reset(&server);

        let (mut client, mut server) = connected(&guest);
        server.write_all(b"bye").unwrap();
        abort(server);
        client.read_exact(&mut [0; 3]).unwrap();
        assert_reset(&client);

        let (mut client, mut server) = connected(&guest);
        server.shutdown(Shutdown::Write).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
        client.write_all(b"still here").unwrap();
        drop(client);
        assert_eq!(std::io::read_to_string(&mut server).unwrap(), "still here");

        assert!(guest.is_refused((PUBLIC, 9).into()));
    });
}

#[test]
fn connections_outlive_the_daemon_and_obey_the_next() {
    isolated(|| {
        let (mut guest, server) = (guest(), server(PUBLIC, echo));
        let streams: Vec<_> = (0..50).map(|_| guest.connect(server).unwrap()).collect();
        guest.stop_daemon();
        streams.iter().for_each(assert_echoes);
        guest.start_daemon(Policy::Open);
        assert_echoes(&guest.connect(server).unwrap());
        streams.iter().for_each(assert_echoes);
        guest.set_policy(Policy::Deny);
        streams.iter().for_each(assert_reset);

        guest.set_policy(Policy::Open);
        let stream = guest.connect(server).unwrap();
        guest.start_daemon(Policy::Deny);
        assert_reset(&stream);
    });
}

#[test]
fn a_restored_guest_has_its_connections_reset() {
    isolated(|| {
        let guest = guest();
        let (waiting, _server) = connected(&guest);
        let saved = guest.stack.lock().unwrap().connections();
        assert_ne!(saved, Connections::default());
        let (mut writing, _server) = connected(&guest);

        let mut restored = Stack::new().unwrap();
        restored.restore(saved);
        let _old = std::mem::replace(&mut *guest.stack.lock().unwrap(), restored);
        writing.write_all(b"anyone?").unwrap();
        assert_reset(&writing);
        assert_reset(&waiting);
    });
}

#[test]
fn datagrams_of_every_size_come_back() {
    isolated(|| {
        let (guest, server) = (guest(), udp_server((PUBLIC, 0).into(), <[u8]>::to_vec));
        guest.ip("link set eth0 mtu 1500");
        for len in [0, 1, 1472, 1473, 65507] {
            assert!(guest.exchange(server, &pattern(len)).unwrap() == pattern(len), "{len}");
        }
        assert_eq!(
            guest.exchange((PUBLIC, 9).into(), b"?").unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
    });
}

#[test]
fn the_gateway_answers_pings() {
    isolated(|| {
        let guest = guest();
        let raw = || rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP));
        let socket: OwnedFd = guest.inside(raw).unwrap();
        let socket = std::net::UdpSocket::from(socket);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(&[8, 0, 0xf7, 0xfc, 0, 1, 0, 2], (GATEWAY, 0)).unwrap();
        let mut reply = [0; 28];
        socket.recv(&mut reply).unwrap();
        assert_eq!(reply[20..], [0, 0, 0xff, 0xfc, 0, 1, 0, 2]);
    });
}
