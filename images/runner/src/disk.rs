//! Times direct 4 KiB I/O on a file, four requests at a time.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Instant;

const BLOCKS: u64 = 8192;
const THREADS: u64 = 4;
/// Of each kind, for each thread.
const REQUESTS: u64 = 256;

#[repr(align(4096))]
struct Aligned<const N: usize>([u8; N]);

/// Prints microseconds a request for: random writes, random reads, sequential writes, sequential reads.
pub(crate) fn time(path: &str) -> io::Result<()> {
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_DIRECT)
        .open(path)?;
    if file.metadata()?.len() == 0 {
        let chunk = Box::new(Aligned([1; 256 << 10]));
        (0..BLOCKS * 4096).step_by(chunk.0.len()).try_for_each(|at| file.write_all_at(&chunk.0, at))?;
        file.sync_all()?;
    }
    for (random, write) in [(true, true), (true, false), (false, true), (false, false)] {
        let work = |thread: u64| {
            let mut block = Aligned([thread as u8 + 2; 4096]);
            (0..REQUESTS).try_for_each(|request| {
                let nth = thread * REQUESTS + request;
                // An odd stride visits each block of a power of two once.
                let at = if random { nth * 2_654_435_761 % BLOCKS } else { nth } * 4096;
                if write { file.write_all_at(&block.0, at) } else { file.read_exact_at(&mut block.0, at) }
            })
        };
        let began = Instant::now();
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|thread| scope.spawn(move || work(thread))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
        })?;
        println!("{}", began.elapsed().as_secs_f64() * 1e6 / (THREADS * REQUESTS) as f64);
    }
    Ok(())
}
