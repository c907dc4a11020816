"""OpenSSH, for the labs whose hosts log in to one another."""

import shlex
from pathlib import Path

from .cache import digest, stage
from .debian import download
from .host import UNPACK, Host
from .root import SUITE

DOWNLOAD = """
unpack package openssh-server openssh-client libwrap0 libwtmpdb0
tar -cf programs.tar -C package usr/bin usr/sbin usr/lib/openssh usr/lib/x86_64-linux-gnu
rm -r package
"""
SET_UP = """
useradd --system sshd; usermod -p '*' root
mkdir -p /etc/ssh /root/.ssh; cd /root/.ssh
printf %s "$key" | install -m 600 /dev/stdin id_ed25519
ssh-keygen -yf id_ed25519 > authorized_keys
echo "hv* $(< authorized_keys)" > known_hosts
printf '%s\\n' 'HostKey /root/.ssh/id_ed25519' 'KexAlgorithms curve25519-sha256' 'LoginGraceTime 0' \\
    > /etc/ssh/sshd_config
printf '%s\\n' '[Service]' 'ExecStart=/usr/sbin/sshd -D' 'RuntimeDirectory=sshd' > /etc/systemd/system/sshd.service
systemctl start sshd
"""


def programs() -> Path:
    def unpack(directory: Path) -> None:
        download("unpacking OpenSSH", SUITE, directory, DOWNLOAD)

    return stage("openssh", digest(SUITE, DOWNLOAD), unpack) / "programs.tar"


def connect(hosts: tuple[Host, ...]) -> None:
    """Let root on each host log in to every other, with one key that is made for this lab."""
    for host in hosts:
        host.sh(f"{UNPACK} /", stdin=programs().read_bytes(), timeout=300)
    key = hosts[0].sh("ssh-keygen -q -t ed25519 -N '' -f /tmp/key; cat /tmp/key").out
    for host in hosts:
        host.sh(f"key={shlex.quote(key)}{SET_UP}", timeout=300)
