//! Real tools, against a server of the test's own.

use super::{BASE, WORLD};
use crate::harness::noise;

#[test]
fn large_files_go_both_ways_unchanged() {
    let (url, bytes) = (WORLD.url(), noise("download", 5 << 20));
    std::fs::write(WORLD.site.join("down"), &bytes).unwrap();
    BASE.sh(&format!(
        "curl -fsSo /tmp/copy {url}/down && curl -fsSo /dev/null -H Expect: -T /tmp/copy {url}/up"
    ));
    assert!(std::fs::read(WORLD.site.join("up")).unwrap() == bytes);
}

#[test]
fn apt_installs_a_package() {
    WORLD.sh(
        r"mkdir -p site/apt deb/DEBIAN deb/usr/bin
        printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: greets\n' >deb/DEBIAN/control
        printf '#!/bin/sh\necho from apt\n' >deb/usr/bin/greet; chmod -R 755 deb
        dpkg-deb --root-owner-group --build deb site/apt/greet.deb; cd site/apt
        { cat ../../deb/DEBIAN/control; echo Filename: greet.deb; echo Size: $(wc -c <greet.deb)
          echo SHA256: $(sha256sum <greet.deb | cut -c-64); } >Packages",
    );
    BASE.root(&format!(
        "rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] {}/apt ./' >/etc/apt/sources.list",
        WORLD.url()
    ));
    assert_eq!(BASE.sh("(sudo apt-get update && sudo apt-get install -y greet) >&2 && greet"), "from apt");
}

#[test]
fn pip_installs_a_package_as_the_user() {
    WORLD.sh(r#"mkdir -p site/pip/greet wheel/greet-1.dist-info; cd wheel
        echo 'def main(): print("from pip")' >greet.py
        (cd greet-1.dist-info; printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1\n' >METADATA; : >RECORD
         printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >WHEEL
         printf '[console_scripts]\npip-greet = greet:main\n' >entry_points.txt)
        python3 -m zipfile -c ../site/pip/greet/greet-1-py3-none-any.whl *
        echo '<!DOCTYPE html><a href="greet-1-py3-none-any.whl">greet</a>' >../site/pip/greet/index.html"#);
    let install =
        format!("pip install --index-url {}/pip --trusted-host files.example.test greet", WORLD.url());
    assert_eq!(BASE.sh(&format!("{install} >&2 && pip-greet")), "from pip");
}

#[test]
fn npm_installs_globally_as_the_user() {
    let url = WORLD.url();
    WORLD.sh(&format!(
        r#"mkdir -p site/npm package; about='"name": "greet", "version": "1.0.0", "bin": {{"npm-greet": "greet.js"}}'
        echo "{{$about}}" >package/package.json
        printf '#!/usr/bin/env node\nconsole.log("from npm")\n' >package/greet.js
        tar -czf site/npm/greet.tgz package
        echo '{{"name": "greet", "dist-tags": {{"latest": "1.0.0"}},
          "versions": {{"1.0.0": {{'"$about"', "dist": {{"tarball": "{url}/npm/greet.tgz"}}}}}}}}' >site/npm/greet"#
    ));
    assert_eq!(BASE.sh(&format!("npm i -g --registry {url}/npm/ greet >&2 && npm-greet")), "from npm");
}

#[test]
fn git_clones_a_repository() {
    WORLD.sh(
        "export GIT_CONFIG_GLOBAL=/dev/null; git init -q site/project; cd site/project; echo from git >greeting; git add .
        git -c user.name=test -c user.email=test@example.test commit -qm Greet; git update-server-info",
    );
    assert_eq!(
        BASE.sh(&format!("git clone -q {}/project/.git && cat project/greeting", WORLD.url())),
        "from git"
    );
}

#[test]
fn an_environment_is_cloned_before_setup_and_reaches_ssh() {
    let host = &WORLD.host;
    WORLD.sh(
        "export GIT_CONFIG_GLOBAL=/dev/null; git init -q -b main site/app; cd site/app
        git config user.name test; git config user.email test@example.test; git commit -q --allow-empty -m Begin
        git checkout -q -b next; echo cloned >README; git add .; git commit -qm Greet; git checkout -q main
        git update-server-info; cd ../..
        echo 'cat app/README; systemctl is-system-running' >setup.sh",
    );
    host.ok(&["env", "create", "cloning"]);
    host.ok(&["env", "set", "cloning", "TOKEN=from-the-environment"]);
    host.ok(&["env", "repo", "cloning", &format!("{}/app/.git", WORLD.url()), "--branch", "next"]);
    let sandbox = host.create("base", &["--environment", "cloning", "--setup-script", "setup.sh"]);

    sandbox.verb("wait", &["--for", "setup"]);
    crate::assert_contains!(sandbox.verb("logs", &["--setup"]), "cloned\nrunning");
    assert_eq!(sandbox.verb("ssh", &["--", "echo $TOKEN"]), "from-the-environment");
}
