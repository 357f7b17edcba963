//! What the agent promises inside a guest, beyond what its own tests can show without one.

use crate::harness::{eventually, shared};

#[test]
fn a_timeout_kills_descendants_that_left_the_session() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.sh("setsid sleep 600 & echo $! > bystander");
    let line = "setsid sleep 600 & echo $! > escaped; wait";
    host.fails(124, &["exec", &sandbox.id, "--timeout", "10s", "--", "bash", "-c", line]);
    eventually("it is gone", || {
        sandbox.sh("pid=$(cat escaped) && [ ! -e /proc/$pid ] && echo gone; true") == "gone"
    });
    // Later commands may be given the cgroups of earlier ones, but never a live or a killed one.
    assert_eq!(sandbox.sh("cat /proc/$(cat bystander)/comm; ls /proc/self/fd"), "sleep\n0\n1\n2\n3");
}

#[test]
fn the_agent_outlives_a_guest_that_runs_out_of_memory_or_processes() {
    let host = shared();
    let sandbox = host.minimal();
    // Reserving the memory takes no time, where filling it would. What is left is enough for a shell.
    sandbox.root(
        "aside=/proc/sys/vm/nr_hugepages; echo 1000 >$aside; read -r all <$aside; echo $((all - 16)) >$aside",
    );
    host.fails(137, &["exec", &sandbox.id, "--", "tail", "/dev/zero"]);
    sandbox.root("echo 0 > /proc/sys/vm/nr_hugepages");
    assert_eq!(sandbox.sh("cat /proc/self/oom_score_adj /proc/$PPID/oom_score_adj"), "0\n-1000");

    let limit = sandbox.sh("cat /sys/fs/cgroup/$(cut -d: -f3 /proc/self/cgroup)/pids.max");
    assert!(limit.parse::<u32>().unwrap() < sandbox.sh("ulimit -u").parse().unwrap());
    sandbox.root("kill -TERM -1; kill -HUP -1");
    assert_eq!(sandbox.sh("echo ok"), "ok");
}

#[test]
fn a_full_disk_still_starts_and_deleted_files_give_their_space_back() {
    let host = shared();
    let sandbox = host.minimal();
    sandbox.root("fallocate -l 1T /full; rm /etc/hostname; cat /dev/zero > /rest; true");
    let fork = sandbox.fork();
    assert_eq!(fork.sh("uname -n"), fork.id.replace('_', "-"));
    let discarded = || fork.sh("read -a io < /sys/block/vda/stat; echo ${io[13]}").parse::<u64>().unwrap();
    fork.root("rm /full; sync");
    eventually("the space is discarded", || discarded() * 512 > 1 << 30);
}
