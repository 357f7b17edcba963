//! A seeded, hostile driver. Whatever it does, the devices must not panic or hang, and must work again once
//! they are reset. `SLIPWAY_FUZZ_SEED` is the first seed, and `SLIPWAY_FUZZ_CASES` how many to try.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use super::Slot;
use super::driver::{Driver, HEAP, NEXT, RAM, WRITE};
use super::vsock::packet::{self, Header};
use crate::DOORBELL_PORT;
use crate::memory::release;

const STEPS: usize = 1000;

struct Hostile {
    guest: Driver,
    random: TestRng,
    streams: Vec<UnixStream>,
}

impl Hostile {
    fn below(&mut self, bound: u64) -> u64 {
        self.random.next_u64() % bound
    }

    /// Mostly small, often at some edge, sometimes anything.
    fn number(&mut self) -> u64 {
        let edges = [0, 512, 4096, HEAP, RAM, 1 << 16, 1 << 31, 1 << 32, 1 << 55, 1 << 63];
        match self.below(8) {
            0 => self.random.next_u64(),
            1 | 2 => edges[self.below(10) as usize].wrapping_add(self.below(5)).wrapping_sub(2),
            _ => self.below(16),
        }
    }

    fn bytes(&mut self, most: u64) -> Vec<u8> {
        let mut bytes = vec![0; self.below(most) as usize];
        self.random.fill_bytes(&mut bytes);
        bytes
    }

    fn step(&mut self) {
        let slot = Slot::ALL[self.below(5) as usize];
        let queue = self.below(slot.model().queues.len() as u64) as usize;
        let (value, width) = (self.number(), 1 << self.below(4));
        match self.below(32) {
            0 => {
                let offset = [0, 0, 0x200, 0x1000, 0x1ff0][self.below(5) as usize] + self.below(0x48);
                self.guest.functions.write_memory(Driver::register(slot, offset), &value.as_bytes()[..width]);
                self.guest.functions.read_memory(Driver::register(slot, offset), &mut [0; 8][..width]);
            }
            1 => {
                let (slot, offset) = (self.below(32) as usize, self.below(256) as usize);
                self.guest.functions.write_configuration(slot, offset, &value.as_bytes()[..width]);
                self.guest.functions.read_configuration(slot, offset, &mut [0; 8][..width]);
                self.guest.functions.read_memory(value, &mut [0; 8]);
                self.guest.functions.write_port(value as u16);
            }
            2 => {
                // Somewhere near the start of a ring.
                let ring = self.below(15) << 16 | [0, 0x4000, 0x6000][self.below(3) as usize];
                let at = GuestAddress(ring + self.below(64));
                self.guest.ram.write_slice(&value.as_bytes()[..width], at).unwrap();
            }
            3 => {
                let chain: Vec<_> = (0..=self.below(4))
                    .map(|_| (self.number(), self.number() as u32, self.below(8) as u16))
                    .collect();
                self.guest.offer_chain(slot, queue, &chain);
            }
            4 => {
                let (readable, writable) = (self.bytes(200), self.below(5000));
                self.guest.offer(slot, queue, &readable, writable as usize);
            }
            5 | 6 if self.guest.read(slot, 0x14) & 0xff != 0b1111 || value == 0 => self.guest.start(slot),
            7..=10 => self.block_request(),
            11..=15 => self.vsock_packet(),
            16..=18 => self.guest.offer(Slot::Vsock, 0, &[], 45 + value as usize % 8192),
            19 => self.host_side(),
            20 => self.frame(),
            21 if value % 2 == 0 => {
                let address = if self.below(16) == 0 { self.number() } else { HEAP + (self.below(4) << 6) };
                self.guest.offer_chain(
                    Slot::Net,
                    0,
                    &[(address, [64, value as u32 % 2048][usize::from(value % 3 == 0)], WRITE)],
                );
            }
            21 => self.guest.offer(Slot::Net, 0, &[], 12 + value as usize % 2048),
            22 => {
                let pages = (HEAP + (self.below(512) << 12), (self.below(8) << 12) as u32, WRITE);
                self.guest.offer_chain(Slot::Balloon, 2, &[pages]);
            }
            23 => self.guest.devices.serve(None),
            _ => self.guest.turn(),
        }
    }

