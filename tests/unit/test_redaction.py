"""`inhw bundle --redact` keeps nothing that somebody chose, and all that a diagnosis needs."""

import contextlib
import dataclasses
import gzip
import re
import types
from dataclasses import replace
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from agent.reports.bundle import judge, with_report
from offload_checks.analysis.assessment import assess
from offload_checks.bundle import BundleError, archive, gather, names, redaction
from offload_checks.bundle.addresses import Addresses, is_mask
from offload_checks.bundle.contents import Bundle, Manifest, Samples, encode, read
from offload_checks.bundle.members import DMESG, MEMBERS, OVS_LOG
from offload_checks.bundle.redaction import redact
from offload_checks.causes.diagnosis import diagnose
from offload_checks.causes.messages import recognise
from offload_checks.causes.table import CAUSES
from offload_checks.dumps.saved import read_dump
from offload_checks.model.host import Qdisc
from offload_checks.origins.tracer import Tracer
from ovs_flows.chassis import Access
from ovs_flows.model import TUNNEL_TYPES, Interface, Port
from store.config import Config, parse
from switchdev.links import BOND_MODES
from tests.unit import doctor_hosts as make
from tests.unit import ovn_chassis, test_culprits
from tests.unit.test_bundle import BUNDLE, CONFIG, DATA, explained, ids
from tests.unit.test_causes import FROM_HOST, FROM_TEXT, HEALTHY
from tests.unit.test_doctor import FAULTS, HARMLESS

KEY = b"a fixed key"
ADDRESSES = Addresses(KEY)
MANIFEST = Manifest(1, "0.1.0", "hv7")
RECORDED = (Path(__file__).parent / "data/bundle-v1.tar.gz").read_bytes()
ORIGINALS = (
    *("acme", "payroll", "frankfurt", "hv7", "zebulon", "unbuilt", "wombat", "quince", "br-gone", "oldname"),
    *("198.51.100.", "10.20.30.", "2001:db8", "c6336401", "aa:bb:0", "aabb0", "e6:d5", "e6d5", "fee6:d5c4", "c4d5e6"),
)
# What is planted, and the part of it that must not be found. The address is 203.0.113.99, or one of only digits in hex.
MARKS = {
    **dict.fromkeys(("canary-db", "Canary.ns_pod", "port-canary7", 'a "canary", (b)', "eth0:canary"), "canary"),
    "кенар-1": "кенар",
    "🐤-1": "🐤",
    **dict.fromkeys(("203.0.113.99", "tcp:203.0.113.99:6642", "host203.0.113.99", "::ffff:203.0.113.99"), "0.113"),
    **dict.fromkeys(("cb007163/ffffffff", "0xcb007163", "vxlan-cb007163", "00007163/0000ffff"), "7163"),
    **dict.fromkeys(("34547788/ffffffff", "0x34547788", "34547788"), "7788"),
    "3405803875": "3405803875",
    "ip-203-0-113-99": "113-99",
    "203.000.113.099": "113.099",
    "241.77.88.99": "77.88",
    "cb:00:71:63": "71:63",
    "cb 00 71 63": "71 63",
    "2001:db8:5151::77/64": "5151",
    "2001:db8:5151": "5151",
    "52:54:00:77:88:99": "77:88",
    "52-54-00-77-88-99": "77-88",
    "5254.0077.8899": "8899",
    "525400778899": "778899",
    "00:00:10:49:fe:80:00:00:00:00:00:00:52:54:00:03:00:77:88:99": "77:88",
    "vm=11111111-7788-4444-8888-999999999999": "7788",
}


def of(sample, **texts):
    return Bundle(MANIFEST, Samples(make.earlier(sample), sample), texts)


def redacted_text(member, text, sample=HEALTHY):
    return redact(of(sample, **{member: text}), None, KEY).texts[member]


