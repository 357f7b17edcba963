//! The NBD server, against a client written from the specification. `SLIPWAY_FUZZ_CASES` makes the seeded tests
//! longer, and `SLIPWAY_FUZZ_SEED` moves their first seed.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use slipway_blockstore::nbd::{MAX_CONNECTIONS, Server};
use slipway_blockstore::{Disk, Root, Volume};

use crate::harness::{BLOCK, Home, MIB, Random, assert_same, domain, noise, soon};

const SIZE: usize = 4 * MIB;
const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const ZERO: u16 = 6;
const STATUS: u16 = 7;
const FUA: u16 = 1;
const ONE: u16 = 8;
const ERROR: u32 = 1 << 31;

fn seeds(default: u64) -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = number("SLIPWAY_FUZZ_SEED").unwrap_or(0);
    first..first + number("SLIPWAY_FUZZ_CASES").unwrap_or(default)
}

async fn serve(home: &Home, base: Root) -> (Volume, Server) {
    let (volume, link) = home.store.attach("disk", domain(), base).await.unwrap();
    (volume, Server::start(Disk::attach(link).unwrap(), "disk").unwrap())
}

async fn empty() -> (Home, Volume, Server) {
    let home = Home::new().await;
    let (volume, server) = serve(&home, Root::empty(SIZE as u64).unwrap()).await;
    (home, volume, server)
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

fn option(number: u32, data: &[u8]) -> Vec<u8> {
    [b"IHAVEOPT", &number.to_be_bytes()[..], &(data.len() as u32).to_be_bytes(), data].concat()
}

fn go(name: &str) -> Vec<u8> {
    [string(name), vec![0, 0]].concat()
}

fn query(context: &str) -> Vec<u8> {
    [string(""), vec![0, 0, 0, 1], string(context)].concat()
}

fn request(cookie: u64, command: u16, flags: u16, offset: u64, len: usize, data: &[u8]) -> Vec<u8> {
    let head = [0x2560_9513, u32::from(flags) << 16 | u32::from(command)].map(u32::to_be_bytes);
    let place = [cookie, offset].map(u64::to_be_bytes);
    [head.as_flattened(), place.as_flattened(), &(len as u32).to_be_bytes(), data].concat()
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The data or the extents, or else the error's number.
type Answer = Result<Vec<u8>, u64>;

struct Client(UnixStream);

impl Client {
    fn connect(server: &Server) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        server.serve(theirs);
        Self(ours)
    }

    fn greeted(server: &Server, flags: u8) -> Self {
        let client = Self::connect(server);
        assert_eq!(client.take(18), b"NBDMAGICIHAVEOPT\0\x03");
        client.send(&[0, 0, 0, flags]);
        client
    }

    fn ready(server: &Server, structured: bool) -> Self {
        let client = Self::greeted(server, 3);
        if structured {
            assert_eq!(client.negotiate(8, &[]), [1]);
            assert_eq!(client.negotiate(10, &query("base:allocation")), [4, 1]);
        }
        assert_eq!(client.negotiate(7, &go("")), [3, 3, 1]);
        client
    }

    fn send(&self, bytes: &[u8]) {
        (&self.0).write_all(bytes).unwrap();
    }

    fn take(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }

    fn is_closed(&self) -> bool {
        (&self.0)
            .read(&mut [0])
            .map_or_else(|error| error.kind() == std::io::ErrorKind::ConnectionReset, |len| len == 0)
    }

    /// The types of an option's replies.
    fn negotiate(&self, which: u32, data: &[u8]) -> Vec<u32> {
        self.send(&option(which, data));
        let mut kinds = Vec::new();
        while kinds.last().is_none_or(|kind| (2..ERROR).contains(kind)) {
            let head = self.take(20);
            assert_eq!((number(&head[..8]), number(&head[8..12])), (0x3_e889_0455_65a9, which.into()));
            kinds.push(number(&head[12..16]) as u32);
            self.take(number(&head[16..]) as usize);
        }
        kinds
    }

    /// The next reply, with its cookie. A simple one does not say how much data follows it.
    fn reply(&self, read_len: impl FnOnce(u64) -> usize) -> (u64, Answer) {
        let head = self.take(16);
        let (field, cookie) = (number(&head[4..8]), number(&head[8..]));
        if number(&head[..4]) == 0x6744_6698 {
            return (cookie, if field == 0 { Ok(self.take(read_len(cookie))) } else { Err(field) });
        }
        assert_eq!((number(&head[..4]), field >> 16), (0x668e_33ef, 1));
        let body = self.take(number(&self.take(4)) as usize);
        let answer = match field & 0xffff {
            0 => Ok(body),
            1 => Ok(body[8..].into()),
            5 => Ok(body[4..].into()),
            kind => {
                assert_eq!((kind, number(&body[4..6]) as usize), (0x8001, body.len() - 6));
                Err(number(&body[..4]))
            }
        };
        (cookie, answer)
    }

    fn call(&self, command: u16, flags: u16, offset: u64, len: usize, data: &[u8]) -> Answer {
        self.send(&request(7, command, flags, offset, len, data));
        let (cookie, answer) = self.reply(|_| if command == READ { len } else { 0 });
        assert_eq!(cookie, 7);
        answer
    }

    /// Lengths, and whether each is a hole.
    fn extents(&self, flags: u16, offset: usize, len: usize) -> Vec<(usize, bool)> {
        let bytes = self.call(STATUS, flags, offset as u64, len, &[]).unwrap();
        bytes.chunks(8).map(|extent| (number(&extent[..4]) as usize, number(&extent[4..]) == 3)).collect()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn options_are_answered_or_refused_and_the_handshake_goes_on() {
    let (_home, _volume, server) = empty().await;
    let client = Client::greeted(&server, 3);
    assert_eq!(client.negotiate(3, &[]), [2, 1]);
    assert_eq!(client.negotiate(5, &[]), [ERROR | 1]);
    assert_eq!(client.negotiate(999, &[1; 5000]), [ERROR | 1]);
    assert_eq!(client.negotiate(3, b"x"), [ERROR | 3]);
    assert_eq!(client.negotiate(7, &[0xff; 6]), [ERROR | 3]);
    assert_eq!(client.negotiate(7, &go("other")), [ERROR | 6]);
    assert_eq!(client.negotiate(6, &go("disk")), [3, 3, 1]);
    assert_eq!(client.negotiate(10, &query("base:allocation")), [ERROR | 3]);
    assert_eq!(client.negotiate(8, &[]), [1]);
    assert_eq!(client.negotiate(9, &query("base:")), [4, 1]);
    assert_eq!(client.negotiate(10, &query("qemu:dirty-bitmap:x")), [1]);
    assert_eq!(client.negotiate(7, &go("disk")), [3, 3, 1]);
    assert_eq!(client.call(STATUS, 0, 0, BLOCK, &[]), Err(22));

    for (flags, padding) in [(1, 124), (3, 0)] {
        let client = Client::greeted(&server, flags);
        client.send(&option(1, b""));
        assert_eq!(number(&client.take(10 + padding)[..8]), SIZE as u64);
        assert_eq!(client.call(READ, 0, 0, 3, &[]), Ok(vec![0; 3]));
    }
    let client = Client::greeted(&server, 3);
    assert_eq!(client.negotiate(2, &[]), [1]);
    assert!(client.is_closed() && Client::greeted(&server, 7).is_closed());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_request_gets_its_error_and_changes_nothing() {
    let (_home, _volume, server) = empty().await;
    for structured in [false, true] {
        let (client, end) = (Client::ready(&server, structured), SIZE as u64);
        assert_eq!(client.call(READ, 0, end - 1, 2, &[]), Err(22));
        assert_eq!(client.call(READ, 0, u64::MAX, 2, &[]), Err(22));
        assert_eq!(client.call(READ, 0, 0, u32::MAX as usize, &[]), Err(22));
        assert_eq!(client.call(WRITE, 0, end - 1, 2, b"no"), Err(28));
        assert_eq!(client.call(WRITE, 1 << 9, 0, 2, b"no"), Err(22));
        assert_eq!(client.call(ZERO, 0, end, 1, &[]), Err(28));
        assert_eq!(client.call(TRIM, 0, end, 1, &[]), Err(22));
        assert_eq!(client.call(STATUS, 0, 0, 0, &[]), Err(22));
        assert_eq!(client.call(99, 0, 0, 0, &[]), Err(22));
        assert_eq!(client.call(READ, 0, 0, 0, &[]), Ok(Vec::new()));
        assert_same(&client.call(READ, 0, 0, SIZE, &[]).unwrap(), &vec![0; SIZE]);
        client.send(&request(1, WRITE, 0, 0, 32 * MIB + 1, &[]));
        assert!(client.is_closed());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn block_status_is_exact_on_a_cold_cache() {
    let home = Home::new().await;
    let mut image = vec![0; SIZE];
    image[MIB..2 * MIB].copy_from_slice(&noise(1, MIB));
    let base = home.import(&image).await;
    home.store.evict().await.unwrap();
    let (_volume, server) = serve(&home, base).await;
    let client = Client::ready(&server, true);
    assert_eq!(client.extents(0, 0, SIZE), [(MIB, true), (MIB, false), (2 * MIB, true)]);
    assert_eq!(client.extents(ONE, 512, SIZE - 512), [(MIB - 512, true)]);
    client.call(TRIM, 0, MIB as u64, BLOCK, &[]).unwrap();
    assert_eq!(client.extents(0, MIB, 2 * BLOCK), [(BLOCK, true), (BLOCK, false)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn fua_and_a_flush_on_another_connection_outlast_the_server() {
    for (flags, flush) in [(FUA, false), (0, true)] {
        let (home, volume, server) = empty().await;
        let (writer, other) = (Client::ready(&server, true), Client::ready(&server, false));
        writer.call(WRITE, flags, 5, 4, b"kept").unwrap();
        if flush {
            other.call(FLUSH, 0, 0, 0, &[]).unwrap();
        }
        soon(server.end()).await;
        assert!(writer.is_closed());
        assert_eq!(&home.contents(home.save(&volume).await).await[5..9], b"kept");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_before_a_disconnect_are_served() {
    let (home, volume, server) = empty().await;
    let client = Client::ready(&server, true);
    client.send(&[request(1, WRITE, 0, 0, 4, b"last"), request(2, DISCONNECT, 0, 0, 0, &[])].concat());
    assert_eq!(client.reply(|_| 0), (1, Ok(Vec::new())));
    assert!(client.is_closed());

    let idle = Client::ready(&server, true);
    soon(server.disconnect()).await;
    assert!(idle.is_closed() && Client::connect(&server).is_closed());
    assert_eq!(&home.contents(home.save(&volume).await).await[..4], b"last");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_does_not_read_holds_up_nobody() {
    let (_home, _volume, server) = empty().await;
    let greedy = Client::ready(&server, true);
    greedy.send(&request(1, READ, 0, 0, SIZE, &[]).repeat(2000));
    let others: Vec<_> = (1..MAX_CONNECTIONS).map(|_| Client::ready(&server, false)).collect();
    others.iter().for_each(|other| assert_eq!(other.call(READ, 0, 0, 1, &[]), Ok(vec![0])));
    assert!(Client::connect(&server).is_closed());

    // Its later reads have not begun, so they were not all taken into memory.
    others[0].call(WRITE, 0, 0, 1, b"!").unwrap();
    assert!((0..10).any(|_| greedy.reply(|_| 0).1.unwrap()[0] == b'!'));
}

#[tokio::test(flavor = "multi_thread")]
async fn fuzz_pipelined_requests_match_a_model() {
    let (home, volume, server) = empty().await;
    let (clients, mut model) =
        ([false, true].map(|structured| Client::ready(&server, structured)), vec![0; SIZE]);
    for seed in seeds(150) {
        // Each request has a lane of the disk to itself, since NBD does not order those in flight.
        let (mut random, lane) = (Random(seed), SIZE / 16);
        let (mut stream, mut expected) = (Vec::new(), HashMap::new());
        for start in (0..SIZE).step_by(lane) {
            let (unit, most) = ([1, 512, BLOCK][random.below(3)], [2 * BLOCK, lane / 2][random.below(2)]);
            let (offset, len) =
                (start + random.below(lane / 2) / unit * unit, random.below(most) / unit * unit);
            let command = [READ, READ, READ, WRITE, WRITE, WRITE, TRIM, ZERO][random.below(8)];
            let data = if command == WRITE { noise(random.next(), len) } else { Vec::new() };
            let whole = offset.next_multiple_of(BLOCK)..(offset + len) / BLOCK * BLOCK;
            match command {
                WRITE => model[offset..][..len].copy_from_slice(&data),
                ZERO => model[offset..][..len].fill(0),
                TRIM if !whole.is_empty() => model[whole].fill(0),
                _ => {}
            }
            expected.insert(start as u64, model[offset..][..if command == READ { len } else { 0 }].to_vec());
            let flags = if random.below(200) == 0 { FUA } else { 0 };
            stream.extend(request(start as u64, command, flags, offset as u64, len, &data));
        }
        let (client, most) = (&clients[random.below(2)], [4000, MIB][random.below(2)]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut rest = &stream[..];
                while !rest.is_empty() {
                    client.send(rest.split_off(..rest.len().min(1 + random.below(most))).unwrap());
                }
            });
            while !expected.is_empty() {
                let (cookie, answer) = client.reply(|cookie| expected[&cookie].len());
                assert!(answer == Ok(expected.remove(&cookie).unwrap()), "seed {seed}, lane at {cookie}");
            }
        });
        let mut offset = 0;
        for (len, hole) in clients[1].extents(0, 0, lane) {
            assert!(!hole || model[offset..][..len].iter().all(|&byte| byte == 0), "seed {seed}");
            offset += len;
        }
        if seed % 64 == 32 {
            home.save(&volume).await;
        }
    }
    assert_same(&home.contents(home.save(&volume).await).await, &model);
}

#[tokio::test(flavor = "multi_thread")]
async fn fuzz_garbled_sessions_end_only_themselves() {
    let (_home, _volume, server) = empty().await;
    let bystander = Client::ready(&server, true);
    let messages = [
        option(3, &[]),
        option(8, &[]),
        option(9, &query("base:")),
        option(10, &query("base:allocation")),
        option(6, &go("disk")),
        option(7, &go("")),
        request(1, WRITE, 0, 100, 9, b"some data"),
        request(2, READ, 4, 0, 5000, &[]),
        request(3, TRIM, 0, 0, 9000, &[]),
        request(4, ZERO, 2, 7, 9000, &[]),
        request(5, STATUS, ONE, 0, SIZE, &[]),
        request(6, FLUSH, 0, 0, 0, &[]),
        request(7, DISCONNECT, 0, 0, 0, &[]),
    ];
    for seed in seeds(1500) {
        let (mut random, mut stream) = (Random(seed), vec![0, 0, 0, 3]);
        for message in &messages {
            let (mut message, at) = (message.clone(), random.below(message.len()));
            match random.below(40) {
                0..4 => message[at] = [0, 1, 0x7f, 0x80, 0xff, random.next() as u8][random.below(6)],
                4 => message[at..].fill(0xff),
                5 => message.truncate(at),
                6 => message = messages[random.below(messages.len())].clone(),
                7 if message.starts_with(b"IHAVEOPT") => {
                    message = option(random.below(12) as u32, &message[at.max(16)..]);
                }
                _ => {}
            }
            stream.extend(message);
        }
        let client = Client::connect(&server);
        let _may_be_cut_off =
            (&client.0).write_all(&stream).and_then(|()| client.0.shutdown(Shutdown::Write));
        if random.below(8) > 0 {
            let ended = (&client.0).read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(
                matches!(ended, Ok(18..) | Err(std::io::ErrorKind::ConnectionReset)),
                "seed {seed}: {ended:?}"
            );
        }
        assert!(bystander.call(READ, 0, 0, 1, &[]).is_ok(), "seed {seed}");
    }
}
