"""The self-test's decisions: which VFs it takes, and what counts as proof."""

from dataclasses import replace

import pytest

from agent.cli import run
from agent.console.exits import Exit
from agent.reports.selftest import exit_status, explanation, report_json, report_lines
from offload_checks.model.flows import Flow
from offload_checks.model.host import HostState
from offload_checks.model.sample import Sample
from offload_checks.selftest import record
from offload_checks.selftest.choice import BadChoice, NoVfs, Wish, choose
from offload_checks.selftest.echo import Traffic, fault
from offload_checks.selftest.features import FEATURES, NEW_FLOWS, Wiring, rules
from offload_checks.selftest.judge import Ports, Row, direction, judge
from offload_checks.selftest.rig import Subject
from ovs_flows.model import Bridge, Interface, Port, Switch
from store.errors import StoreError
from switchdev import usage
from switchdev.model import Eswitch, Inventory, Link, Nic, Vf

OURS = {"inhw": "config"}
PORTS = Ports("rep00", "rep01")


def host(vfs=3, changed=()):
    """Two ports. VF N of port P is vfPN, with representor repPN. `changed` links replace their namesakes."""
    nics = [
        Nic(
            f"pf{pf}",
            uplink=f"p{pf}",
            eswitch=Eswitch("switchdev"),
            vfs=tuple(Vf(n, f"pci{pf}{n}", "mlx5_core", f"vf{pf}{n}", representor=f"rep{pf}{n}") for n in range(vfs)),
        )
        for pf in range(2)
    ]
    names = ["p0", "p1", *(name for nic in nics for vf in nic.vfs for name in (vf.netdev, vf.representor))]
    links = {name: Link(name, index) for index, name in enumerate(names)} | {link.name: link for link in changed}
    return Inventory(tuple(nics), tuple(links.values()))


def bridged(*names, bridge_ids=OURS, port_ids=OURS):
    ports = tuple(Port(name, (Interface(name),), external_ids=port_ids) for name in names)
    return Switch(bridges=(Bridge("br0", ports, external_ids=bridge_ids),))


def chosen(inventory=None, switch=None, wish=None, users=None, underlay=None):
    _, *vfs = choose(inventory or host(), switch or Switch(), wish or Wish(), users or {}, underlay)
    return {vf.pci for vf in vfs}


def test_vfs_on_no_bridge_go_first_and_then_the_last_ones():
    assert chosen(switch=bridged("rep00", "rep01", "rep02")) == {"pci01", "pci02"}
    assert chosen(switch=bridged("rep02")) == {"pci00", "pci01"}


