//! The devices' promises, checked from the guest's side of the queues.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;

use zerocopy::IntoBytes;

use super::Slot;
use super::driver::{Driver, HEAP, NEXT, RAM};
use super::vsock::packet::{CREDIT_UPDATE, DATA, Header, RECEIVING, REQUEST, RESET, SENDING, SHUTDOWN};
use super::vsock::stream::WINDOW;
use crate::DOORBELL_PORT;

fn packet(op: u16) -> Header {
    Header { op, window: 1 << 20, ..Header::default() }
}

fn ops(packets: &[(Header, Vec<u8>)]) -> Vec<u16> {
    packets.iter().map(|(header, _)| header.op).collect()
}

fn guest() -> Driver {
    let mut guest = Driver::new();
    (0..48).for_each(|_| guest.offer(Slot::Vsock, 0, &[], 4096));
    guest
}

fn connected() -> (Driver, UnixStream, u32) {
    let mut guest = guest();
    guest.send_packet(DOORBELL_PORT, packet(REQUEST), &[]);
    let stream = guest.connect();
    let port = guest.packets()[1].0.source_port;
    (guest, stream, port)
}

#[test]
fn a_connection_waits_for_the_doorbell_then_arrives_with_its_request_in_one_interrupt() {
    let mut guest = guest();
    let mut stream = guest.connect();
    stream.write_all(b"uname").unwrap();
    guest.send_packet(80, packet(REQUEST), &[]);
    assert_eq!(ops(&guest.packets()), [RESET]);

    guest.send_packet(DOORBELL_PORT, packet(REQUEST), &[]);
    guest.interrupts.0.store(0, Ordering::Relaxed);
    let packets = guest.packets();
    assert_eq!(ops(&packets), [RESET, REQUEST, DATA]);
    assert_eq!(packets[2].1, b"uname");
    assert_eq!(guest.interrupts.0.load(Ordering::Relaxed), 1);
}

#[test]
fn each_direction_closes_by_itself() {
    let (mut guest, mut stream, port) = connected();
    stream.shutdown(Shutdown::Write).unwrap();
    let [(header, _)] = guest.packets()[..] else { panic!("one packet") };
    assert_eq!((header.op, header.flags), (SHUTDOWN, SENDING));

    guest.send_packet(port, packet(DATA), b"reply");
    guest.send_packet(port, Header { flags: SENDING | RECEIVING, ..packet(SHUTDOWN) }, &[]);
    assert_eq!(ops(&guest.packets()), [RESET]);
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "reply");
}

#[test]
fn the_host_keeps_to_the_guests_credit_and_can_close_without_any() {
    let (mut guest, mut stream, port) = connected();
    guest.send_packet(port, Header { window: 10, ..packet(CREDIT_UPDATE) }, &[]);
    stream.write_all(&[7; 100]).unwrap();
    assert_eq!(guest.packets().iter().map(|(_, data)| data.len()).sum::<usize>(), 10);
    assert!(guest.packets().is_empty());
    // Rather than a drop, which waits for any process that another test is forking.
    stream.shutdown(Shutdown::Both).unwrap();
    assert_eq!(ops(&guest.packets()), [RESET]);
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset_and_what_it_sent_before_is_delivered() {
    let (mut guest, mut stream, port) = connected();
    let refused = (0..1000).find(|_| {
        guest.send_packet(port, packet(DATA), &[1; 64 << 10]);
        ops(&guest.packets()).contains(&RESET)
    });
    let accepted = refused.expect("a bound on what is buffered") << 16;
    assert!(accepted >= WINDOW as usize);
    let mut delivered = 0;
    while let read @ 1.. = stream.read(&mut [0; 1 << 20]).unwrap() {
        delivered += read;
        guest.turn();
    }
    assert_eq!(delivered, accepted);
}

#[test]
fn a_restore_resets_old_connections_before_a_new_one_and_reads_what_was_queued() {
    let (mut guest, _old, old_port) = connected();
    guest.send_packet(old_port, packet(DATA), b"queued at the save");
    let mut guest = guest.restored();
    let _new = guest.connect();
    let packets = guest.packets();
    assert_eq!(ops(&packets), [RESET, RESET, REQUEST]);
    assert_eq!(
        packets.iter().map(|(header, _)| header.source_port == old_port).collect::<Vec<_>>(),
        [true, true, false]
    );
}

#[test]
fn the_placeholder_disk_reads_zeros_and_refuses_the_rest() {
    let mut guest = Driver::new();
    assert_eq!(guest.read(Slot::Block, 0x200), 2048);
    let mut ask = |kind: u64, sector: u64, data: &[u8], room: usize| {
        guest.offer(Slot::Block, 0, &[[kind, sector].as_bytes(), data].concat(), room + 1);
        guest.turn();
        guest.collect(Slot::Block, 0).unwrap()
    };
    assert_eq!(ask(0, 2040, &[], 4096), [0; 4097]);
    assert_eq!(ask(1, 0, &[1; 4096], 0), [1]);
    assert_eq!(ask(0, 2048, &[], 4096).len(), 1);
    assert_eq!(ask(0, u64::MAX, &[], 4096).len(), 1);
    assert_eq!(ask(99, 0, &[], 0), [2]);
}

#[test]
fn a_broken_queue_takes_only_its_device_out_of_service_until_a_reset() {
    const NEEDS_RESET: u32 = 0x40;
    let (outside, endless) = (vec![(RAM - 1, 2, 0)], vec![(HEAP, 1, NEXT); 256]);
    for chain in [outside, endless] {
        let mut guest = Driver::new();
        guest.offer_chain(Slot::Block, 0, &chain);
        guest.offer(Slot::Entropy, 0, &[], 16);
        guest.turn();
        assert_ne!(guest.read(Slot::Block, 0x14) & NEEDS_RESET, 0);
        assert_ne!(guest.collect(Slot::Entropy, 0).unwrap(), [0xaa; 16]);

        guest.start(Slot::Block);
        guest.offer(Slot::Block, 0, [4_u64, 0].as_bytes(), 1);
        guest.turn();
        assert_eq!(guest.collect(Slot::Block, 0).unwrap(), [0]);
    }
}
