"""In the guest: `timed.py RUNS COMMAND...` prints its median seconds and peak memory. `floor` is a command too."""

import json
import os
import socket
import statistics
import struct
import subprocess
import sys
import time

from offload_checks.tc.dump import read_qdiscs
from offload_checks.tc.hooks import address, find_hooks
from switchdev import netlink

OUTPUT = "/tmp/timed.out"
DONE = struct.pack("=IH", 20, 3)


def floor():
    """Read every hook's terse dump, and discard it."""
    hooks, buffer = find_hooks(*read_qdiscs(), ()), bytearray(1 << 17)
    start = time.monotonic()
    for hook in hooks:
        request = address(hook) + netlink.attribute(15, struct.pack("=II", 1, 1))
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.ROUTE) as channel:
            channel.send(netlink.HEADER.pack(16 + len(request), 46, 0x301, 1, 0) + request)
            while not buffer.startswith(DONE, channel.recv_into(buffer) - 20):
                pass
    return time.monotonic() - start, 0


def command(argv):
    with open(OUTPUT if argv[0] == "inhw" else os.devnull, "wb") as output:
        start = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(argv, stdout=output).pid, 0)
    if os.waitstatus_to_exitcode(status) not in ((0, 1) if argv[0] == "inhw" else (0,)):
        sys.exit(f"{' '.join(argv)} failed")
    return time.monotonic() - start, usage.ru_maxrss * 1024


if __name__ == "__main__":
    runs = [floor() if sys.argv[2:] == ["floor"] else command(sys.argv[2:]) for _ in range(int(sys.argv[1]))]
    seconds, peaks = zip(*runs, strict=True)
    print(json.dumps({"seconds": statistics.median(seconds), "megabytes": max(peaks) / 1e6}))
