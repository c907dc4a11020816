"""Reading saved dumps: the same flows must come out, however the text was saved."""

import gzip
import json
import quopri
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offload_checks.analysis.summary import cause_lines, flow_json
from offload_checks.causes.diagnosis import diagnose
from offload_checks.causes.messages import recognise
from offload_checks.collect.sources.vswitchd import Vswitchd
from offload_checks.dumps import limits
from offload_checks.dumps.limits import BadDump
from offload_checks.dumps.saved import combine, common_version, read_dump

FOLDER = Path(__file__).parent / "dumps"
DATAPATH, TC, TC_JSON = ((FOLDER / name).read_text() for name in ("datapath.txt", "tc.txt", "tc.json"))
PRETTY = json.dumps(json.loads(TC_JSON), indent=2, sort_keys=True) + "\n"
PLAIN = (
    "recirc_id(0),in_port(2),eth(src=52:54:00:00:00:0a,dst=52:54:00:00:00:0b),eth_type(0x0800),ipv4(frag=no),"
    " packets:5, bytes:300, used:1.000s, actions:push_vlan(vid=5,pcp=0),3\n"
    "tunnel(tun_id=0x1,src=10.9.0.2,dst=10.9.0.1,flags(+key)),recirc_id(0),in_port(4),eth(),eth_type(0x0800),"
    "ipv4(frag=no), packets:6, bytes:360, used:never, actions:set(tunnel(tun_id=0x2,dst=10.9.0.3,flags(key))),4\n"
)
SAMPLES = {"verbose": DATAPATH, "plain": PLAIN, "tc": TC, "json": TC_JSON, "pretty": PRETTY}


def read(text):
    return read_dump(text if isinstance(text, bytes) else text.encode(), recognise)


def flows(*texts):
    return combine([read(text) for text in texts])


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def mail_wrap(width):
    return each_line(lambda line: textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False))


def hard_wrap(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


quoted = each_line(lambda line: f"> > >{line}")
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "quoted": quoted,
    "html quoted": each_line(lambda line: "&gt; " + line.replace('"', "&quot;")),
    "indented": each_line(lambda line: f"\t  {line}  "),
    "unindented": each_line(str.strip),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "non-breaking spaces": lambda text: text.replace(" ", "\xa0"),
    "latin-1 spaces": lambda text: text.replace(" ", "\xa0").encode("latin-1"),
    "curly quotes": lambda text: re.sub(r'"([^"]*)"', "\u201c\\1\u201d", text),
    "colour": lambda text: re.sub(r"(in_\w+|dp:\w+|flower)", "\x1b[01;31m\x1b[K\\1\x1b[m\x1b[K", text),
    "markdown": lambda text: "```\n" + text.replace("_", "\\_") + "```\n",
    "mail wrap": mail_wrap(72),
    "narrow quoted wrap": lambda text: quoted(mail_wrap(30)(text)),
    "quoted-printable": lambda text: (
        b"Content-Transfer-Encoding: quoted-printable\n\n" + quopri.encodestring(text.encode())
    ),
    "line breaks lost": lambda text: " ".join(text.split()),
    "inside a json string": lambda text: json.dumps({"stdout": "\n" + text}),
    "at the end of a json string": lambda text: json.dumps({"stdout": "\n" + text.rstrip()}),
    "amid compact json": lambda text: json.dumps({"out": "\n" + text.rstrip(), "rc": 0}, separators=(",", ":")),
    "prose": lambda text: (
        f"Hi,\nthe flow on in_port(2) is slow.\n[me@hv1 ~]$ cat dump\n{text}Is it not_in_hw?\nThanks\n"
    ),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_way_of_saving_gives_the_same_flows(saving):
    for name, text in SAMPLES.items():
        dump = read(SAVINGS[saving](text))
        assert (combine([dump]), dump.skipped) == (flows(text), 0), name


@pytest.mark.parametrize("text", [DATAPATH, PLAIN, TC_JSON], ids=["verbose", "plain", "json"])
def test_a_terminal_may_wrap_at_any_column(text):
    for width in range(60, 140):
        assert flows(hard_wrap(width)(text)) == flows(text), width


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("),", "),\n    "),
        lambda text: text.replace(", ", ", \\\n  "),
        each_line(lambda line: f"Dec 25 10:00:01 hv1 watcher[12]: {line}"),
        each_line(lambda line: f"1. `{line}`"),
        each_line(lambda line: f"{line}  <-- this one (see above)"),
    ],
)
def test_flows_as_authors_lay_them_out(change):
    assert flows(change(DATAPATH + PLAIN)) == flows(DATAPATH + PLAIN)


