//! `cp`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::assert_contains;
use crate::harness::{files_under, noise, shared};

#[test]
fn files_and_folders_go_in_and_come_back_the_same() {
    let host = shared();
    let sandbox = host.minimal();
    let here = host.folder.join(&sandbox.id);
    let local = |path: &str| here.join(path).to_str().unwrap().to_owned();
    let remote = |path: &str| format!("{}:{path}", sandbox.id);
    let data = noise("copy", 3 << 20);
    fs::create_dir_all(local("tree/deep/empty")).unwrap();
    fs::write(local("tree/deep/da ta"), &data).unwrap();
    fs::write(local("tree/run.sh"), "echo ran").unwrap();
    fs::set_permissions(local("tree/run.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink("deep/da ta", local("tree/link")).unwrap();

    host.ok(&["cp", &local("tree"), &remote("")]);
    host.ok(&["cp", &local("tree/run.sh"), &remote("/tmp/renamed")]);
    assert_eq!(
        sandbox.sh("tree/run.sh; /tmp/renamed; stat -c %U tree/deep/empty; readlink tree/link"),
        "ran\nran\nuser\ndeep/da ta"
    );

    host.ok(&["cp", &remote("tree"), &local("back")]);
    host.ok(&["cp", &remote("tree/deep/da ta"), &local("")]);
    assert_eq!(files_under(&here.join("back")), ["deep/da ta", "link", "run.sh"]);
    assert!(fs::read(local("back/link")).unwrap() == data && fs::read(local("da ta")).unwrap() == data);
    assert_eq!(fs::metadata(local("back/run.sh")).unwrap().permissions().mode() & 0o100, 0o100);

    assert_contains!(host.fails(1, &["cp", &remote("missing"), &local("da ta")]), "No such file");
    assert!(fs::read(local("da ta")).unwrap() == data);
    assert_contains!(host.fails(1, &["cp", &local("missing"), &remote("x")]), "No such file");
    assert_contains!(host.fails(1, &["cp", &local("da ta"), &remote("/root/x")]), "Permission denied");
    host.ok(&["cp", "--user", "root", &local("da ta"), &remote("/root/x")]);
    host.fails(2, &["cp", &local("da ta"), &local("other")]);
}
