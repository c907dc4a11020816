"""Subfunctions, and the functions of the host that a DPU serves, as `status`, `check` and `doctor` see them."""

from dataclasses import replace

import pytest

from agent.reports.check import report_json
from agent.reports.status import status_json, status_lines
from offload_checks.analysis.assessment import assess
from offload_checks.bundle.contents import Bundle, Manifest, Samples, encode, read
from offload_checks.bundle.redaction import redact
from offload_checks.causes.ports import Ports
from offload_checks.doctor import examine
from ovs_flows.model import Bridge, Interface, Port
from switchdev import cards
from switchdev.model import Eswitch, Link, Nic, Vf
from switchdev.representors import find_functions
from tests.unit import doctor_hosts as make
from tests.unit.doctor_hosts import PF0, PF1

ARM = Nic(PF0, 0x15B3, 0xA2D6, "mlx5_core", "p0", "aa", eswitch=Eswitch("switchdev", "none", "basic"), tc_offload="on")
PORT_NAMES = {"p0": "p0", "pf0hpf": "c1pf0", "pf0vf0": "c1pf0vf0", "pf0vf1": "c1pf0vf1", "en3f0pf0sf0": "pf0sf0"}


def bluefield():
    """As NVIDIA's image boots: no SR-IOV, no IOMMU group and no VFs on the Arm side."""
    links = [Link(name, 2 + n, up=True, pci=PF0, port_name=PORT_NAMES[name]) for n, name in enumerate(PORT_NAMES)]
    nic = replace(ARM, functions=find_functions(ARM, links))
    sample = make.inventory(make.healthy(), nics=(nic,), links=tuple(links), tc_offload=dict.fromkeys(PORT_NAMES, "on"))
    sample = make.switch(sample, bridges=(Bridge("ovsbr1", tuple(map(make.port, PORT_NAMES))),))
    devices = tuple(make.DatapathPort(number, name, "") for number, name in enumerate(PORT_NAMES, 1))
    sample = make.host(sample, qdiscs=dict.fromkeys(PORT_NAMES, make.Qdisc("ingress")), datapath_ports=devices)
    return replace(sample, flows=[make.flow(1, "pf0hpf", "p0"), make.flow(2, "en3f0pf0sf0", "pf0vf1")])


def redacted(sample):
    bundle = Bundle(Manifest(1, "0.1.0", "dpu7"), Samples(None, sample))
    return read(encode(redact(bundle, None, b"a key"))).samples.after


def findings(sample):
    examination = examine(make.earlier(sample), sample)
    assert not examination.unchecked
    return [(finding.id, finding.subject) for finding in examination.findings]


@pytest.mark.parametrize(
    ("nic", "port_names", "titles"),
    [
        (ARM, "pf0sf10 c1pf0vf10 c1pf0sf1 c1pf0vf2 c1pf0 p0", "host PF,host VF 2,host VF 10,host SF 1,SF 10"),
        (ARM, "c2pf0vf1", "host 2 VF 1"),
        (ARM, "pf0 pf0vf3 pf0sf1", "host PF,host VF 3,SF 1"),  # before Linux 5.10
        (replace(ARM, vfs=(Vf(0, "0000:03:00.2", representor="pf0vf0"),)), "c1pf0 pf0vf0", "host PF"),
        (ARM, "pf0vf3", ""),  # its own VF, which is being removed
        (replace(ARM, driver="nfp"), "pf0 pf0vf3", ""),
        (ARM, "pf0hpf c1 sf1", ""),
    ],
)
def test_functions_are_told_by_their_port_names(nic, port_names, titles):
    links = [Link(name, index, pci=PF0, port_name=name) for index, name in enumerate(port_names.split())]
    assert ",".join(function.title for function in find_functions(nic, links)) == titles


def test_a_function_belongs_to_one_port_of_the_card():
    links = [
        Link("other", 1, pci=PF1, port_name="c1pf1", switch_id="aa"),
        Link("ours", 2, port_name="c1pf0vf0", switch_id="aa"),
        Link("sibling", 3, port_name="c1pf1vf0", switch_id="aa"),
        Link("stranger", 4, port_name="c1pf0vf1", switch_id="bb"),
    ]
    assert [function.representor for function in find_functions(ARM, links)] == ["ours"]


def test_a_healthy_bluefield_has_no_finding_and_no_obstacle():
    assert findings(bluefield()) == []
    assert cards.obstacle(bluefield().host.inventory.nics[0]) is None
    assert cards.obstacle(replace(ARM, eswitch=Eswitch("legacy"))) is None


@pytest.mark.parametrize("name", ["pf0hpf", "pf0vf1", "en3f0pf0sf0"])
def test_doctor_checks_each_kind_of_representor(name):
    host = bluefield().host
    off = make.inventory(bluefield(), tc_offload=host.inventory.tc_offload | {name: "off"})
    assert findings(off) == [("hw-tc-offload-off", name)]
    bare = make.host(bluefield(), qdiscs={port: qdisc for port, qdisc in host.qdiscs.items() if port != name})
    assert findings(bare) == [("port-without-qdisc", name)]
    assert Ports(host)[name].kind == Ports(None)[name].kind == "representor"


@pytest.mark.parametrize(("source", "stale"), [("c1pf0vf7", False), ("pf0sf7", True), ("7", True), ("", True)])
def test_only_a_port_that_inhw_keeps_for_the_hosts_vf_may_lack_its_device(source, stale):
    port = Port("gone", (Interface("gone", error="No such device"),), external_ids={"inhw-source": f"{PF0}/{source}"})
    [bridge] = bluefield().host.switch.bridges
    sample = make.switch(bluefield(), bridges=(replace(bridge, ports=(*bridge.ports, port)),))
    assert findings(sample) == [("stale-port", "gone")] * stale
    assert len(findings(redacted(sample))) == stale


def test_a_redacted_bundle_keeps_the_functions_names():
    [nic] = redacted(bluefield()).host.inventory.nics
    assert [function.name for function in nic.functions] == ["c1pf0", "c1pf0vf0", "c1pf0vf1", "pf0sf0"]


def test_check_names_the_function_of_each_flow():
    flows = report_json(assess(None, bluefield()), True)["flows"]
    assert {(flow["pf"], flow["vf"], flow["function"]) for flow in flows} == {
        (PF0, None, "c1pf0"),
        (PF0, None, "pf0sf0"),
    }


def test_status_lists_them():
    host = bluefield().host
    assert list(status_lines(status_json(host.inventory, host.switch, {}, {})))[:6] == [
        "0000:03:00.0 p0: BlueField-2, switchdev, hw-tc-offload on, link down",
        "  FUNCTION   NAME      REPRESENTOR  UP   BRIDGE  VLAN  VM",
        "  host PF    c1pf0     pf0hpf       yes  ovsbr1  -     -",
        "  host VF 0  c1pf0vf0  pf0vf0       yes  ovsbr1  -     -",
        "  host VF 1  c1pf0vf1  pf0vf1       yes  ovsbr1  -     -",
        "  SF 0       pf0sf0    en3f0pf0sf0  yes  ovsbr1  -     -",
    ]
