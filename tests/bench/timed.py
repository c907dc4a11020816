"""In the guest: `timed.py RUNS COMMAND...` runs these commands in turn, RUNS times over, and prints each one's figures.

They are its median seconds, its peak memory, and the median CPU seconds that ovs-vswitchd used meanwhile.
For inhw there is also a profile: the median seconds of each source, as its report gives them.
`terse`, `full` and `datapath` are commands too: each reads that dump of the kernel's and discards it.
"""

import json
import os
import shlex
import socket
import statistics
import struct
import subprocess
import sys
import time
from pathlib import Path

from offload_checks.tc.dump import read_qdiscs
from offload_checks.tc.hooks import address, find_hooks
from switchdev import netlink

DONE = struct.pack("=IH", 20, 3)
TERSE = netlink.attribute(15, struct.pack("=II", 1, 1))


def requests(dump):
    if dump == "datapath":
        request = struct.pack("=BB2xi", 3, 1, socket.if_nametoindex("ovs-system"))
        return [(netlink.GENERIC, netlink.family_id("ovs_flow"), request)]
    return [(netlink.ROUTE, 46, address(hook) + TERSE * (dump == "terse")) for hook in find_hooks(*read_qdiscs(), ())]


def bare(dump):
    wanted, buffer = requests(dump), bytearray(1 << 17)
    start = time.monotonic()
    for protocol, kind, request in wanted:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as channel:
            channel.send(netlink.HEADER.pack(16 + len(request), kind, 0x301, 1, 0) + request)
            while not buffer.startswith(DONE, channel.recv_into(buffer) - 20):
                pass
    return time.monotonic() - start, 0, {}


def command(argv, position):
    """inhw's report is kept, under the position of its command."""
    report = Path(f"/tmp/timed.{position}") if "inhw" in argv else None
    with open(report or os.devnull, "wb") as output:
        start = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(argv, stdout=output).pid, 0)
    seconds = time.monotonic() - start
    if os.waitstatus_to_exitcode(status) not in ((0, 1) if report else (0,)):
        sys.exit(f"{' '.join(argv)} failed")
    sources = json.loads(report.read_text())["sources"] if report else {}
    return seconds, usage.ru_maxrss * 1024 / 1e6, {name: source["seconds"] for name, source in sources.items()}


def vswitchd_seconds():
    pid = int(Path("/run/openvswitch/ovs-vswitchd.pid").read_text())
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def run(position, text):
    before = vswitchd_seconds()
    figures = bare(text) if text in ("terse", "full", "datapath") else command(shlex.split(text), position)
    return *figures, vswitchd_seconds() - before


def summary(runs):
    seconds, peaks, sources, vswitchd = zip(*runs, strict=True)
    return {
        "seconds": statistics.median(seconds),
        "megabytes": max(peaks),
        "vswitchd": statistics.median(vswitchd),
        "sources": {name: statistics.median(each[name] for each in sources) for name in sources[0]},
    }


if __name__ == "__main__":
    turns = [[run(*each) for each in enumerate(sys.argv[2:])] for _ in range(int(sys.argv[1]))]
    print(json.dumps([summary(runs) for runs in zip(*turns, strict=True)]))
