//! Random lifecycle calls, kills and cuts, while guests write records whose checksums are known here.
//!
//! A record that was written before an acknowledged stop, pause or snapshot is never lost. Nor is any other, unless
//! its machine was killed or left behind. At the end everything is deleted, and nothing of it may be left. A seed
//! fixes the steps, though not where in a stop a kill lands.

use std::process::Stdio;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};

use crate::harness::{SIZE, eventually, files_under, noise, text};
use crate::site::{Member, Site};

const SETTINGS: &str =
    "spares = 0\nsave_every = '5s'\ncollect_after = '5s'\n[keep]\nall = '5s'\n[fleet]\nlease = '10s'";
const MOST_SANDBOXES: usize = 3;

#[derive(Clone)]
struct Model {
    id: String,
    /// The checksum of each record.
    records: Vec<String>,
    /// How many of them an acknowledgement covers.
    acknowledged: usize,
}

struct Soak {
    hosts: [Member; 2],
    site: Site,
    sandboxes: Vec<Model>,
    random: blake3::OutputReader,
}

pub(crate) fn run(seed: u64, steps: usize) {
    println!("seed {seed}");
    let site = Site::new();
    let random = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    let mut soak =
        Soak { hosts: [(); 2].map(|()| site.join(SETTINGS, &[])), site, sandboxes: Vec::new(), random };
    for step in 1..=steps {
        let began = std::time::Instant::now();
        let what = soak.step();
        println!("{step}: {what} ({:.1?})", began.elapsed());
    }
    soak.finish();
    println!("no acknowledged record was lost, and nothing is left");
}

impl Soak {
    fn below(&mut self, bound: usize) -> usize {
        let mut bytes = [0; 4];
        self.random.fill(&mut bytes);
        u32::from_le_bytes(bytes) as usize % bound
    }

    /// Every sandbox is running before and after.
    fn step(&mut self) -> String {
        let via = self.below(2);
        if self.sandboxes.is_empty() {
            let id = self.hosts[via].ok(&[&["new", "--image", "minimal", "--ttl", "1d"], &SIZE[..]].concat());
            self.sandboxes.push(Model { id, records: Vec::new(), acknowledged: 0 });
        }
        let at = self.below(self.sandboxes.len());
        self.write_record(via, at);
        let (id, choice) = (self.sandboxes[at].id.clone(), self.below(16));
        let holder = self.holder_of(&id);
        let (host, mut lossy) = (&self.hosts[via], Vec::new());
        let what = match choice {
            0..=3 => {
                let verb = [&["stop"][..], &["stop"], &["pause"], &["snapshot", "take"]][choice];
                host.ok(&[verb, &[&id]].concat());
                self.acknowledge(at);
                verb.join(" ")
            }
            4 | 5 if self.sandboxes.len() < MOST_SANDBOXES => {
                let id = host.ok(&["fork", &id, "--ttl", "1d"]);
                self.acknowledge(at);
                self.sandboxes.push(Model { id, ..self.sandboxes[at].clone() });
                "fork".into()
            }
            4..=6 => {
                host.ok(&["delete", &self.sandboxes.remove(at).id, "--yes"]);
                "delete".into()
            }
            7 => {
                let drained = &self.hosts[holder].id;
                host.ok(&["hosts", "drain", drained]);
                host.ok(&["hosts", "undrain", drained]);
                "drain".into()
            }
            8 => {
                let mut stop = host.command(&["stop", &id]).stderr(Stdio::null()).spawn().unwrap();
                self.hosts[1 - via].run(&["resume", &id]);
                stop.wait().unwrap();
                "a stop beside a resume".into()
            }
            9 => {
                let [pid] = self.hosts[holder].holders(&format!("consoles/{id}*"))[..] else {
                    panic!("not one VMM")
                };
                self.hosts[holder].on_machine(&format!("kill -9 {pid}"));
                lossy.push(id.clone());
                "kill its VMM".into()
            }
            _ => self.break_host(at, holder, choice, &mut lossy),
        };
        (0..self.sandboxes.len()).for_each(|at| self.verify(via, at, &lossy));
        format!("{what}, {id} on host {holder}")
    }

    fn holder_of(&self, id: &str) -> usize {
        usize::from(
            self.site.database.sql(&format!("SELECT host FROM sandboxes WHERE id = '{id}'"))
                == self.hosts[1].id,
        )
    }

    fn acknowledge(&mut self, at: usize) {
        self.sandboxes[at].acknowledged = self.sandboxes[at].records.len();
    }