    fn block_request(&mut self) {
        let header = [[0, 1, 4, 8, 11, 13][self.below(6) as usize], self.number()];
        let header = (self.guest.allocate(header.as_bytes()), 16, NEXT);
        let extent = [self.number(), self.number()];
        let data = match self.below(3) {
            0 => (self.guest.allocate(extent.as_bytes()), 16, NEXT),
            1 => (HEAP, (self.below(20) * 512) as u32, NEXT),
            _ => (HEAP, (self.below(20) * 512) as u32, NEXT | WRITE),
        };
        self.guest.offer_chain(Slot::Block, 0, &[header, data, (HEAP, 1, WRITE)]);
    }

    fn vsock_packet(&mut self) {
        let port = if self.below(8) == 0 { DOORBELL_PORT } else { (1 << 16) + self.below(12) as u32 };
        let op = if self.below(2) == 0 { packet::DATA } else { self.below(9) as u16 };
        let (flags, window, forwarded) = (self.number() as u32, self.number() as u32, self.number() as u32);
        let data = self.bytes(20_000);
        self.guest.send_packet(port, Header { op, flags, window, forwarded, ..Header::default() }, &data);
    }

    fn frame(&mut self) {
        let ethernet =
            [&[0; 12][..], &[0xff; 6], &slipway_net::GUEST_MAC, &[8, [0, 6][self.below(2) as usize]]];
        let frame = [ethernet.concat(), self.bytes(100)].concat();
        self.guest.offer(Slot::Net, 1, &frame, 0);
    }

    fn host_side(&mut self) {
        let (chosen, data) = (self.below(4) as usize, self.bytes(20_000));
        // The guest may have closed any of these, so errors are expected.
        match (self.below(5), self.streams.get_mut(chosen)) {
            (_, None) => {
                let stream = self.guest.connect();
                stream.set_nonblocking(true).unwrap();
                self.streams.push(stream);
            }
            (0, Some(_)) => drop(self.streams.remove(chosen)),
            (1, Some(stream)) => drop(stream.shutdown(std::net::Shutdown::Write)),
            (2, Some(stream)) => drop(stream.read(&mut [0; 30_000])),
            (_, Some(stream)) => drop(stream.write(&data)),
        }
    }
}

#[test]
fn a_hostile_driver_breaks_nothing_that_a_reset_does_not_mend() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse::<u64>().unwrap());
    let first = setting("SLIPWAY_FUZZ_SEED", 0);
    for seed in first..first + setting("SLIPWAY_FUZZ_CASES", 100) {
        println!("seed {seed}");
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, [seed; 4].as_bytes());
        let mut hostile = Hostile { guest: Driver::new(), random, streams: Vec::new() };
        (0..STEPS).for_each(|_| hostile.step());
        hostile.guest = hostile.guest.restored();
        (0..STEPS).for_each(|_| hostile.step());

        let mut guest = hostile.guest;
        Slot::ALL.into_iter().for_each(|slot| guest.start(slot));
        guest.offer(Slot::Block, 0, [0_u64, 0].as_bytes(), 513);
        guest.offer(Slot::Vsock, 0, &[], 4096);
        guest.send_packet(80, Header { op: packet::REQUEST, ..Header::default() }, &[]);
        assert_eq!({ guest.packets()[0].0.op }, packet::RESET);
        assert_eq!(guest.collect(Slot::Block, 0).unwrap(), [0; 513]);
        // A guest's memory is never unmapped.
        release(vm_memory::GuestMemoryBackend::get_slice(guest.ram, GuestAddress(0), RAM as usize).unwrap());
    }
}
