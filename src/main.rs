fn main() -> std::process::ExitCode {
    // A VMM is this same program. It forks, so it has to start before any thread does.
    if std::env::args_os().nth(1).is_some_and(|verb| verb == "vmm") {
        return slipway_vmm::main();
    }
    slipway_cli::main()
}