OBSTACLES = {
    "is held by VM web1": {"users": {"pci01": "is held by VM web1"}},
    "is in the vm_pool": {"wish": Wish(reserved={"pci01": "is in the vm_pool"})},
    "which is not inhw's": {"switch": bridged("rep01", bridge_ids={})},
    "by someone else": {"switch": bridged("rep01", port_ids={})},
    "representor in br9": {"inventory": host(2, [Link("rep01", 9, master="br9")])},
    "has address 192.0.2.1/24": {"inventory": host(2, [Link("rep01", 9, addresses=("192.0.2.1/24",))])},
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_vf_that_is_not_free_is_never_taken_even_by_name(reason):
    given = {"inventory": host(2), "wish": Wish()} | OBSTACLES[reason]
    assert chosen(**given) == {"pci10", "pci11"}
    with pytest.raises(NoVfs, match=f"(?s)1 of 2 VFs are free.*VF 1 .*{reason}.*raise `vfs`"):
        chosen(**given | {"wish": replace(given["wish"], nic="p0")})
    with pytest.raises(BadChoice, match=reason):
        chosen(**given | {"wish": replace(given["wish"], vfs=("vf00", "pci01"))})


def test_a_vf_that_is_up_is_taken_only_by_name():
    inventory = host(changed=[Link("vf02", 9, up=True)])
    vfs = [replace(vf, driver="mlx5_core") for vf in inventory.nics[0].vfs]
    assert chosen(inventory, users=usage.users(inventory, vfs, {})) == {"pci00", "pci01"}
    vouched = usage.users(inventory, vfs, {}, up_is_use=False)
    assert chosen(inventory, wish=Wish(vfs=("rep00", "vf02")), users=vouched) == {"pci00", "pci02"}


@pytest.mark.parametrize(
    "wish", [Wish(nic="eth9"), Wish(vfs=("vf00", "rep00")), Wish(vfs=("vf00", "vf10")), Wish(vfs=("vf00", "none"))]
)
def test_a_wrong_name_is_refused(wish):
    with pytest.raises(BadChoice):
        chosen(wish=wish)


def test_the_port_that_leads_to_the_peer_is_used():
    second = {"pci11", "pci12"}
    assert chosen(underlay="p1") == second
    assert chosen(host(changed=[Link("p1.5", 90, lower="p1")]), underlay="p1.5") == second
    assert chosen(host(changed=[Link("br0", 90)]), bridged("br0", "p1"), underlay="br0") == second


def test_no_two_features_share_a_match():
    wiring = Wiring(1, 2, "02:00:00:00:00:01", "02:00:00:00:00:02", {"vxlan": 3, "gre": 4, "geneve": 5})
    features = [*FEATURES.values(), *(feature.twin() for feature in FEATURES.values()), NEW_FLOWS]
    lines = [(feature, line) for feature in features for line in rules(feature, wiring)]
    assert len({line.partition("actions=")[0] for _, line in lines}) == len(lines)
    assert all(("pkt_mark" in line) == feature.on_cpu for feature, line in lines)


def test_geneve_adds_and_matches_the_option_that_ovn_does():
    lines = rules(FEATURES["geneve"], Wiring(1, 2, "02:00:00:00:00:01", "02:00:00:00:00:02", {"geneve": 5}))
    sent = [line for line in lines if line.endswith("actions=set_field:0x10002->tun_metadata0,output:5")]
    received = [line for line in lines if "in_port=5,tun_metadata0=0x10002," in line]
    assert len(sent) == len(received) == len(lines) / 2 == 4


def flow(way, packets, hardware, chain=0, subnet=1, place="hardware", actions="rep01"):
    port, addresses = {
        "there": ("rep00", f"src=0.0.0.0/0.0.0.0,dst=198.18.{subnet}.2"),
        "back": ("rep01", f"src=198.18.{subnet}.2,dst=0.0.0.0/0.0.0.0"),
    }[way]
    match = f"recirc_id({chain}),in_port({port}),eth_type(0x0800),ipv4({addresses},proto=17,frag=no)"
    return Flow(
        ufid=f"{way}{chain}",
        in_port=port,
        place=place,
        layer="tc",
        packets=packets,
        hardware_packets=hardware,
        bytes=packets * 64,
        chain=chain,
        match=match,
        actions=actions,
        handle=1,
    )


def row_for(after, name="l2", before=(), traffic=None, messages=(), failures=None):
    samples = Sample(flows=list(before), clock=1), Sample(HostState(failures=failures or {}), list(after), clock=2)
    return judge(FEATURES[name], PORTS, traffic or Traffic(50, 50), *samples, messages)


HEALTHY = [flow("there", 50, 50), flow("back", 50, 50)]


def test_packets_from_before_the_count_do_not_matter():
    row = row_for([flow("there", 58, 55), flow("back", 51, 50)], before=[flow("there", 5, 2), flow("back", 1, 0)])
    assert (row.result, row.sent, row.delivered, row.hardware, row.software) == ("pass", 100, 100, 100, 0)


@pytest.mark.parametrize(
    ("arguments", "result", "cause"),
    [
        ({"after": []}, "untested", None),
        ({"after": HEALTHY[:1]}, "untested", None),
        ({"after": HEALTHY, "before": HEALTHY}, "untested", None),
        ({"after": HEALTHY, "failures": {"tc": "could not dump"}}, "untested", None),
        ({"after": HEALTHY, "traffic": Traffic(50, 49)}, "fail", "packets-lost"),
        ({"after": HEALTHY, "traffic": Traffic(50, 50, "TTL 32")}, "fail", "packets-wrong"),
        ({"after": [flow("there", 50, 49), flow("back", 50, 50)]}, "fail", "unknown"),
        ({"after": [flow(way, 50, 50, subnet=4) for way in ("there", "back")], "name": "conntrack"}, "untested", None),
    ],
)
def test_nothing_short_of_proof_passes(arguments, result, cause):
    row = row_for(**arguments)
    assert (row.result, row.cause and row.cause.id) == (result, cause)


def test_a_later_stage_on_the_cpu_fails_the_row_but_may_be_tried_again():
    first = [flow(way, 50, 50, subnet=4, actions="ct(zone=1),recirc(0x1)") for way in ("there", "back")]
    later = [flow("there", 50, 50, 1, 4), flow("back", 50, 0, 1, 4, "software", "rep00")]
    row = row_for(first + later, "conntrack")
    assert (row.result, row.hardware, row.software, row.final) == ("fail", 50, 50, False)


def test_a_refusal_gives_the_cause():
    pushing = flow("there", 50, 0, subnet=2, place="software", actions="push_vlan(vid=7,pcp=0),rep01")
    row = row_for([pushing], "vlan", messages=["mlx5_core: firmware vlan actions is not supported"])
    assert (row.result, row.cause.id, row.final) == ("fail", "vlan-action", True)


@pytest.mark.parametrize(
    ("steering", "pushed", "answered", "result"),
    [("smfs", 50, 50, "pass"), ("dmfs", 50, 50, "fail"), ("smfs", 0, 50, "fail"), ("smfs", 50, 49, "fail")],
)
def test_a_card_that_pops_tags_only_from_the_wire_passes_on_the_push(steering, pushed, answered, result):
    card = {"vendor_id": 0x15B3, "device_id": 0x1017, "driver": "mlx5_core", "params": {"flow_steering_mode": steering}}
    inventory = host()
    state = HostState(replace(inventory, nics=tuple(replace(nic, **card) for nic in inventory.nics)))
    flows = [
        flow("there", 50, pushed, 0, 2, "hardware" if pushed else "software", "push_vlan(vid=7,pcp=0),rep01"),
        flow("back", answered, 0, 0, 2, "software", "pop_vlan,rep00"),
    ]
    row = judge(FEATURES["vlan"], PORTS, Traffic(50, answered), Sample(clock=1), Sample(state, flows, clock=2), ())
    assert row.result == result
    if result == "pass":
        assert (row.hardware, row.software, row.cause) == (50, 50, None)
        assert "only the push is proved" in explanation(row)[1]


@pytest.mark.parametrize(
    ("key", "source", "way"),
    [("0xffff28", "198.18.6.2", "back"), ("0xffff28", "198.18.6.1", None), ("0x5", "198.18.6.2", None)],
)
def test_only_our_own_answers_count_on_a_shared_tunnel_device(key, source, way):
    match = f"tunnel(tun_id={key},src=192.0.2.2,dst=192.0.2.1),ipv4(src={source},proto=17)"
    assert direction(Flow(in_port="vxlan_sys_4789", match=match), FEATURES["vxlan"], PORTS) == way


def test_a_rewrite_must_have_happened():
    assert fault(FEATURES["routing"], ("198.18.3.1", 31), ("198.18.3.2", 31)) is None
    assert "TTL 32, not 31" in fault(FEATURES["routing"], ("198.18.3.1", 31), ("198.18.3.2", 32))
    assert "not 198.18.5.3" in fault(FEATURES["nat"], ("198.18.5.1", 32), ("198.18.5.2", 32))


def test_the_report():
    subject = Subject("0000:03:00.0", "mlx5_core", "16.35", "6.12", "3.5.3", "rep00", "rep01", None)
    rows = [
        row_for(HEALTHY),
        Row("vxlan", "skipped", reason="needs --peer"),
        Row("vlan", "untested", reason="no 8021q"),
    ]
    assert report_lines(subject, rows)[3:] == [
        "FEATURE  RESULT      SENT  DELIVERED  HARDWARE  SOFTWARE  CAUSE",
        "l2       pass         100        100       100         0",
        "vxlan    skipped        -          -         -         -  needs --peer",
        "vlan     NOT TESTED     -          -         -         -",
        "",
        "vlan was not tested: no 8021q",
    ]
    assert [row["result"] for row in report_json(subject, rows)["features"]] == ["pass", "skipped", "untested"]
    statuses = [exit_status(some) for some in (rows[:2], rows, [*rows, Row("nat", "fail")])]
    assert statuses == [Exit.FINE, Exit.BLIND, Exit.FINDING]


def test_the_record_is_versioned(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "PATH", tmp_path / "state" / "selftest.json")
    device = record.Device("eth0", False, 1450, True)
    saved = record.Record("boot", (record.SavedVf("0000:03:00.2", "mlx5_core", device, device, "br0", 4),))
    assert record.load() is None
    record.save(saved)
    assert record.load() == saved
    assert '"loans":[{"vf":"0000:03:00.2"' in record.PATH.read_text()  # as the first release wrote it
    for text, complaint in (('{"version": 2}', "Upgrade inhw"), ('{"version": 1}', "damaged"), ("[", "damaged")):
        record.PATH.write_text(text)
        with pytest.raises(StoreError, match=complaint):
            record.load()


@pytest.mark.parametrize(
    "line",
    [
        "selftest --peer example.org",
        "selftest --peer 224.0.0.1",
        "selftest --peer 127.0.0.1",
        "selftest --vf eth0",
        "selftest --feature gre",
        "bench --feature vxlan",
        "bench --serve",
        "bench --peer 192.0.2.1",
        "bench --size 63",
        "bench --duration nan",
        "bench --output /nowhere/at/all",
    ],
)
def test_bad_usage_is_refused_before_the_host_is_touched(line, capsys):
    assert run(line.split()) == Exit.USAGE
    assert capsys.readouterr().err
