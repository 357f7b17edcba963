use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use slipway_images::{BuiltIn, Progress};

use crate::disk::{Disk, e2fsprogs, images};

#[tokio::test]
async fn the_initramfs_has_a_static_agent_and_its_modules_in_order() {
    let kernel = images().kernel(Progress::none()).await.unwrap();
    assert!(fs::read(&kernel.vmlinux).unwrap().starts_with(b"\x7fELF"));
    let mut files = BTreeMap::new();
    let mut archive = File::open(&kernel.initramfs).unwrap();
    while let Some(entry) = cpio::NewcReader::new(archive).ok().filter(|next| !next.entry().is_trailer()) {
        let contents: &mut Vec<u8> = files.entry(entry.entry().name().to_owned()).or_default();
        archive = entry.to_writer(contents).unwrap();
    }

    // An executable at a fixed address, and no program header that names an interpreter.
    let init = &files["init"];
    assert_eq!((&init[..4], init[16]), (&b"\x7fELF"[..], 2));
    assert!(init[64..].chunks(56).take(init[56].into()).all(|header| header[..4] != [3, 0, 0, 0]));

    let early: Vec<_> = files.keys().filter_map(|name| name.strip_prefix("early/")?.get(3..)).collect();
    let position = |name| early.iter().position(|module| *module == name).unwrap();
    assert!(position("vsock.ko") < position("vmw_vsock_virtio_transport.ko"));
    assert!(position("net_failover.ko") < position("virtio_net.ko"));
    let modules = format!("lib/modules/{}", kernel.release);
    let table = String::from_utf8_lossy(&files[&format!("{modules}/modules.dep")]);
    assert!(["overlay", "veth", "nf_nat", "br_netfilter"].iter().all(|name| table.contains(name)));
    for module in table.split([':', ' ', '\n']).filter(|word| !word.is_empty()) {
        assert!(files.contains_key(&format!("{modules}/{module}")), "{module}");
    }

    let again = images().kernel(Progress::new(|step| panic!("it is cached, yet: {step}"))).await.unwrap();
    assert_eq!(again.id, kernel.id);
}

#[tokio::test]
async fn built_in_images_have_a_user_and_no_identity() {
    for image in BuiltIn::ALL {
        let disk = Disk::checked(&images().built_in_disk(image, Progress::none()).await.unwrap());
        assert!(disk.read("/etc/passwd").contains("user:x:1000:1000::/home/user:/bin/bash"));
        assert_eq!(disk.stat("/home/user").1, "040755/1000/1000");
        assert_eq!(disk.stat("/etc").1, "040755/0/0");
        for file in ["machine-id", "hostname", "resolv.conf", "apt/apt.conf.d/99mmdebstrap"] {
            assert_eq!(disk.read(&format!("/etc/{file}")), "", "{file}");
        }
        assert!(!disk.list("/etc/ssh").contains("ssh_host"));
        assert_eq!(disk.list("/usr/sbin").split(' ').any(|name| name == "init"), image == BuiltIn::Base);
        if image == BuiltIn::Base {
            assert_eq!(disk.stat("/usr/bin/sudo").1, "104755/0/0");
            for timer in disk.list("/etc/systemd/system/timers.target.wants").split(' ') {
                assert!(
                    disk.ask(&format!("stat /etc/systemd/system/{timer}")).contains("/dev/null"),
                    "{timer}"
                );
            }
        }
    }
}

#[tokio::test]
async fn an_image_grows_to_the_largest_size_for_almost_nothing() {
    let original = images().built_in_disk(BuiltIn::Minimal, Progress::none()).await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("disk");
    assert!(e2fsprogs("cp").arg("--sparse=always").arg(&original).arg(&copy).status().unwrap().success());
    let stored = || fs::metadata(&copy).unwrap().blocks() * 512;
    let before = stored();
    let grown =
        e2fsprogs("resize2fs").arg(&copy).arg("251G").env("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1").output();
    assert!(grown.unwrap().status.success());
    assert!(stored() - before < 32 << 20, "{} bytes more", stored() - before);
    let facts = Disk::checked(&copy).ask("stats -h");
    let inodes = facts.lines().find_map(|line| line.strip_prefix("Inode count:")).unwrap();
    assert_eq!(inodes.trim().parse(), Ok((251_u64 << 30) / 16384));
}