def numbered(prefix):
    return lambda text: "".join(f"{prefix(at)}{line}\n" for at, line in enumerate(text.splitlines(), 95))


PREFIXES = {
    "pdsh": lambda _: "compute-07.example: ",
    "pdsh by address": lambda _: "192.0.2.7: ",
    "journal": lambda at: f"Mar  3 10:{at // 60:02}:{at % 60:02} hv1 collect.sh[812]: ",
    "logger": lambda at: f"Mar  3 10:00:00 hv1 root[{at * 100}]: ",
    "iso time": lambda at: f"2026-03-03T10:00:00.{at:07}Z ",
    "dmesg time": lambda at: f"[{at * 100:5}.250000] ",
    "cat -n": lambda at: f"{at:6}\t",
    "grep -n": lambda at: f"{at}{':-'[at % 2]}",
    "grep -rn": lambda at: "sos/tc.txt{0}{1}{0}".format(":-"[at % 2], at),
    "compose": lambda _: "ovs_1  | ",
    "kubectl": lambda _: "[pod/ovs-node-x7/ovs] ",
    "comment": lambda _: "# ",
}


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("name", ["tc", "verbose", "pretty"])
def test_a_prefix_on_each_line_loses_nothing(prefix, name):
    text = f"$ tc -s filter show dev pf0vf0 ingress\n{SAMPLES[name]}"
    dump = read(numbered(PREFIXES[prefix])(text))
    assert (combine([dump]), dump.skipped) == (flows(text), 0)


def test_the_lines_of_two_hosts_may_be_mixed():
    other = TC.replace("pf0vf1", "pf1vf5").replace("cookie 0", "cookie f").replace("not_in_hw", "in_hw")
    pairs = zip(TC.splitlines(), other.splitlines())
    dump = read("".join(f"hv1: {one}\nhv2: {two}\n" for one, two in pairs))
    assert (dump.filters, dump.skipped) == (read(TC + other).filters, 0)


def test_an_action_that_is_lost_among_other_words_is_counted():
    lost = "filter protocol ip pref 2 flower handle 0x1\nand then I saw action order 1: gact action drop again\n"
    assert read(lost).skipped == 1


def test_a_skip_sw_filter_is_in_hardware_unless_tc_says_otherwise():
    head = "filter protocol ip pref 2 flower handle 0x1\n skip_sw\n"
    assert [flow.place for flow in flows(head, head + " not_in_hw\n")] == ["hardware", "software"]


def test_the_fields_of_a_datapath_flow(monkeypatch):
    monkeypatch.setattr("ovs_flows.appctl.stream", lambda *_, timeout: [DATAPATH + "nonsense\n"])
    vswitchd = Vswitchd(1)
    found = list(vswitchd.dump("all", 0))
    assert vswitchd.skipped_lines == 1
    assert [(flow.in_port, flow.place, flow.layer, flow.packets, flow.bytes) for flow in found] == [
        ("pf0vf0", "hardware", "tc", 90000, 5400000),
        ("pf0vf0", "software", "tc", 700, 42000),
        ("pf0vf1", "software", "ovs", 4000, 280000),
        ("pf0vf1", "software", "tc", 9000, 378000),
    ]
    assert (found[0].ufid, found[0].actions) == ("0a0b0c0d-1111-4222-8333-444455556666", "pf0vf1")


def test_text_and_json_give_the_same_filters():
    first, second = flows(TC)
    assert flows(TC_JSON) == flows(PRETTY) == [first, second]
    assert (first.place, first.packets, first.software_packets, first.handle) == ("hardware", 90000, 2, 1)
    assert second.actions == "set(tunnel(tun_id=0x2a,src=10.9.0.1,dst=10.9.0.2,ttl=64,flags(csum|key))),gre_sys"


def test_files_are_joined_by_ufid_and_a_repeat_counts_once():
    joined = flows(TC, DATAPATH, TC_JSON, DATAPATH)
    assert [flow.ufid for flow in joined] == [flow.ufid for flow in flows(DATAPATH)]
    assert (joined[0].in_port, joined[0].software_packets, joined[0].handle) == ("pf0vf0", 2, 1)


