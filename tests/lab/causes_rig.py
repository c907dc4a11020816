"""Provokes many causes at once. Each case has a destination MAC of its own, which finds its flows in a report."""

import contextlib
import json
import time
from dataclasses import dataclass

from tests.lab.card_rig import endpoint, switchdev
from tests.lab.frames import ipv4
from tests.lab.labkit.disk import PYTHON

FLOWS, CROWD = f"{PYTHON} /opt/lab/tools/flows.py", 2100
# With a varied source port, each round makes a new flow: a driver gives its reason only as one is installed.
SENDER = """
import itertools, json, socket, sys, time
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
wire.bind((sys.argv[1], 0))
frames = [(bytes.fromhex(frame), varied) for frame, varied in json.load(open(sys.argv[2]))]
for round in itertools.count():
    for frame, varied in frames:
        wire.send(frame[:34] + (round % 60000 + 1).to_bytes(2) + frame[36:] if varied else frame)
    time.sleep(0.2)
"""


@dataclass(frozen=True)
class Case:
    cause: str | None
    evidence: str
    rules: str  # one a line; {0}, {1} and {2} are tables of the case's own, and a rule is in the first by default
    packet: bytes = ipv4()
    source: str = "a/nic"  # namespace/device
    destination: str | None = None
    offline: bool = True  # whether a saved dump shows the same cause
    varied: bool = False


class Traffic:
    """Sends each case's packet five times a second, until `stop`."""

    def __init__(self, host, cases, first=1):
        self.host = host
        self.macs = {
            name: case.destination or f"02:ca:00:00:00:{number:02x}"
            for number, (name, case) in enumerate(cases.items(), first)
        }
        # A rule's fields become part of the flow of every packet that is looked up in its table.
        self.rules = "".join(
            f"dl_dst={self.macs[name]},actions=resubmit(,{3 * number})\n"
            + "".join(
                f"{'' if rule.startswith('table=') else 'table={0},'}{rule}\n".format(
                    *range(3 * number, 3 * number + 3)
                )
                for rule in map(str.strip, case.rules.strip().splitlines())
            )
            for number, (name, case) in enumerate(cases.items(), first)
        )
        self.add_rules()
        host.write("/run/sender.py", SENDER)
        self.pids = []
        for source in dict.fromkeys(case.source for case in cases.values()):
            namespace, device = source.split("/")
            frames = [
                (f"{self.macs[name]}020000000001{case.packet.hex()}".replace(":", ""), case.varied)
                for name, case in cases.items()
                if case.source == source
            ]
            path = f"/run/frames-{first}-{namespace}-{device}.json"
            host.write(path, json.dumps(frames))
            enter = f"ip netns exec {namespace}" if namespace else ""
            self.pids.append(
                host.sh(f"{enter} python3 -IS /run/sender.py {device} {path} &> {path}.log & echo $!").out.strip()
            )

    def add_rules(self):
        self.host.sh("ovs-ofctl -O OpenFlow15 add-flows br0 -", stdin=self.rules)

    def wait_for_flows(self):
        wanted = " && ".join(f"[[ $dump == *dst={mac}* ]]" for mac in self.macs.values())
        self.host.until(f'dump=$(ovs-appctl dpctl/dump-flows); echo "$dump"; {wanted}', timeout=60)

    def flows(self, report, name):
        """The case's flows, stage by stage."""
        found = [flow for flow in report["flows"] if f"dst={self.macs[name]}" in (flow["match"] or "")]
        return sorted(found, key=lambda flow: flow["chain"])

    def causes(self, report, name):
        return [flow["cause"] and flow["cause"]["id"] for flow in self.flows(report, name)]

    def stop(self):
        if self.pids:
            self.host.sh(f"kill {' '.join(self.pids)}")
        self.pids = []


def bridge(host, vfs):
    """A bridge without rules, with each VF of the first port in a namespace: a, b and so on."""
    ports = "".join(f" -- add-port br0 pf0vf{vf}" for vf in range(vfs))
    host.sh(
        "sysctl -qw net.ipv6.conf.all.disable_ipv6=1 net.ipv6.conf.default.disable_ipv6=1\n"
        + switchdev(host.pf0, vfs)
        + "".join(endpoint(host.pf0, vf, "abc"[vf], vf + 1) + f"ip link set pf0vf{vf} up\n" for vf in range(vfs))
        + "ovs-vsctl set Open_vSwitch . other_config:max-idle=600000 other_config:min-revalidate-pps=0\n"
        + f"ovs-vsctl add-br br0 -- set-fail-mode br0 secure{ports}",
        timeout=300,
    )


@contextlib.contextmanager
def crowded(host):
    """Add so many healthy filters to pf0vf0 that inhw describes flows from tc, and no longer asks OVS."""
    host.sh(f"ovs-appctl revalidator/pause; {FLOWS} filters {CROWD} pf0vf1 pf0vf0")
    try:
        yield
    finally:
        host.sh("tc filter del dev pf0vf0 ingress priority 1000; ovs-appctl revalidator/resume")


def causes_by_ufid(report, among=None):
    """Of all flows that have a cause, or of those among them that another report has too."""
    causes = {flow["ufid"]: flow["cause"] for flow in report["flows"] if flow["cause"]}
    return {ufid: (cause["id"], cause["confidence"]) for ufid, cause in causes.items() if not among or ufid in among}


def check(host, options="", until=lambda report: True):
    """Run check. Where a cause needs packets to fall within the interval, a starved guest gets more tries."""
    deadline = time.monotonic() + 40
    while True:
        result = host.sh(f"inhw check --json --all {options}", check=False, timeout=300)
        assert result.rc in (0, 1), result.err
        report = json.loads(result.out)
        if until(report) or time.monotonic() > deadline:
            return report
