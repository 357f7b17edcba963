//! Times a guest's agent with no daemon in between, as the baseline of `scripts/bench-api`.
//!
//!     raw-channel SOCKET FILE SAMPLES
//!
//! It takes over the machine that listens at SOCKET, and prints a job and its seconds on each line. FILE is in the
//! guest, and is replaced by another of its size.

use std::error::Error;
use std::path::Path;
use std::time::Instant;

use slipway_guest_agent::client::Agent;
use slipway_guest_agent::protocol::{Access, Command};
use slipway_vmm::{AGENT_PORT, Machine};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [socket, file, samples] = &words[..] else { return Err("give SOCKET FILE SAMPLES".into()) };
    let machine = Machine::reconnect(Path::new(socket)).await?;
    let agent = || machine.connect(AGENT_PORT).map(Agent::new);
    let mebibytes = agent()?.files(Access::default()).stat(file).await?.size >> 20;
    let piece = vec![b'x'; 1 << 20];
    for _ in 0..samples.parse()? {
        agent()?.files(Access::default()).delete(file, false).await?;
        let began = Instant::now();
        let mut upload = agent()?.files(Access::default()).write(file, None).await?;
        for _ in 0..mebibytes {
            upload.write(&piece).await?;
        }
        upload.finish().await?;
        println!("in {}", began.elapsed().as_secs_f64());

        let began = Instant::now();
        let (_, mut download) = agent()?.files(Access::default()).read(file).await?;
        while download.next().await?.is_some() {}
        println!("out {}", began.elapsed().as_secs_f64());

        let began = Instant::now();
        let (_, _input, mut output) = agent()?.exec(Command::argv(["cat", file])).await?;
        while output.next().await?.is_some() {}
        println!("print {}", began.elapsed().as_secs_f64());
    }
    Ok(())
}