def test_one_filter_shown_with_and_without_its_device_counts_once():
    assert len(flows(f"# tc filter show dev pf0vf0 ingress\n{TC}", TC_JSON)) == 2


def test_a_shared_block_counts_once_and_filters_without_cookies_all_count():
    block = TC.replace("filter protocol", "filter block 9 protocol")
    assert len(flows(f"# tc filter show dev p0 ingress\n{block}# tc filter show dev p1 ingress\n{block}")) == 2
    assert len(flows(re.sub("cookie .*", "", TC) * 2)) == 4


@pytest.mark.parametrize(
    ("above", "place", "layer"),
    [
        ("", "unknown", None),
        ("# ovs-appctl dpctl/dump-flows", "unknown", None),
        ("# ovs-appctl dpctl/dump-flows type=offloaded", "hardware", "tc"),
        ("$ sudo ovs-appctl dpctl/dump-flows --names type=non-offloaded | head", "software", None),
        ("ovs-dpctl dump-flows \\\n  type=ovs", "software", "ovs"),
        ("ovs-appctl\ndpctl/dump-flows type=offloaded", "hardware", "tc"),
        ("Here is `ovs-appctl dpctl/dump-flows type=offloaded`.\nOutput:", "hardware", "tc"),
        ("# ovs-appctl dpctl/dump-flows type=tc", "unknown", "tc"),
        ("# ovs-appctl dpctl/dump-flows type=ovs,offloaded", "unknown", None),
        ("# ovs-appctl dpctl/dump-flows type=offloaded\n# ovs-dpctl dump-flows", "unknown", None),
        ("# ovs-appctl dpctl/dump-flows type=offloaded\nroot@hv1:~# cat old", "unknown", None),
        ("# ovs-dpctl dump-flows type=ovs\n# ovs-dpctl dump-flows type=offloaded", "hardware", "tc"),
        ("ovs-dpctl dump-flows type=ovs\novs-dpctl dump-flows type=offloaded", "unknown", None),
        ("ovs-dpctl dump-flows type=ovs\novs-dpctl dump-flows type=offloaded | wc -l", "software", "ovs"),
        ("$ ovs-dpctl dump-flows type=ovs\n$ ovs-dpctl dump-flows type=tc | grep -c ip", "software", "ovs"),
        ("$ ovs-dpctl dump-flows type=ovs\n$ ovs-dpctl dump-flows type=tc > tc.txt", "software", "ovs"),
        ("ovs-appctl dpctl/dump-flows type=offloaded\nprints nothing. All flows:", "unknown", None),
    ],
)
def test_a_flow_without_a_marker_is_placed_only_by_its_command(above, place, layer):
    assert {(flow.place, flow.layer) for flow in flows(f"{above}\n{PLAIN}")} == {(place, layer)}


def test_a_marker_outranks_the_command_and_a_filter_ends_with_its_file():
    command = "# ovs-appctl dpctl/dump-flows -m type=offloaded\n"
    assert flows(command + DATAPATH) == flows(DATAPATH)
    assert [flow.place for flow in flows(command + PLAIN, PLAIN)] == ["hardware"] * 2 + ["unknown"] * 2


def test_a_cut_line_is_counted_and_spoils_no_other():
    first, *rest = (DATAPATH + PLAIN).splitlines(keepends=True)
    dump = read(first[:200] + "\n" + "".join(rest) + PLAIN[:60] + "\n" + PLAIN)
    assert (dump.skipped, combine([dump])) == (2, flows("".join(rest) + PLAIN))


def test_unknown_keys_and_actions_lose_nothing():
    (flow,) = flows(
        "quic(id=7),in_port(3),key99(00 01/ff ff), packets:1, bytes:2, used:never, dp:ovs, actions:warp(9),2"
    )
    assert (flow.in_port, flow.actions) == ("3", "warp(9),2")
    novel = TC.replace("  not_in_hw", "  novel_key 1 2 3 4 5\n  not_in_hw").replace("tunnel_key  set", "warp")
    assert [(flow.place, flow.packets) for flow in flows(novel)] == [("hardware", 90000), ("software", 700)]


