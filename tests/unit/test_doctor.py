"""Each of doctor's checks, on a healthy host with one thing changed."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from agent.console.exits import Exit
from agent.reports.doctor import examination_json, examination_lines, exit_status
from offload_checks.bundle.contents import read
from offload_checks.doctor import FINDING_IDS, examine
from offload_checks.doctor.table import CHECKS
from offload_checks.model.cards import Card, FirmwareSetting
from offload_checks.model.host import Cpu, HostState, UdpTunnelPort, Upcalls
from offload_checks.model.policer import Policer
from offload_checks.model.sample import Counters, PortCounters, Sample
from ovs_flows.model import Bridge, Interface, Port
from switchdev.model import Eswitch, HealthReporter
from tests.unit import doctor_hosts as make
from tests.unit.doctor_hosts import OPTIONS, PEER, PF0, PF1, decap, encap, flow, port, without
from tests.unit.test_doctor_ovn import PROVOKED

HOST = make.healthy()
VXLAN = "vxlan_sys_4789"
ENCAP = HOST.flows[0]
FROM_TAP = flow(3, "tap-payroll", encap(VXLAN), "software")
BUSY = (Cpu(0, total=200, idle=102, softirq=90, packets=50_000),)
GRE_CSUM = flow(4, "pf0vf1", encap("gre_sys", "df|key|csum"), "software")
OUT_OF_TREE = make.flows(make.kernel(HOST, out_of_tree=("openvswitch",)), FROM_TAP)
DROPPING = Counters(2, {VXLAN: PortCounters("tunnel", tx_dropped=100)})
SPLIT = make.switch(
    HOST,
    bridges=(
        Bridge("br-int", (port("pf0vf0"), port("patch-tun", "patch", peer="patch-int"))),
        Bridge("br-tun", (port("patch-int", "patch", peer="patch-tun"), port("vx0", "vxlan", remote_ip="flow"))),
    ),
)
GENEVE = port("to-frankfurt", "geneve", remote_ip=PEER, key="flow")
OVN_MARK = {"ovn-chassis-id": f"hv8@{PEER}"}
OVN = make.ports(HOST, replace(GENEVE, external_ids=OVN_MARK))
OPTIONS_SET = "geneve({class=0x104,type=0x80,len=8,0x1}{class=0x104,type=0x81,len=4,0x2})"
WITH_OPTIONS = flow(5, "pf0vf0", f"set(tunnel(tun_id=0x1,dst={PEER},{OPTIONS_SET},flags(key))),genev_sys_6081")
DEAD = HealthReporter(f"pci/{PF0}", "fw_fatal", failed=True, errors=2, recoveries=1)


def card(pci=PF0, **fields):
    return make.host(HOST, cards={pci: Card(**fields)})


FAULTS = [
    ("nic-unhealthy", PF0, card(reporters=(DEAD,))),
    ("firmware-change-pending", PF0, card(firmware={"NUM_OF_VFS": FirmwareSetting(8, 16)})),
    ("firmware-change-pending", PF0, card(firmware={"SRIOV_EN": FirmwareSetting(None, 0)})),
    ("no-eswitch", "host", make.inventory(HOST, nics=())),
    ("iommu-off", PF0, make.nic(HOST, iommu_group=None)),
    ("sriov-off", PF0, make.nic(HOST, total_vfs=0, vfs=())),
    ("no-vfs", PF0, make.nic(HOST, vfs=())),
    ("legacy-mode", PF1, make.nic(make.bonded(HOST), PF1, eswitch=Eswitch("legacy"))),
    ("slow-path-broken", PF0, replace(HOST, leaked_tables=(PF0, PF1))),
    ("encap-off", PF0, make.nic(HOST, eswitch=Eswitch("switchdev", encap_mode="none"))),
    ("inline-mode-shallow", PF0, make.nic(HOST, eswitch=Eswitch("switchdev", "link"))),
    ("hw-tc-offload-off", "pf0vf1", make.inventory(HOST, tc_offload={"pf0vf1": "off", "p1": "off"})),
    ("driver-without-offload", PF0, make.kernel(HOST, options=without(OPTIONS, "MLX5_CLS_ACT"))),
    ("driver-without-offload", PF0, make.nic(HOST, driver="ice", tc_offload="unsupported")),
    ("driver-without-offload", PF0, make.inventory(HOST, tc_offload={"p0": "on", "pf0vf0": "unsupported"})),
    ("driver-without-conntrack", PF0, make.kernel(HOST, options=without(OPTIONS, "MLX5_TC_CT"))),
    ("kernel-option-missing", "kernel", make.kernel(HOST, options=without(OPTIONS, "NET_ACT_TUNNEL_KEY"))),
    ("kernel-without-skb-ext", "kernel", make.kernel(HOST, options=without(OPTIONS, "NET_TC_SKB_EXT"))),
    ("ovs-too-old", "ovs", make.switch(HOST, version="2.9.8")),
    ("ovs-matches-tunnel-flags", "ovs", make.switch(HOST, version="3.5.2")),
    # On mlx5 that pair explains the refused decap, so the driver is not blamed as well.
    ("ovs-matches-tunnel-flags", "ovs", make.flows(make.switch(HOST, version="3.6.1-7.el9"), ENCAP, decap("software"))),
    ("offload-off", "ovs", make.host(make.switch(HOST, other_config={}), qdiscs={})),
    ("tc-policy-skip-hw", "ovs", make.switch(HOST, other_config={"hw-offload": "true", "tc-policy": "skip_hw"})),
    ("flow-limit-near", "ovs", make.host(HOST, upcalls=Upcalls(950, 1000))),
    ("policer-ahead", "pf0vf1", make.host(HOST, policers=(Policer("pf0vf1", "matchall", 1, "pipe"),))),
    ("port-without-qdisc", "pf0vf1", make.host(HOST, qdiscs=without(HOST.host.qdiscs, "pf0vf1"))),
    ("stale-port", "gone", make.ports(HOST, Port("gone", (Interface("gone", ofport=-1, error="No such device"),)))),
    ("orphaned-filters", "p1", make.flows(HOST, ENCAP, flow(5, "p1", "drop", orphaned=True))),
    ("bond-mode-unoffloadable", "bond0", make.bonded(HOST, mode="balance-rr", lag="disabled")),
    (
        "bond-mode-unoffloadable",
        "both",
        make.ports(make.nic(HOST, PF1, eswitch=Eswitch("switchdev")), Port("both", (Interface("p0"), Interface("p1")))),
    ),
    ("bond-members-wrong", "bond0", make.link(make.bonded(HOST, lag="disabled"), "p1", master=None)),
    ("lag-inactive", "bond0", make.bonded(HOST, lag="disabled")),
    ("lag-inactive", "bond0", make.bonded(HOST, lag="roce")),
    ("lag-inactive", "bond0", make.bonded(HOST, lag="unsupported")),
    ("bond-without-shared-block", "bond0", make.bonded(HOST, blocks=(20, 20, None))),
    ("bond-without-shared-block", "bond0", make.bonded(HOST, blocks=(None, None, None))),
    ("tunnel-no-route", PEER, make.route(HOST, device=None)),
    ("tunnel-route-off-eswitch", PEER, make.route(make.link(HOST, "mgmt-acme", mtu=9000), device="mgmt-acme")),
    ("tunnel-route-off-eswitch", PEER, make.route(make.link(HOST, "p1", mtu=9000), device="p1")),
    ("tunnel-neighbour-unresolved", PEER, make.route(HOST, neighbour="failed")),
    ("tunnel-neighbour-unresolved", PEER, make.route(make.flows(HOST, FROM_TAP), neighbour=None)),
    ("mtu-headroom", "p0", make.link(HOST, "p0", mtu=1549)),
    ("mtu-headroom", "p0", make.link(SPLIT, "p0", mtu=1500)),
    ("mtu-headroom", "p0", make.link(make.ports(HOST, replace(port("pf0vf1"), tag=5)), "p0", mtu=1550)),
    ("mtu-headroom", "p0", make.link(OVN, "p0", mtu=1557)),
    ("vxlan-port-unregistered", VXLAN, make.host(HOST, udp_tunnel_ports={"p0": (UdpTunnelPort("vxlan", 8472),)})),
    ("decap-not-offloaded", VXLAN, make.flows(HOST, ENCAP, decap("software"))),
    ("tunnel-drops-tc-packets", VXLAN, make.link(HOST, VXLAN, kind="ovs_vxlan")),
    ("tunnel-drops-tc-packets", VXLAN, replace(OUT_OF_TREE, counters=DROPPING)),
    ("tunnel-without-qdisc", "gre_sys", make.host(HOST, qdiscs=without(HOST.host.qdiscs, "gre_sys"))),
    ("gre-checksum-unasked", "gre1", make.flows(HOST, GRE_CSUM)),
    (
        "gre-options-unoffloadable",
        "gre1",
        make.flows(make.ports(HOST, port("gre1", "gre", remote_ip=PEER, csum="true")), GRE_CSUM),
    ),
    (
        "cpu-saturated",
        "cpu0",
        make.flows(make.host(HOST, cpus=BUSY), flow(3, "p0", "drop", "software", packets=45_000)),
    ),
]

HARMLESS = {
    "as it is": HOST,
    "a reporter that has recovered": card(reporters=(replace(DEAD, failed=False),)),
    "a spare port's reporter": card(PF1, reporters=(DEAD,)),
    "a pending change of the boot ROM": card(firmware={"BOOT_VLAN": FirmwareSetting(1, 5)}),
    "OVN with just enough room": make.link(OVN, "p0", mtu=1558),
    "Geneve without options": make.link(make.ports(HOST, GENEVE), "p0", mtu=1550),
    "a bond": make.bonded(HOST),
    "a route by VLAN": make.route(make.link(HOST, "p0.5", kind="vlan", lower="p0", mtu=1550), device="p0.5"),
    "an idle tunnel with no neighbour": make.route(make.flows(HOST), neighbour=None),
    "NVIDIA's own driver": make.kernel(HOST, options=without(OPTIONS, "MLX5_CLS_ACT"), out_of_tree=("mlx5_core",)),
    "OVS 3.5.0 on an older kernel": make.kernel(make.switch(HOST, version="3.5.0"), release="6.8.0-31-generic"),
    "NVIDIA's own OVS": make.switch(HOST, version="2.9.2-0011-25.02-based-3.3.3"),
    "subfunctions only": make.link(make.nic(HOST, vfs=(), total_vfs=0), "sf", pci=PF0, port_name="pf0sf88"),
    "decap to a tap": make.flows(HOST, ENCAP, decap("software", actions="tap-payroll")),
    "decap with no encap to compare": make.flows(HOST, decap("software")),
    "a peer that sends GRE checksums": make.flows(
        HOST, flow(1, "pf0vf0", encap("gre_sys")), decap("software", "gre_sys", "+csum+key")
    ),
    "a checksum on VXLAN": make.flows(HOST, flow(1, "pf0vf0", encap(VXLAN, "df|csum|key"))),
    "an out-of-tree module that drops nothing": OUT_OF_TREE,
    "a CPU busy with the host's own traffic": make.flows(make.host(HOST, cpus=BUSY), FROM_TAP),
    "a NIC without a port table that offloads VXLAN": make.host(HOST, udp_tunnel_ports={}),
}


def look(sample, configured=()):
    return examine(make.earlier(sample), sample, configured)


def found(examination):
    return [(finding.id, finding.subject) for finding in examination.findings]


@pytest.mark.parametrize(("finding", "subject", "sample"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_gives_its_finding_and_no_other(finding, subject, sample):
    examination = look(sample)
    assert found(examination) == [(finding, subject)]
    assert exit_status(examination) == Exit.FINDING


@pytest.mark.parametrize("sample", HARMLESS.values(), ids=HARMLESS)
def test_a_healthy_host_has_no_finding(sample):
    assert examination_lines(look(sample)) == [f"No finding in {len(CHECKS)} checks."]
    assert exit_status(look(sample)) == Exit.FINE


def test_the_config_adds_the_nics_that_it_names():
    assert found(look(HOST, ["p1", "0000:99:00.0"])) == [("nic-missing", "0000:99:00.0"), ("legacy-mode", PF1)]


def test_the_mtu_asked_for_fits_every_tunnel():
    sample = make.link(make.ports(HOST, port("to-frankfurt", "gre", remote_ip=PEER)), "p0", mtu=1500)
    [finding] = look(sample).findings
    assert "gre1 adds 42 bytes" in finding.evidence


@pytest.mark.parametrize(
    ("sample", "overhead"),
    [
        (make.ports(HOST, GENEVE), 50),
        (OVN, 58),
        (make.route(OVN, destination="2001:db8::2"), 78),
        (make.ports(HOST, replace(port("to-frankfurt", "vxlan", remote_ip=PEER), external_ids=OVN_MARK)), 50),
        (make.flows(make.ports(HOST, GENEVE), WITH_OPTIONS), 70),
    ],
)
def test_geneve_options_count_towards_the_mtu(sample, overhead):
    [finding] = look(make.link(sample, "p0", mtu=1500)).findings
    assert f"adds {overhead} bytes" in finding.evidence
    assert f"to {1500 + overhead} or more" in finding.fix


def test_the_encap_mode_is_to_be_set_in_legacy_mode():
    [finding] = look(make.nic(HOST, eswitch=Eswitch("switchdev", encap_mode="none"))).findings
    assert "encap-mode basic` in legacy mode only" in finding.fix


@pytest.mark.parametrize(("state", "words"), [("unsupported", "NUM_OF_VFS"), ("roce", "for RoCE only")])
def test_a_lag_that_is_no_vf_lag_is_explained(state, words):
    [finding] = look(make.bonded(HOST, lag=state)).findings
    assert words in finding.evidence + finding.fix


@pytest.mark.parametrize("eswitch", [None, Eswitch("legacy", "none", "none")])
def test_a_card_under_an_old_driver_only_needs_switchdev_mode(eswitch):
    sample = make.nic(HOST, eswitch=eswitch, eswitch_needs_vfs=True, vfs=())
    assert found(look(sample, [PF0])) == [("legacy-mode", PF0), ("no-vfs", PF0)]


def test_a_fix_is_safe_to_paste():
    [finding] = look(make.ports(HOST, Port("a;b", (Interface("a;b", ofport=-1),)))).findings
    assert "`ovs-vsctl del-port br-acme 'a;b'`" in finding.fix


def test_every_finding_is_provoked_above():
    assert {fault[0] for fault in FAULTS} | {"nic-missing", *PROVOKED} == set(FINDING_IDS)


def test_the_manual_lists_every_finding_with_its_severity():
    manual = (Path(__file__).parents[2] / "docs/doctor.md").read_text()
    rows = re.findall(r"^\| `([a-z0-9-]+)` \| (error|warning|note) \|", manual, re.M)
    assert rows == [(check.id, check.severity) for check in CHECKS]


def test_with_ovs_down_the_nic_is_still_checked():
    down = dict.fromkeys(("ovsdb", "datapath", "datapath_flows"), "OVS is not running")
    sample = make.nic(HOST, iommu_group=None, eswitch=Eswitch("switchdev", encap_mode="none"))
    examination = look(make.host(sample, switch=None, datapath_ports=None, upcalls=None, routes={}, failures=down))
    assert found(examination) == [("encap-off", PF0), ("iommu-off", PF0)]
    assert {"offload-off", "tunnel-no-route", "orphaned-filters"} < {gap.check for gap in examination.unchecked}
    assert {gap.reason for gap in examination.unchecked} == {"OVS is not running"}
    assert exit_status(examination) == Exit.BLIND


@pytest.mark.parametrize(
    ("check", "sample"),
    [
        ("kernel-without-skb-ext", make.kernel(HOST, options=None)),
        ("ovs-too-old", make.switch(HOST, version=None)),
        ("no-eswitch", make.nic(HOST, PF1, eswitch=None, eswitch_error="devlink: Input/output error")),
        ("slow-path-broken", make.host(HOST, failures={"kernel_log": "denied"})),
        ("nic-unhealthy", card(reporters_error="denied")),
        ("firmware-change-pending", card(firmware_error="denied")),
        ("lag-inactive", make.bonded(HOST, lag=None)),
        ("vxlan-port-unregistered", make.host(make.flows(HOST), udp_tunnel_ports={})),
        ("vxlan-port-unregistered", make.host(HOST, failures={"udp_tunnels": "denied"})),
        ("tunnel-no-route", make.host(HOST, routes={}, failures={"routes": "denied"})),
        ("gre-checksum-unasked", make.host(HOST, failures={"tc": "denied"})),
        ("cpu-saturated", make.host(HOST, cpus=(), failures={"cpus": "denied"})),
    ],
)
def test_what_could_not_be_read_is_never_clean(check, sample):
    examination = look(sample)
    assert check in [gap.check for gap in examination.unchecked]
    assert (examination.findings, exit_status(examination)) == ((), Exit.BLIND)


def test_with_nothing_read_no_check_passes():
    examination = examine(None, Sample(HostState()), ["p0"])
    assert tuple(gap.check for gap in examination.unchecked) == FINDING_IDS


def test_the_whole_report():
    examination = examine(None, make.link(HOST, "p0", mtu=1500))
    evidence = (
        "its MTU is 1500, but pf0vf0 has MTU 1500 and tunnel to-frankfurt adds 50 bytes. "
        "The NIC does not fragment what it encapsulates"
    )
    fix = (
        "Raise the MTU of p0 and of the network behind it to 1550 or more, "
        "or lower the VFs, their representors and the guests to 1450."
    )
    assert examination_lines(examination) == [
        *("warning: mtu-headroom (p0)", f"  Evidence: {evidence}", f"  Fix: {fix}", ""),
        *("not checked: cpu-saturated", "  Because: a load takes two samples, and there was one", ""),
        f"Incomplete: 1 of {len(CHECKS)} checks could not finish. 0 errors and 1 warning.",
    ]
    assert examination_json(examination) == {
        "schema": 1,
        "status": "blind",
        "findings": ({"id": "mtu-headroom", "severity": "warning", "subject": "p0", "evidence": evidence, "fix": fix},),
        "unchecked": ({"check": "cpu-saturated", "reason": "a load takes two samples, and there was one"},),
        "checks": len(CHECKS),
        "notes": (),
    }


def test_a_recorded_lab_host_whose_tunnel_device_is_the_out_of_tree_modules():
    """The lab's OVS has no such module, so the device's kind is the one thing changed in the recording."""
    with (Path(__file__).parent / "data/bundle-v1.tar.gz").open("rb") as file:
        recorded = read(file.read()).samples.after
    device = next(link.name for link in recorded.host.inventory.links if link.kind == "vxlan")

    def found(sample):
        return {(finding.id, finding.subject) for finding in examine(None, sample).findings}

    assert found(make.link(recorded, device, kind="ovs_vxlan")) - found(recorded) == {
        ("tunnel-drops-tc-packets", device)
    }
