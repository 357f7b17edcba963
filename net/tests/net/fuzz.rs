//! Seeded nonsense from a guest, aimed at a stack with live connections. `SLIPWAY_FUZZ_ROUNDS` makes it longer.

use std::io::Write;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use slipway_net::{GATEWAY, MAX_FLOWS, Policy, Progress, Settings, Stack};
use vm_memory::VolatileSlice;

use crate::rig::*;

const IP: usize = 26;
const TRANSPORT: usize = 46;

fn packet(protocol: u8, to: [u8; 4], body: &[u8]) -> Vec<u8> {
    let [high, low] = (20 + body.len() as u16).to_be_bytes();
    let ip = [8, 0, 0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0, 198, 19, 7, 7];
    [&[0; IP - 2][..], &ip, &to, body].concat()
}

fn segment(ports: [u16; 2], numbers: [u32; 2], flags: u8, window: u16, payload: usize) -> Vec<u8> {
    let (ports, numbers) = (ports.map(u16::to_be_bytes), numbers.map(u32::to_be_bytes));
    let options = [0, 0, 0, 0, 2, 4, 5, 0, 1, 3, 3, 7];
    let fixed =
        [ports.as_flattened(), numbers.as_flattened(), &[7 << 4, flags], &window.to_be_bytes()].concat();
    packet(6, PUBLIC, &[&fixed[..], &options, &vec![0; payload]].concat())
}

fn number(frame: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(*frame[at..].first_chunk().unwrap())
}

#[test]
fn no_frame_upsets_the_stack() {
    isolated(|| {
        let rounds = std::env::var("SLIPWAY_FUZZ_ROUNDS").map_or(30_000, |rounds| rounds.parse().unwrap());
        let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[1; 32]);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _runtime = runtime.enter();
        let server = server(PUBLIC, |mut stream| {
            let _ = stream.write_all(&[1; 70_000]);
            echo(stream);
        });
        let dns = vec![udp_server((PUBLIC, 0).into(), <[u8]>::to_vec)];
        let (_gateway, link) =
            network(Settings { dns, ..Settings::default() }).gateway(Policy::Open).unwrap();
        let (mut stack, mut pages) = (Stack::attach(link).unwrap(), Pages::new(0));
        // For each of a few ports, the numbers that the stack expects next.
        let mut expected = [[0u32; 2]; 8];
        let mut carried = 0;
        for _ in 0..rounds {
            let port = rng.random_range(0..8u16);
            let near = |n: u32, rng: &mut TestRng| match rng.random_range(0..12) {
                0 => rng.random(),
                1 => n.wrapping_add_signed(rng.random_range(-3000..3000)),
                _ => n,
            };
            let numbers = expected[usize::from(port)].map(|n| near(n, &mut rng));
            let len = [0, 0, 1, 1400, 60_000][rng.random_range(0..5)];
            let mut frame = match rng.random_range(0..64) {
                0 => segment([port, server.port()], numbers, 0x02, 1000, 0),
                1 => segment([port, server.port()], numbers, rng.random(), rng.random(), len),
                2 => packet(
                    17,
                    GATEWAY.octets(),
                    b"\0\x01\0\x35\0\x1b\0\0\0\0\x01\0\0\x01\0\0\0\0\0\0\x01a\0\0\x01\0\x01",
                ),
                3 => packet(1, GATEWAY.octets(), &vec![8; len]),
                4 => packet(rng.random(), PUBLIC, &vec![0; len]),
                _ => segment(
                    [port, server.port()],
                    numbers,
                    0x10,
                    rng.random::<u16>() >> rng.random_range(0..16),
                    len,
                ),
            };
            while rng.random_ratio(1, 6) && frame.len() > IP {
                // The destination stays: nothing is aimed at an address that the test does not own.
                let at = rng.random_range(IP - 2..frame.len().min(100));
                if !(TRANSPORT - 4..TRANSPORT).contains(&at) {
                    frame[at] = rng.random();
                }
            }
            if rng.random_ratio(1, 30) {
                frame.truncate(rng.random_range(0..100));
            }
            let piece = rng.random_range(1..70_000usize) >> rng.random_range(0..10);
            let mut frames = vec![frame; if rng.random_ratio(1, 8) { 3 } else { 1 }];
            // Each carries on from the one before, so that full ones are taken together.
            for (place, frame) in
                frames.iter_mut().enumerate().filter(|(_, frame)| frame.len() > TRANSPORT + 8)
            {
                let seq = number(frame, TRANSPORT + 4).wrapping_add((place * len) as u32);
                frame[TRANSPORT + 4..][..4].copy_from_slice(&seq.to_be_bytes());
            }
            let frames: Vec<Vec<_>> = frames
                .iter_mut()
                .map(|frame| frame.chunks_mut(piece.max(7)).map(VolatileSlice::from).collect())
                .collect();
            stack.transmit_all(frames.iter().map(Vec::as_slice));
            runtime.block_on(tokio::task::yield_now());
            pages.room = rng.random_range(0..4);
            stack.process(&mut pages);
            for frame in pages.frames.drain(..) {
                assert_eq!(
                    number(&frame, IP) as u16 as usize,
                    frame.len() - IP,
                    "the IP length is the frame's"
                );
                if frame[IP + 9] == 6
                    && let Some(expected) = expected.get_mut(number(&frame, TRANSPORT) as u16 as usize)
                {
                    let payload = frame.len() - TRANSPORT - usize::from(frame[TRANSPORT + 12] >> 4) * 4;
                    let len = payload as u32 + u32::from(frame[TRANSPORT + 13] & 3 != 0);
                    *expected =
                        [number(&frame, TRANSPORT + 8), number(&frame, TRANSPORT + 4).wrapping_add(len)];
                    carried += payload;
                }
            }
        }
        assert!(carried > 1 << 20, "the fuzzer reached open connections for only {carried} bytes");
    });
}

/// With no daemon and no receive buffers, so that nothing drains.
#[test]
fn a_flood_of_connections_is_cut_off_at_the_limit() {
    let (mut stack, mut pages) = (Stack::new().unwrap(), Pages::new(0));
    for port in 0..u16::MAX {
        stack.transmit(&[segment([port, 80], [0, 0], 0x02, 1000, 0).as_mut_slice().into()]);
    }
    assert_eq!(stack.process(&mut pages), Progress::Starved);
    pages.room = usize::MAX;
    assert_eq!(stack.process(&mut pages), Progress::Idle);
    assert_eq!(number(&pages.frames[0], TRANSPORT) as u16 as usize, MAX_FLOWS, "the first port refused");
    assert!(pages.frames.len() < 10_000 && pages.frames.iter().all(|frame| frame[TRANSPORT + 13] == 0x14));
}