    /// It is not synced.
    fn write_record(&mut self, via: usize, at: usize) {
        let bytes = noise(&self.below(1 << 30).to_string(), 1 + self.below(256 << 10));
        let Model { id, records, .. } = &mut self.sandboxes[at];
        let write = format!("cat > record-{:06}", records.len());
        let output = self.hosts[via].run_with_input(&["exec", id, "--", "sh", "-c", &write], &bytes);
        assert!(output.status.success(), "{}", text(&output.stderr));
        records.push(hex::encode(digest(&SHA256, &bytes)));
    }

    /// Breaks a host at some moment of a stop, and mends it.
    fn break_host(&mut self, at: usize, holder: usize, choice: usize, lossy: &mut Vec<String>) -> String {
        let (delay, id) = (Duration::from_millis(self.below(1500) as u64), &self.sandboxes[at].id);
        let (victim, other) = (&self.hosts[holder], &self.hosts[1 - holder]);
        let ids = self.sandboxes.iter().map(|sandbox| sandbox.id.clone());
        let held: Vec<_> = ids.filter(|id| self.holder_of(id) == holder).collect();
        let stop = other.command(&["stop", id]).stderr(Stdio::piped()).spawn().unwrap();
        std::thread::sleep(delay);
        let (what, is_lost, fault): (_, _, fn(&Member)) = match choice {
            10 | 11 => ("kill its daemon", false, |host| host.kill_daemon()),
            12 => ("crash its host", false, Member::crash),
            13 => ("lose its host", true, Member::crash),
            _ => ("cut its host off", true, |host| host.cable.cut()),
        };
        fault(victim);
        if is_lost {
            other.until_sees(victim, "lost");
        }
        let stopped = stop.wait_with_output().unwrap().status.success();
        if is_lost {
            // The others wait for their host.
            eventually("it runs elsewhere", || other.run(&["resume", id]).status.success());
            other.ok(&["store", "gc"]);
            lossy.push(id.clone());
        }
        if matches!(choice, 12 | 13) {
            lossy.extend(held);
        }
        victim.cable.mend();
        victim.ok(&["daemon", "start"]);
        other.until_sees(victim, "up");
        eventually("nothing is stranded", || {
            self.site.database.sql("SELECT id FROM sandboxes WHERE stranded = 1").is_empty()
        });
        if stopped {
            self.acknowledge(at);
        }
        format!("{what} {delay:?} into a stop that was {}acknowledged", if stopped { "" } else { "not " })
    }

    fn verify(&mut self, via: usize, at: usize, lossy: &[String]) {
        let (host, Model { id, records, acknowledged }) = (&self.hosts[via], &mut self.sandboxes[at]);
        let sums = ["exec", id, "--", "bash", "-c", "shopt -s nullglob; sha256sum record-* /dev/null"];
        let mut found = String::new();
        eventually(&format!("{id} runs"), || {
            let output = host.run(&sums);
            found = text(&output.stdout);
            if !output.status.success() {
                host.run(&["resume", id]);
            }
            output.status.success()
        });
        let is_there =
            |(number, sum): &(usize, &String)| found.contains(&format!("{sum}  record-{number:06}"));
        let whole = records.iter().enumerate().take_while(is_there).count();
        let owed = if lossy.contains(id) { *acknowledged } else { records.len() };
        assert!(whole >= owed, "{id} has {whole} whole records, and should have {owed}:\n{found}");
        records.truncate(whole);
    }

    fn finish(self) {
        let (host, count) =
            (&self.hosts[0], |rows: &str| self.site.database.sql(&format!("SELECT COUNT(*) FROM {rows}")));
        eventually("the strays are settled", || count("strays") == "0");
        host.ok(&["store", "check"]);
        self.sandboxes.iter().for_each(|sandbox| drop(host.ok(&["delete", &sandbox.id, "--yes"])));
        for rows in ["sandboxes", "snapshots", "pins", "stretches WHERE ended_at = 9223372036854775807"] {
            eventually(&format!("there are no {rows}"), || count(rows) == "0");
        }
        eventually("only the image's packs are left", || {
            count("(SELECT DISTINCT domain FROM packs) AS domains") == "1"
                && count("packs") == self.site.bucket.list("packs").len().to_string()
        });
        eventually("no record is left", || self.site.bucket.list("records/sandboxes").is_empty());
        for host in &self.hosts {
            eventually("no machine is left", || host.holders("consoles/*").is_empty());
            eventually("no file is left", || {
                files_under(&host.home).iter().all(|file| !file.contains("bx_"))
            });
        }
    }
}
