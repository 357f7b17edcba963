//! The `/init` of every guest.

fn main() -> std::process::ExitCode {
    slipway_guest_agent::agent::main()
}
