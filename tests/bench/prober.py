"""Runs in the guest: sends one frame for each rule, and notes what OVS and the kernel say while they install its flows.

Neither OVS's debug log nor the netlink_extack tracepoint names a flow in a refusal, so the frames go one at a time.
It reads a job as JSON and prints a list with, for each probe, its flows' UFIDs and the messages.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

TRACE = Path("/sys/kernel/tracing/instances/causes-bench")
LOG = "/var/log/openvswitch/ovs-vswitchd.log"
MODULES = re.compile(r"^(dpif|dpif_netlink|dpif_offload\w*|netdev_offload_tc|tc) ", re.M)
PUT = re.compile(r"(?<!to )put\[create\] ufid:(\S+) (.*recirc_id.*)")
CHAIN = re.compile(r"recirc_id\((\w+)")
SAID = re.compile(r"\|(?:dpif_netlink|dpif_offload_tc\w*|netdev_offload_tc|tc)\(handler\d+\)\|\w+\|(.*)")
CHATTER = re.compile(r"tunnel: id|vlan_(?:id|prio)\[|added flow|put\[create\]")
EXTACK = re.compile(r"handler\d+-\d+ .*netlink_extack: msg=(.*)")
SOL_PACKET, QDISC_BYPASS = 263, 20
FIRST_STAGE, LATER_STAGE = 3, 0.4  # seconds to wait; conntrack may drop the packet before a later stage


def run(*command, stdin=None):
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


@cache
def wire(device):
    opened = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    opened.bind((device, 0))
    if device in ("p0", "p1"):
        opened.setsockopt(SOL_PACKET, QDISC_BYPASS, 1)
    return opened


def send(device, frame):
    # A drop in the bridge comes back as an error to the sender on an internal port.
    with contextlib.suppress(OSError) if device == "int0" else contextlib.nullcontext():
        wire(device).send(bytes.fromhex(frame))


class Lines:
    def __init__(self, descriptor):
        self._descriptor, self._rest = descriptor, b""

    def new(self):
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self._descriptor, 1 << 16):
                self._rest += chunk
        lines, _, self._rest = self._rest.rpartition(b"\n")
        return lines.decode(errors="replace")


def probe(log, trace, address, device, frame):
    log.new(), trace.new()
    send(device, frame)
    ufids, text, awaited = [], "", {"0"}
    deadline = time.monotonic() + FIRST_STAGE
    while awaited and time.monotonic() < deadline:
        time.sleep(0.004)
        text += (lines := log.new()) + "\n"
        for ufid, flow in PUT.findall(lines):
            chain = CHAIN.search(flow)[1]
            if chain in awaited and (chain != "0" or f"eth(src={address}," in flow):
                ufids.append(ufid)
                awaited = awaited - {chain} | set(re.findall(r"recirc\((\w+)\)", flow))
                deadline = time.monotonic() + LATER_STAGE
    said = [line for line in SAID.findall(text) if not CHATTER.search(line)] + EXTACK.findall(trace.new())
    return {"ufids": ufids, "said": list(dict.fromkeys(said))}


def main():
    job = json.load(sys.stdin)
    run("ovs-ofctl", "-O", "OpenFlow15", "--bundle", "add-flows", "br0", "-", stdin=job["flows"])
    run("ovs-appctl", "revalidator/purge")
    modules = MODULES.findall(run("ovs-appctl", "vlog/list"))
    run("ovs-appctl", "vlog/disable-rate-limit", *modules)
    for device, frame in job["first"]:
        send(device, frame)
    TRACE.mkdir(exist_ok=True)
    (TRACE / "events/netlink/netlink_extack/enable").write_text("1")
    os.truncate(LOG, 0)
    log, trace = (Lines(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) for path in (LOG, TRACE / "trace_pipe"))
    run("ovs-appctl", "vlog/set", *(f"{module}:file:dbg" for module in modules))
    results = [probe(log, trace, *each) for each in job["probes"]]
    run("ovs-appctl", "vlog/set", *(f"{module}:file:off" for module in modules))
    for _ in range(job["repeats"]):
        for _, device, frame in job["probes"]:
            send(device, frame)
        time.sleep(0.02)
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