def test_a_flow_that_a_log_line_quotes_is_not_counted():
    log = "2026-01-01T00:00:00.000Z|00007|dpif(handler1)|WARN|system@ovs-system: failed to put[create] "
    dump = read(mail_wrap(72)(log + PLAIN.splitlines()[0]) + DATAPATH)
    assert (combine([dump]), dump.skipped) == (flows(DATAPATH), 0)


def test_old_tc_and_other_classifiers():
    text = """
        filter parent ffff: protocol all pref 1 matchall chain 0 handle 0x1
          not_in_hw
        filter parent ffff: protocol 802.1Q pref 2 flower
        filter parent ffff: protocol 802.1Q pref 2 flower handle 0xa
          vlan_id 5
          vlan_ethtype arp
          in_hw
            action order 1:  vlan pop pipe
            action order 2: mirred (Egress Redirect to device eth2) stolen
            Sent 600 bytes 10 pkt (dropped 0, overlimits 0 requeues 0)
            cookie len 16 0123456789abcdef
        filter parent ffff: protocol ip pref 3 u32 chain 0 fh 800::800 order 2048 key ht 800 bkt 0 not_in_hw
            Sent 6000 bytes 100 pkt (dropped 0, overlimits 0 requeues 0)
        filter parent ffff: protocol ip pref 4 flower handle 0x1
          eth_type ipv4
    """
    old, unmarked = flows(text)
    assert (old.ufid, old.place, old.packets, old.software_packets) == (None, "hardware", 10, None)
    assert old.match == "recirc_id(0),eth_type(0x8100),vlan(vid=5),encap(eth_type(0x0806))"
    assert old.actions == "pop_vlan,eth2"
    assert unmarked.place == "unknown"


def test_json_that_iproute2_broke_or_somebody_cut():
    broken = TC_JSON.replace(
        '"kind":"tunnel_key"', ' pedit action pipe keys 1\n key #0  at ipv4+8: val 3f "kind":"tunnel_key"'
    )
    assert flows(broken) == flows(TC_JSON)
    assert [flow.place for flow in flows(TC_JSON[: TC_JSON.index('"src_ip"')])] == ["hardware", "software"]


def test_port_names_and_the_version_come_from_the_text():
    dump = read("ovs-vsctl (Open vSwitch) 2.17.9\n  port 2: pf0vf0\n  port 3: br0 (internal)\n" + PLAIN)
    flow = combine([dump])[0]
    assert (flow.in_port, flow.actions, common_version([dump])) == ("pf0vf0", "push_vlan(vid=5,pcp=0),br0", "2.17.9")
    assert common_version([dump, read("It works with OVS 3.1.")]) is None


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"x\n" * 600_000, "MiB"),
        (gzip.compress(bytes(3 << 20)), "MiB"),
        (gzip.compress(b"flows")[:-6], "damaged gzip"),
        (b"\n" * 2000, "lines"),
        (b"x" * 200_000, "line 1 is longer"),
        (b"in_port(1), packets:1, actions:" + b"clone(" * 101, "nest"),
        (b'[{"a":' * 101, "nest"),
    ],
    ids=["size", "bomb", "gzip", "lines", "line", "brackets", "json"],
)
def test_limits(monkeypatch, data, words):
    monkeypatch.setattr(limits, "MAX_BYTES", limits.MIB)
    monkeypatch.setattr(limits, "MAX_LINES", 1000)
    monkeypatch.setattr(limits, "MAX_LINE", 100_000)
    with pytest.raises(BadDump, match=words):
        read(data)


def survives(data):
    try:
        dump = read(data)
    except BadDump:
        return
    verdicts = diagnose(combine([dump]), None, dump.messages)
    json.dumps([*map(flow_json, verdicts), cause_lines(verdicts)])
    assert all(verdict.cause for verdict in verdicts if verdict.flow.place == "software")


SCRAPS = st.sampled_from([*'(){}[]",:=/\n 0-', "\u0663", "9" * 5000, "actions:", "ufid:", "filter ", "0x", "set("])


@pytest.mark.parametrize("name", SAMPLES)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 40), SCRAPS), max_size=12))
def test_damaged_text_never_crashes(name, edits):
    text = SAMPLES[name]
    for where, removed, inserted in edits:
        at = int(where * len(text))
        text = text[:at] + inserted + text[at + removed :]
    survives(text.encode())


@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\xff\xfe\0\0", b"ufid:", b'[{"']), st.binary())
def test_random_bytes_never_crash(start, rest):
    survives(start + rest)
