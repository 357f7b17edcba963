#!/bin/sh
# Finishes every built-in image. Runs as root outside the new system, whose root folder is $1.
set -eu
cd "$1"

# The essential packages have no useradd.
echo 'user:x:1000:1000::/home/user:/bin/bash' >>etc/passwd
echo 'user:x:1000:' >>etc/group
if [ -f etc/shadow ]; then echo 'user:*:20000:0:99999:7:::' >>etc/shadow; fi
if [ -f etc/gshadow ]; then echo 'user:!::' >>etc/gshadow; fi
cp -r etc/skel home/user
chown -R 1000:1000 home/user

# Each sandbox has an identity of its own, and nothing of the machine that built the image.
rm -f etc/hostname etc/resolv.conf etc/machine-id var/lib/dbus/machine-id var/lib/systemd/random-seed
rm -f etc/ssh/ssh_host_* etc/apt/apt.conf.d/99mmdebstrap etc/dpkg/dpkg.cfg.d/99mmdebstrap
: >etc/resolv.conf
: >etc/machine-id
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >etc/hosts
find var/log -type f -delete

# Login shells and commands run over SSH get the sandbox's environment too.
environment='if [ -r /run/slipway/environment ]; then . /run/slipway/environment; fi'
echo "$environment" >etc/profile.d/slipway.sh
# shellcheck disable=SC2016
sed -i '1i if [ -n "${SSH_CONNECTION-}" ] && [ "$SHLVL" -le 1 ]; then . /etc/profile.d/slipway.sh; fi' etc/bash.bashrc
