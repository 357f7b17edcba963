//! The jail is entered by a process with one thread, so these tests run this program again as a warm parent.

mod filters;
mod reach;
mod shares;

use std::process::{Command, Stdio};

const ROLE: &str = "--warm-parent";

/// Takes over before the test harness starts a thread.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn play_role() {
        let words: Vec<String> = std::env::args().skip(1).collect();
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let [ROLE, role, words @ ..] = &words[..] else { return };
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            std::process::exit(101);
        }));
        match *role {
            "reach" => reach::play(words),
            _ => shares::play(words),
        }
        std::process::exit(0);
    }
    play_role
};

/// What a warm parent and its children print. They must print no error.
fn warm_parent(words: &[&str], input: Stdio) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(ROLE).args(words).stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut parent = command.spawn().unwrap();
    // Children may wait for the end of their input.
    let input = parent.stdin.take();
    parent.wait().unwrap();
    drop(input);
    let output = parent.wait_with_output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}
