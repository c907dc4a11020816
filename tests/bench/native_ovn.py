"""OVN and Open vSwitch from the lab's image, run on this machine in one directory. The datapath is a dummy."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from ovs_flows import appctl
from tests.lab.labkit import root

PROGRAMS = {
    "ovsdb-server": "../sbin/ovsdb-server",
    "ovs-vswitchd": "../lib/openvswitch-switch/ovs-vswitchd",
    **{name: name for name in ("ovsdb-tool", "ovs-vsctl", "ovs-ofctl", "ovs-appctl", "ovsdb-client")},
    **{name: name for name in ("ovn-northd", "ovn-controller", "ovn-nbctl", "ovn-sbctl")},
}
SCHEMAS = {"db": "openvswitch/vswitch", "ovnnb_db": "ovn/ovn-nb", "ovnsb_db": "ovn/ovn-sb"}


def sh(script, timeout=1800):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} did not appear"
        time.sleep(0.05)


@contextlib.contextmanager
def chassis(directory: Path, ports):
    """A central node and its only chassis. It gives a clock of the CPU time that its servers and this program use.

    `ports` has each dummy port's logical port, or None to put it in br-ex.
    """
    servers = []

    def cpu_seconds():
        stats = (path for each in servers for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
        return sum(os.times()[:4]) + sum(int(path.read_text().split()[0]) for path in stats) / 1e9

    for name, path in PROGRAMS.items():
        (directory / name).write_text(f'#!/bin/sh\nexec {" ".join(root.program(path))} "$@"\n')
        (directory / name).chmod(0o755)
    os.environ["PATH"] = f"{directory}:{os.environ['PATH']}"
    os.environ.update(
        {f"{who}_{what}DIR": str(directory) for who in ("OVS", "OVN") for what in ("RUN", "LOG", "SYSCONF")}
    )
    with contextlib.ExitStack() as stack:

        def start(program, *arguments):
            process = stack.enter_context(subprocess.Popen([program, *arguments, "-vconsole:off"]))
            stack.callback(process.kill)
            servers.extend([process] * program.startswith("ovs"))

        for name, schema in SCHEMAS.items():
            path = directory / name
            sh(f"ovsdb-tool create {path} {root.root()}/usr/share/{schema}.ovsschema")
            start("ovsdb-server", str(path), f"--remote=punix:{path}.sock", f"--unixctl={path}.ctl")
            _wait_for(directory / f"{name}.sock")
        south = f"unix:{directory}/ovnsb_db.sock"
        sh("ovs-vsctl --no-wait init; ovn-nbctl init; ovn-sbctl init")
        dummy = "--enable-dummy=override", "--disable-system", "--disable-system-route"
        start("ovs-vswitchd", *dummy, "--pidfile")
        start("ovn-northd", f"--ovnnb-db=unix:{directory}/ovnnb_db.sock", f"--ovnsb-db={south}")
        added = "".join(
            f" -- add-port br-int {name} -- set Interface {name} external_ids:iface-id={logical}"
            if logical
            else f" -- add-port br-ex {name}"
            for name, logical in ports.items()
        )
        sh(
            f"ovs-vsctl add-br br-int -- set-fail-mode br-int secure -- add-br br-ex {added} -- set Open_vSwitch . "
            "other_config:max-idle=600000 external_ids:system-id=hv1 external_ids:ovn-encap-type=geneve "
            f"external_ids:ovn-encap-ip=198.51.100.1 external_ids:ovn-remote={south} "
            "external_ids:ovn-bridge-mappings=physnet:br-ex"
        )
        start("ovn-controller", "--pidfile")
        call = appctl.call
        stack.callback(setattr, appctl, "call", call)
        # The dummy datapath keeps its flows by thread, which the kernel's does not.
        appctl.call = lambda command, *rest, **more: call(command, *rest, *["pmd=-1"] * ("detrace" in command), **more)
        yield cpu_seconds


def send(port, source_mac, destination_mac, source, destination, ports):
    ethernet = f"eth(src={source_mac},dst={destination_mac}),eth_type(0x0800)"
    packet = f"{ethernet},ipv4(src={source},dst={destination},proto=17,tos=0,ttl=64,frag=no)"
    appctl.call("netdev-dummy/receive", port, f"{packet},udp(src={ports[0]},dst={ports[1]})")
