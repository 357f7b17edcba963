#!/bin/sh
# Finishes the base image, after common.sh. Runs as root outside the new system, whose root folder is $1.
set -eu
cd "$1"

chroot . usermod --append --groups docker,sudo user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >etc/sudoers.d/user
chmod 440 etc/sudoers.d/user

# `pip install` and `npm install --global` go to ~/.local, which is on the PATH.
printf '[global]\nbreak-system-packages = true\n' >etc/pip.conf
printf 'prefix=/home/user/.local\nupdate-notifier=false\n' >home/user/.npmrc
mkdir -p home/user/.local/bin home/user/.local/lib
chown -R 1000:1000 home/user

printf 'PasswordAuthentication no\nHostKey /etc/ssh/ssh_host_ed25519_key\n' >etc/ssh/sshd_config.d/slipway.conf
chroot . systemctl --quiet disable ssh.service
chroot . systemctl --quiet enable ssh.socket

# Timers would call out or dirty an idle disk. The agent has already mounted the disk, seeded the generator
# and set the address, and there is no terminal, firmware or hardware to look after.
chroot . systemctl --quiet set-default multi-user.target
for unit in \
  apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap.service \
  fstrim.timer systemd-tmpfiles-clean.timer \
  getty.target getty-static.service serial-getty@.service console-getty.service \
  systemd-ask-password-console.path systemd-ask-password-wall.path \
  systemd-firstboot.service sshd-keygen.service systemd-machine-id-commit.service \
  systemd-random-seed.service systemd-remount-fs.service systemd-fsck-root.service systemd-pstore.service \
  systemd-hwdb-update.service systemd-journal-catalog-update.service systemd-update-done.service \
  ldconfig.service systemd-sysusers.service kmod-static-nodes.service \
  systemd-tmpfiles-setup-dev-early.service systemd-tmpfiles-setup-dev.service \
  modprobe@configfs.service modprobe@drm.service modprobe@efi_pstore.service modprobe@fuse.service \
  dev-hugepages.mount sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
  sys-fs-fuse-connections.mount systemd-logind.service tmp.mount; do
  ln -sf /dev/null "etc/systemd/system/$unit"
done
mkdir -p etc/systemd/system-generators
for generator in debug fstab getty gpt-auto hibernate-resume run ssh system-update tpm2; do
  ln -sf /dev/null "etc/systemd/system-generators/systemd-$generator-generator"
done

# A journal on the disk would put its 8 MiB files into every snapshot.
rm -rf var/log/journal
