//! A guest that takes all that it can, beside one that only wants to work.

use std::sync::atomic::Ordering::Relaxed;

use super::{SUNK, UNSAVED_MIB, WORLD};
use crate::harness::{eventually, text};
use crate::history::{history, newest, pull, take};

/// Setting memory aside takes no time, where filling it would. `tail` is left enough that its death makes room for
/// the shell. What is given back afterwards is for the other floods.
const EXHAUST_MEMORY: &str = "aside=/proc/sys/vm/nr_hugepages; echo 1000 >$aside; read -r all <$aside
    echo $((all - 16)) >$aside; (echo 1000 >/proc/self/oom_score_adj; exec tail /dev/zero); echo $?
    echo $((all - 60)) >$aside";
/// It lowers its command's limit to reach it sooner. The processes stay.
const EXHAUST_PROCESSES: &str = r#"echo 30 >/sys/fs/cgroup/$(cut -d: -f3 /proc/self/cgroup)/pids.max
    exec perl -e 'while (defined(my $child = fork)) { sleep if !$child } print $!'"#;
/// These go on until the sandbox stops. The disk's comes first for the guest's CPU, and the others take the rest.
const FLOODS: &str = "echo last >/note; echo 48000000 >/proc/sys/vm/dirty_bytes
    nice -19 cat /dev/zero >/dev/tcp/host.slipway.internal/$SINK &
    nice -19 yes flood >/dev/ttyS0 &
    nice -19 sh -c 'while :; do (echo 1000 >/proc/self/oom_score_adj; exec tail /dev/zero); done' &
    cat /dev/zero >/flood &";

#[test]
fn a_flooding_guest_leaves_its_neighbour_answering_and_saving_and_can_be_stopped() {
    let host = &WORLD.host;
    let (neighbour, flooder) = (host.minimal(), host.minimal());
    assert_eq!(flooder.root(EXHAUST_MEMORY), "137");
    assert_eq!(flooder.root(EXHAUST_PROCESSES), "Resource temporarily unavailable");
    flooder.root(&FLOODS.replace("$SINK", &WORLD.sink_port.to_string()));
    eventually("it floods the network", || SUNK.load(Relaxed) > 1 << 20);
    eventually("it floods its console", || flooder.verb("logs", &[]).contains("flood\nflood\n"));

    std::fs::write(WORLD.site.join("neighbour"), "fetched").unwrap();
    let fetch =
        format!("exec 3<>/dev/tcp/files.example.test/{}; printf 'GET /neighbour \\n\\n' >&3", WORLD.web_port);
    neighbour.sh(&format!("{fetch}; tail -n1 <&3 >note; sync"));
    assert_eq!(pull(host, &take(&neighbour), "/home/user/note"), "fetched");

    eventually("its disk has been saved again and again", || history(&flooder).len() >= 3);
    // An overlay that has been saved may not have been removed yet, and a last write may cross the bound.
    let overlays = format!(
        "du -cm {}/store/overlays/{}* 2>/dev/null | tail -n1 | cut -f1",
        host.home.display(),
        flooder.id
    );
    let unsaved: u64 = host.on_machine(&overlays).parse().unwrap();
    assert!(unsaved <= 2 * UNSAVED_MIB + 8, "{unsaved} MiB are unsaved");

    // It has more to flush than may be unsaved, so the stop has to save as it goes.
    let stop = host.run(&["stop", &flooder.id]);
    assert!(stop.status.success() && !text(&stop.stderr).contains("lost"), "{stop:?}");
    assert_eq!(flooder.state(), "archived");
    assert_eq!(pull(host, &newest(&flooder), "/note"), "last");
    eventually("its machine has gone", || flooder.vmms().is_empty());
    assert_eq!(neighbour.sh("cat note"), "fetched");
}