def filled(kind, text, within=()):
    """A value of this type with the text in every string, so that a field added later is planted too."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return arguments[0]
    if origin in (Union, getattr(types, "UnionType", Union)):
        chosen = str if str in arguments else arguments[0]
        return None if within.count(chosen) > 1 else filled(chosen, text, within)  # a type can hold its own kind
    if origin is dict:
        return {filled(arguments[0], text): filled(arguments[1], text, within)}
    if origin:
        return origin(filled(each, text, within) for each in arguments if each is not ...)
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__struct_fields__") or hasattr(kind, "_fields"):
        hints = {name: each for name, each in get_type_hints(kind).items() if not name.startswith("__")}
        return kind(**{name: filled(each, text, (*within, kind)) for name, each in hints.items()})
    return text if kind in (str, Any) else kind(1)


@pytest.mark.parametrize(("mark", "telltale"), MARKS.items(), ids=ascii)
def test_a_mark_in_every_field_and_every_member_is_found_nowhere(monkeypatch, mark, telltale):
    monkeypatch.setattr(redaction, "_verdicts", lambda _: None)  # such a host has none
    members = {*MEMBERS, "config.toml", *(command.member for command in gather.commands_for(HEALTHY.host))}
    # Each log would drop a line that lacks these first words.
    texts = dict.fromkeys(members, f"# {mark}\n|tc|mlx5 {mark}\n|tc|mlx5 key={mark},x({mark})\n")
    planted = Bundle(filled(Manifest, mark), filled(Samples, mark), texts)
    unknown = Bundle(MANIFEST, Samples(None, HEALTHY), texts)
    for bundle, config in ((planted, filled(Config, mark)), (unknown, None)):
        assert telltale in gzip.decompress(encode(bundle)).decode().lower()
        for name, content in archive.unpack(encode(redact(bundle, config, KEY))).items():
            assert telltale not in content.decode().lower(), name


def test_the_keys_of_ovs_maps_keep_their_stem_and_lose_their_name():
    pod = Port("pf0vf1", (Interface("pf0vf1", ofport=2, external_ids={"iface-id": "default_test"}),))
    sample = make.ports(HEALTHY, pod)
    zones = {"ct-zone-default_test": "5", "ct-zone-default_test_snat": "6", "new-router-table": "7"}
    sample = make.switch(
        sample,
        bridges=(replace(sample.host.switch.bridges[0], external_ids=zones),),
        other_config={"hw-offload": "true", "max-idle": "86400000", "ovn-chassis-idx-hv7": ""},
        external_ids={"ovn-encap-ip-hv7": make.PEER, "system-id": "hv7", "ovn-encap-type": "geneve,vxlan"},
    )
    bundle = redact(of(sample), None, KEY)
    switch, host = bundle.samples.after.host.switch, bundle.manifest.host
    name = switch.interface["pf0vf1"][2].external_ids["iface-id"]
    *known, unknown = switch.bridges[0].external_ids.items()
    assert all(re.fullmatch(r"anon\d+", each) for each in (name, host, unknown[0]))
    assert known == [(f"ct-zone-{name}", "5"), (f"ct-zone-{name}_snat", "6")]
    assert switch.other_config == {"hw-offload": "true", "max-idle": "86400000", f"ovn-chassis-idx-{host}": ""}
    peer = ADDRESSES.replace(make.PEER)
    assert switch.external_ids == {f"ovn-encap-ip-{host}": peer, "system-id": host, "ovn-encap-type": "geneve,vxlan"}


@pytest.fixture
def chassis(monkeypatch, tmp_path):
    with contextlib.closing(ovn_chassis.Chassis(monkeypatch, tmp_path)) as chassis:
        yield chassis


def traced(chassis, *flows):
    before, after = chassis.samples(*flows)
    tracer = Tracer(Access())
    return Bundle(MANIFEST, Samples(before, tracer.surveyed(tracer.blamed(assess(before, after)).sample)))


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        ({"k8s.ovn.org/owner-type": "NetworkPolicy", "k8s.ovn.org/name": "canary:a"}, "Kubernetes NetworkPolicy anon"),
        ({"neutron:security_group_rule_id": "canary-1"}, "Neutron security group rule anon"),
    ],
)
def test_an_ovn_culprit_is_still_blamed_without_its_name_its_owner_or_its_rule(chassis, owner, expected):
    plain = traced(chassis, test_culprits.logged(chassis, name="canary", owner=owner))
    redacted = with_report(redact(plain, None, KEY))
    before, after = (gzip.decompress(encode(bundle)).decode() for bundle in (plain, redacted))
    # The rule of a logged ACL spells its name in hex.
    marks = ["canary", b"canary".hex("."), "net1", "web", "port-b", "udp.dst", "ovnsb_db"]
    assert [mark for mark in marks if mark in before and mark not in after] == marks
    [culprit] = judge(read(encode(redacted)))[0].culprits
    assert culprit.origin.setting == "ovn-acl-log" and culprit.advice.owners[0].startswith(expected)
    assert re.search(r"ACL anon\d+ of switch anon\d+", culprit.advice.subject)


@pytest.mark.parametrize("setting", test_culprits.SETTINGS)
def test_each_ovn_setting_keeps_its_id_and_its_tables(chassis, setting):
    def outline(sample):
        found = sample.origins.found
        return [(each.setting, each.features, each.ufids, [row.table for row in each.objects]) for each in found]

    sample = test_culprits.blamed(chassis, test_culprits.provoke(chassis, setting)).sample
    assert outline(redact(of(sample), None, KEY).samples.after) == outline(sample) != []


@pytest.mark.parametrize(
    ("member", "text", "expected"),
    [
        ("ip.txt", "    inet 127.0.0.2/8 scope global p0:backup", r"    inet 127.0.0.2/8 scope global p0:anon\d+"),
        ("ip.txt", "default dev p0 table uplink proto zebulon", r"default dev p0 table anon\d+ proto anon\d+"),
        ("tc/filters.txt", "  match cb007100/ffffff00 at 16", r"  match (?!cb0071)[0-9a-f]{6}00/ffffff00 at 16"),
        ("tc/filters.txt", "  cmp(u32 at 16 layer 1 eq 3405803875)", r"  cmp\(u32 at 16 layer 1 eq (?!34058)\d{10}\)"),
        (OVS_LOG, "|bridge|INFO|deleted interface test-bus\n|tc|WARN|no test-bus.", r"\|tc\|WARN\|no anon\d+\."),
    ],
)
def test_a_name_or_an_address_is_replaced_and_its_line_stays(member, text, expected):
    assert re.fullmatch(expected, redacted_text(member, text))


@pytest.mark.parametrize(
    ("member", "text"),
    [
        ("ovs/dump-flows.txt", "tunnel(tun_id=0x12345678), packets:123456789, bytes:98765432100, used:0.5s, flags:SP."),
        ("ovs/dump-flows.txt", "ct_label(0/0xffffffff00000000000000000000000b),actions:userspace(pid=3405803875)"),
        ("tc/filters.txt", "\t key #0  at tcp+0: val 00001f90 mask ffff0000\n\tSent 98765432100 bytes 123456789 pkt"),
        ("ethtool.txt", "firmware-version: 16.35.2000 (MT_0000000080)\n     rx0_xdp_redirect: 98765432100"),
        ("devlink.txt", "pci/0000:03:00.0:\n  reporter fw_fatal\n    state error error 2 recover 1 grace_period 60000"),
        (DMESG, "[20000000.123456] mlx5_core 0000:03:00.0: SET_FLOW_TABLE_ENTRY(0x936) failed, syndrome (0x563e2f)"),
        (DMESG, "mlx5_core 0000:01:00.0: Supported tc offload range - chains: 4294967294, prios: 4294967295"),
    ],
)
def test_counters_ids_and_masks_stay(member, text):
    assert redacted_text(member, text) == text


def test_the_kinds_and_modes_that_a_host_can_have_stay():
    kinds = ("ingress", "clsact", *BOND_MODES, *TUNNEL_TYPES)
    sample = replace(
        HEALTHY, host=replace(HEALTHY.host, qdiscs={f"eth{at}": Qdisc(kind) for at, kind in enumerate(kinds)})
    )
    assert redact(of(sample), None, KEY).samples.after.host.qdiscs == sample.host.qdiscs


def test_a_lab_hosts_output_loses_no_word_but_its_names():
    texts = {name: content.decode() for name, content in archive.unpack(RECORDED).items() if name in MEMBERS}
    del texts[DMESG]
    again = redact(replace(read(RECORDED), texts=texts), None, KEY).texts
    for name, text in texts.items():
        old, new = (set(re.findall(r"\b[A-Za-z_]{3,}\b", each)) for each in (text, again[name]))
        assert old - new <= {"labnic", "eth"}, name


def test_redacted_dumps_explain_to_the_same_causes():
    def causes(text):
        dump = read_dump(text.encode(), recognise)
        flows = [*dump.filters, *dump.datapath_flows]
        return [(each.flow.place, each.cause and each.cause.id) for each in diagnose(flows, None)]

    flows = (
        f"in_port({flow.in_port}),{flow.match}, packets:9, dp:{flow.layer}, actions:{flow.actions}"
        for flow, *_ in FROM_TEXT
    )
    filters = (Path(__file__).parent / "dumps/tc.txt").read_text()
    for member, text in (("ovs/dump-flows.txt", "\n".join(flows)), ("tc/filters.txt", filters)):
        assert causes(redacted_text(member, text)) == causes(text) != []


def test_every_message_that_names_a_cause_stays():
    text = "".join(f"mlx5_core: {phrase}\n" for entry in CAUSES.values() for phrase in entry.messages)
    assert redacted_text(DMESG, text) == text


def verdicts(bundle):
    report, examination = judge(bundle)
    causes = [each.cause and (each.cause.id, each.cause.confidence) for each in report.verdicts]
    return causes, [each.id for each in (*report.notices, *examination.findings)]


def test_every_cause_and_finding_is_the_same_after_redaction():
    samples = [
        make.flows(HEALTHY, *(row[0] for row in FROM_TEXT)),
        *(make.flows(sample, flow) for flow, sample, *_ in FROM_HOST),
        *(sample for *_, sample in FAULTS),
        *HARMLESS.values(),
    ]
    for sample in samples:
        assert verdicts(read(encode(redact(of(sample), None, KEY)))) == verdicts(of(sample))


@pytest.mark.parametrize(
    "name",
    ["switchdev", "nat", "db8", "aa", "a,b(c", "x\\xff", "vx-10.0.0.1", "qvo1a2b-3c", "qr-1a2b", "ensecret_3", "tapir"],
)
@pytest.mark.parametrize("described", [True, False])
def test_a_ports_name_changes_no_verdict(name, described):
    sample = make.flows(HEALTHY, make.flow(1, "pf0vf0", name, "software"), make.flow(2, name, "pf0vf0", "software"))
    if described:
        sample = make.ports(make.link(sample, name, kind="veth"), make.port(name))
    bundle = redact(of(sample), None, KEY)
    assert verdicts(bundle) == verdicts(of(sample))
    assert (bundle.samples.after.flows[0].actions == name) == (name == "nat")
    assert bundle.samples.after.host.inventory.nics[0].switchdev


@pytest.mark.parametrize("group", ["33:33:00:01:00:02", "33:33:ff:12:34:56", "01:00:5e:01:02:03", "01:80:c2:00:00:0e"])
def test_a_group_address_keeps_its_cause(group):
    sample = make.flows(HEALTHY, make.flow(1, "pf0vf0", "tap-payroll", "software", f"eth(dst={group})"))
    assert verdicts(redact(of(sample), None, KEY)) == verdicts(of(sample))


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("5.14.0-427.13.1.el9_4.x86_64", None),
        ("6.12.48+deb13-amd64", None),
        ("2.9.2-0011-25.02-based-3.3.3", None),
        ("6.8.0-31-acme", r"6\.8\.0-anon\d+"),
    ],
)
def test_a_version_loses_only_what_its_builder_added(version, expected):
    release = redact(of(make.kernel(HEALTHY, release=version)), None, KEY).samples.after.host.kernel.release
    assert re.fullmatch(expected or re.escape(version), release)


def test_the_cards_versions_survive():
    sample = make.nic(HEALTHY, driver_version="24.10-1.1.4", firmware_version="16.35.4030 (MT_0000000080)")
    nic = redact(of(sample), None, KEY).samples.after.host.inventory.nics[0]
    assert (nic.driver_version, nic.firmware_version.split()[0]) == ("24.10-1.1.4", "16.35.4030")


def test_redaction_that_would_change_a_verdict_is_refused(monkeypatch):
    monkeypatch.setattr(names, "_BY_KIND", {})
    with pytest.raises(BundleError, match="would change the verdicts"):
        redact(of(make.flows(HEALTHY, make.flow(1, "pf0vf0", "tap-gone", "software"))), None, KEY)


def test_no_original_survives_redaction_and_the_verdicts_do(capsys):
    redacted = redact(BUNDLE, parse(CONFIG), KEY)
    before, after = (gzip.decompress(data).decode().lower() for data in (DATA, encode(redacted)))
    assert [original for original in ORIGINALS if original not in before] == []
    assert [original for original in ORIGINALS if original in after] == []
    assert ids(explained(encode(redacted), capsys)[1]) == ids(explained(DATA, capsys)[1])
    assert redacted.manifest.left_out == ("config.toml", "ovs/openflow.txt")
    kernel = BUNDLE.samples.after.host.kernel
    assert redacted.samples.after.host.kernel == replace(kernel, command_line="intel_iommu=on")
    assert "failed to offload flow: Invalid argument: anon" in redacted.texts["ovs/ovs-vswitchd.log"]


def test_a_stand_in_is_the_same_in_every_member():
    redacted = redact(BUNDLE, parse(CONFIG), KEY)
    sample = redacted.samples.after
    tap = sample.flows[2].actions
    assert re.fullmatch(r"tap-anon\d+", tap)
    assert tap in sample.host.inventory.link.keys() & sample.host.switch.interface.keys() & sample.host.qdiscs.keys()
    assert f"in_port({tap})" in redacted.texts["ovs/dump-flows.txt"]
    assert f"tc -s filter show dev {tap} ingress" in redacted.manifest.failures
    [address], [peer] = sample.host.inventory.link["p0"].addresses, sample.host.routes
    assert ip_address(peer) in ip_interface(address).network
    assert f"dst={peer}," in sample.flows[0].actions
    assert address in redacted.texts["config.json"]


@pytest.mark.parametrize(
    "text",
    [
        "eth(src=00:00:00:00:00:00/00:00:00:00:00:00,dst=01:00:00:00:00:00/01:00:00:00:00:00)",
        "ff:ff:ff:ff:ff:ff 01:80:c2:00:00:02 01:00:5e:00:00:12 33:33:00:00:00:01",
        "0.0.0.0/0.0.0.0 127.0.0.1/8 224.0.0.18 255.255.255.255 224.0.0.0/240.0.0.0",
        "::/:: ::1/128 ff02::1 fe80::/64 ff00::/8",
        "0000:03:00.1 12:34:56.789Z ufid:083e60e8-05d7 used:1.360s 3.5.0 parent ffff:fff1",
    ],
)
def test_what_diagnosis_needs_is_kept(text):
    assert ADDRESSES.replace(text) == text


@given(st.ip_addresses(), st.integers(0, 255), st.sampled_from(["{}", "dst={},", "peer:{}: lost", "[{}]:80", "to {}."]))
def test_addresses_keep_their_kind_and_their_subnet(address, last, frame):
    other = type(address)(int(address) & ~0xFF | last)
    assume(not any(is_mask(int(each)) for each in (address, other)))  # a mask is kept
    left, right = frame.split("{}")
    one, two = (
        ip_address(ADDRESSES.replace(frame.format(each)).removeprefix(left).removesuffix(right))
        for each in (address, other)
    )
    assert (one.is_multicast, one.is_loopback) == (address.is_multicast, address.is_loopback)
    assert (one == two) == (address == other)
    assert two in ip_network((one, one.max_prefixlen - 8), strict=False)
    assert one != address or address.is_multicast or not address.is_global
