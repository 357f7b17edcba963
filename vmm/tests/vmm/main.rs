//! The VMM's promises, with real guests on KVM. A boot is slow, so each test makes the most of one.

mod harness;

use std::path::Path;
use std::time::Duration;

use harness::{Launched, agent, on_kvm, proc_number, shell, until};
use slipway_blockstore::SaveOptions;
use slipway_guest_agent::protocol::Command;
use slipway_vmm::{Error, Exit, Machine, Shape, read_console};

#[test]
fn a_busy_machine_carries_on_from_every_save() {
    on_kvm(async |bench| {
        let machine = bench.launch().await.machine;
        bench.boot(&machine, Shape { vcpus: 2, memory_mib: 4096 }).await.unwrap();
        let volume = bench.start(&machine).await;
        assert_eq!(shell(&machine, "nproc").await, "2\n");
        // It ends, with a mark, if a write that completed is ever missing from the disk.
        let writer = "head -c 1M /dev/urandom > /a; head -c 1M /dev/urandom > /b
            while [ ! -e /stop ]; do for file in a b; do
                dd if=/$file of=/c bs=64K oflag=direct conv=notrunc status=none &&
                dd if=/c bs=64K iflag=direct status=none | cmp - /$file || exit 1
            done; done";
        let writer = agent(&machine).spawn(Command::shell(writer)).await.unwrap().id;
        let chatter = tokio::spawn({
            let machine = machine.clone();
            async move { while agent(&machine).run(Command::argv(["echo"]), 16).await.is_ok() {} }
        });

        for _ in 0..2 {
            shell(&machine, "until [ -s /c ]; do sleep 0.1; done").await;
            machine.pause().await.unwrap();
            let disk = volume.save(SaveOptions::NOW).await.unwrap();
            let saved = bench.save(&machine).await;

            let copy = bench.restore(&saved).await.machine;
            let _volume = bench.attach(&copy, disk.root()).await;
            assert_eq!(shell(&copy, "sleep 0.1; touch /stop; echo ok").await, "ok\n");
            let (_, mut output) = agent(&copy).attach(writer, Default::default(), true).await.unwrap();
            while output.next().await.unwrap().is_some() {}
            assert_eq!(agent(&copy).status(writer).await.unwrap().exit.unwrap().shell_status(), 0);
            copy.kill().await;
            assert_eq!(copy.exited().await, Exit::Killed);

            disk.committed().await.unwrap();
            machine.resume().await.unwrap();
        }
        assert!(!chatter.is_finished(), "a pause broke a connection");
    });
}

#[test]
fn a_template_starts_machines_that_idle_shrink_and_tell_how_they_ended() {
    on_kvm(async |bench| {
        let machine = bench.launch().await.machine;
        let too_large = Shape { vcpus: 17, memory_mib: 512 };
        assert_eq!(bench.boot(&machine, too_large).await, Err(Error::Shape(too_large)));
        let empty = || tempfile::tempfile().unwrap();
        assert!(matches!(machine.restore(empty(), empty()).await, Err(Error::Damaged(_))));
        bench.boot(&machine, Shape { vcpus: 1, memory_mib: 512 }).await.unwrap();
        agent(&machine).ping().await.unwrap();
        let template = bench.save(&machine).await;

        // Without a disk, a machine ends when its client goes.
        let process = format!("/proc/{}", machine.pid());
        drop(machine);
        until("it has gone", async || !Path::new(&process).exists()).await;

        let machine = bench.restore(&template).await.machine;
        machine.record_working_set().await.unwrap();
        let _volume = bench.start(&machine).await;
        let pages = machine.working_set().await.unwrap();
        assert!(!pages.read.is_empty() && !pages.written.is_empty());
        let resident_mib = || proc_number(&machine, "status", "RssAnon:") >> 10;
        let before = resident_mib();
        shell(&machine, "head -c 128M /dev/zero > /dev/shm/fill").await;
        assert!(resident_mib() > before + 100);
        shell(&machine, "rm /dev/shm/fill").await;
        until("freed memory is back with the host", async || resident_mib() < before + 64).await;
        let wake_ups = || proc_number(&machine, "status", "voluntary_ctxt_switches:");
        until("the main thread sleeps undisturbed", async || {
            let before = wake_ups();
            tokio::time::sleep(Duration::from_millis(1500)).await;
            wake_ups() == before
        })
        .await;
        machine.kill().await;

        let panic = Exit::Crashed("a kernel panic".into());
        for (key, exit) in [('o', Exit::PowerOff), ('b', Exit::Reboot), ('c', panic)] {
            let Launched { machine, socket, console } = bench.restore(&template).await;
            machine.prefault(pages.clone()).await.unwrap();
            let volume = bench.start(&machine).await;
            let end = Command::shell(format!(
                "echo going > /dev/ttyS0; sleep 0.5; echo {key} > /proc/sysrq-trigger"
            ));
            agent(&machine).spawn(end).await.unwrap();
            drop(machine);

            for _ in 0..2 {
                assert_eq!(Machine::reconnect(&socket).await.unwrap().exited().await, exit);
            }
            assert!(String::from_utf8_lossy(&read_console(&console).unwrap()).contains("going\n"));
            assert!(volume.save(SaveOptions::NOW).await.unwrap().changed());
            let machine = Machine::reconnect(&socket).await.unwrap();
            assert_eq!(machine.resume().await, Err(Error::Ended));
            machine.kill().await;
            assert_eq!(Machine::reconnect(&socket).await.err(), Some(Error::Gone));
        }
    });
}

#[test]
fn a_machine_is_jailed_before_it_has_a_guest() {
    on_kvm(async |bench| {
        let layers = bench.launcher.jail().await.unwrap();
        let everything = slipway_emulated_host::is_inside();
        for layer in layers.iter().filter(|layer| everything || layer.name == "seccomp") {
            assert!(layer.in_force, "{layer:?}");
        }

        let machine = bench.launch().await.machine;
        assert_eq!(machine.pause().await, Err(Error::NotStarted));
        assert_eq!(proc_number(&machine, "status", "Seccomp:"), 2);
        assert_eq!(proc_number(&machine, "status", "NoNewPrivs:"), 1);
        assert_eq!(proc_number(&machine, "status", "CapEff:"), 0);
        assert_ne!(proc_number(&machine, "status", "Uid:"), 0);
        if rustix::process::geteuid().is_root() {
            assert_eq!(std::fs::read(format!("/proc/{}/environ", machine.pid())).unwrap(), b"");
            assert_eq!(std::fs::read_dir(format!("/proc/{}/root", machine.pid())).unwrap().count(), 0);
        }
    });
}
