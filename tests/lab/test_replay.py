"""The frames that are sent to a guest again after an unplug, judged by what a tap's reader gets from the kernel."""

import json

# It plays QEMU on a tap with offloads, and the bridge with sockets that send through the tap.
SCRIPT = """
import fcntl, json, os, select, socket, struct, subprocess, sys, threading, time
from libvirt_hooks.replay import Replay

tap = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH", b"tap0", 0x5002))  # a tap with a virtio header
fcntl.ioctl(tap, 0x400454D0, 1)  # that takes frames without their checksums
subprocess.run(["sh", "-ec", '''
    echo 1 | tee /proc/sys/net/ipv6/conf/default/disable_ipv6 > /proc/sys/net/ipv6/conf/tap0/disable_ipv6
    ip link add tap0.7 link tap0 type vlan id 7
    for each in tap0:1 tap0.7:2; do
        ip link set ${each%:*} up; ip address add 10.0.${each#*:}.1/24 dev ${each%:*}
        ip neighbour add 10.0.${each#*:}.2 lladdr 02:00:00:00:00:02 dev ${each%:*}
    done'''], check=True)

def received():
    frames = []
    while select.select([tap], [], [], 0.5)[0]:
        frame = os.read(tap, 1 << 17)
        frames.append((frame[:2] + frame[4:]).hex())  # the length of the headers is only a hint
    return frames

unplugged = threading.Event()
replay = Replay("tap0", lambda: not unplugged.is_set(), "guest")
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
for number in range(int(sys.argv[1])):
    for address in ("10.0.1.2", "10.0.2.2"):
        sender.sendto(b"%d" % number, (address, 9))
os.write(tap, bytes(10) + b"\\xff" * 6 + b"\\x02" * 54)  # what the guest sends must not come back to it
first = received()
unplugged.set()
while replay.is_waiting():
    time.sleep(0.05)
print(json.dumps([first, received()]))
"""


def frames(hv, count):
    return json.loads(hv.sh(f"unshare -n /opt/inhw/venv/bin/python - {count}", stdin=SCRIPT).out)


def test_frames_come_again_with_their_tags_and_unfinished_checksums(hv):
    first, again = frames(hv, 150)
    assert len(first) == 300 and first[1][40:48] == "81000007" and first[0][:2] == "01"
    assert again == first


def test_a_busy_guest_gets_no_duplicates(hv):
    first, again = frames(hv, 5000)
    assert first and again == []
