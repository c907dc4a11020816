"""`inhw explain` on log lines and policers: alone, and weighed against a dump."""

import io
import json

import pytest

from agent.cli import run
from offload_checks.causes.messages import recognise
from offload_checks.causes.table import CAUSES

KERNEL = "[ 77.120345] mlx5_core 0000:5e:00.1"
COMMAND = f"{KERNEL}: mlx5_cmd_out_err:808:(pid 41): {{}} op_mod(0x0) failed, status {{}}, syndrome ({{}}), err(-22)\n"
ADD_RULE, BAD = "SET_FLOW_TABLE_ENTRY(0x936)", "bad parameter(0x3)"
OTHER_SWITCH = f"{KERNEL} p1: devices p1 {{}} not on same switch HW, can't offload forwarding\n"
NAMELESS = "netlink_extack: msg=mlx5_core: devices are not on same switch HW, can't offload forwarding\n"
TUNNEL = "tunnel(tun_id=0x9,src=10.9.0.2,dst=10.9.0.1,tp_dst=6081,flags(+key)),"


def ovs_log(text, module="dpif_netlink"):
    return f"2026-02-03T04:05:06.789Z|00042|{module}(handler7)|ERR|{text}\n"


def failed(port, error="Invalid argument"):
    return ovs_log(f"failed to offload flow: {error}: {port}")


def flow(port, actions, marker="offloaded:yes, dp:tc", match=""):
    counters = "packets:500, bytes:50000, used:0.1s"
    return (
        f"{match}recirc_id(0),in_port({port}),eth_type(0x0800),ipv4(frag=no), {counters}, {marker}, actions:{actions}\n"
    )


DECAP = flow("genev_sys_6081", "pf0vf3", match=TUNNEL)
LOCAL = flow("pf0vf2", "pf0vf3")


@pytest.fixture
def explain(monkeypatch, capsys):
    def explain(text, *options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        status = run(["explain", *options, "-"])
        out = capsys.readouterr().out
        return (status, json.loads(out)) if "--json" in options else (status, out)

    return explain


ALONE = [
    (failed("vx7", "No such file or directory"), "tc-add-failed", "qdisc"),
    (ovs_log("system@ovs-system: failed to put[create] (File exists) ufid:1", "dpif_offload"), "tc-add-failed", "NAK"),
    (ovs_log("Kernel flower acknowledgment does not match request!", "tc"), "flower-mismatch", "Upgrade Open vSwitch"),
    (ovs_log("tc flower compare failed mask compare:", "tc"), "flower-mismatch", "mismatch"),
    (f"{KERNEL} p1: Failed to offload ct entry, err: -95\n", "ct-entry-missing", "ct_label"),
    (f"{KERNEL} p1: Failed to offload ct entry, err: -12\n", "ct-entry-missing", "no room"),
    (f"{KERNEL} p1: Failed to offload ct entry, err: -122\n", "ct-entry-missing", "could not add"),
    (
        COMMAND.format("CREATE_LAG(0x840)", BAD, "0x1") + f"{KERNEL}: Failed to create LAG (-22)",
        "lag-inactive",
        "Unbind",
    ),
    ("Warning: mlx5_core: Can't activate LAG offload, TX type isn't supported.\n", "lag-inactive", "active-backup"),
    (
        f"{KERNEL}: Failed to deactivate VF LAG; driver restart required\nMake sure all VFs are unbound prior to it",
        "lag-inactive",
        "reload the driver",
    ),
    (COMMAND.format(ADD_RULE, BAD, "0xcdb051"), "tunnel-route", "internal port"),
    (COMMAND.format(ADD_RULE, BAD, "0x8708C3").replace(" status", "\n status"), "nic-action", "rewrites and drops"),
    (
        COMMAND.format("CREATE_FLOW_TABLE(0x930)", "bad resource state(0x9)", "0x98afbb"),
        "legacy-mode",
        "Remove the VFs",
    ),
    (COMMAND.format(ADD_RULE, BAD, "0xcdb0511"), "driver-refusal", "vendor"),
    (COMMAND.format(ADD_RULE, "limits exceeded(0x8)", "0x2"), "driver-refusal", "full"),
    ("Warning: mlx5_core: Zero tunnel attributes is not supported.\n", "driver-refusal", "source"),
    (f"{KERNEL}: mlx5_create_lag:701:(pid 9): Can't enable single FDB mode\n", "lag-inactive", "Unbind"),
    (f"{KERNEL}: mlx5_activate_lag:752:(pid 9): Failed to activate RoCE LAG\n", "lag-inactive", "legacy mode"),
    (f"{KERNEL}: tc ct offload init failed, failed to create ct nat table err: -12\n", "ct-unavailable", "firmware"),
    (f"{KERNEL}: Failed to update cached encapsulation flow, -22\n", "driver-refusal", "source"),
    (f'{{"PRIORITY":"4","MESSAGE":"{KERNEL} p1: Failed to offload ct entry, err: -28"}}', "ct-entry-missing", "room"),
    (COMMAND.format("ALLOC_FLOW_COUNTER(0x939)", "limits exceeded(0x8)", "0x3"), "driver-refusal", "full"),
    (ovs_log("tc: Using policy 'skip_hw'", "tc"), "tc-policy", "tc-policy"),
    ("hv3: Error: bnxt_en: No more filters.\n", "driver-refusal", "source"),
    ("Error: TC offload is disabled on net device.\n", "tc-offload-off", "ethtool"),
    (NAMELESS, "port-off-eswitch", "phys_switch_id"),
    ("mlx5_core: Offload not supported when conform action is not continue\n", "policer-ahead", "drop/continue"),
]


@pytest.mark.parametrize(("text", "cause", "advice"), ALONE, ids=[row[1] for row in ALONE])
def test_a_log_alone_gives_a_whole_answer(explain, text, cause, advice):
    status, report = explain(text, "--json")
    assert (status, report["status"], report["flows"], report["summary"]["flows"]["total"]) == (1, "finding", [], 0)
    assert [(each["id"], each["flows"], advice in each["fix"]) for each in report["causes"]] == [(cause, 0, True)]
    assert all(words in explain(text)[1] for words in (cause, advice, "dpctl/dump-flows -m"))


def test_lines_that_healthy_hosts_print_decide_nothing(explain):
    status, report = explain(failed("pf0vf2", "Operation not supported"), "--json")
    assert (status, report["status"], report["causes"]) == (0, "inconclusive", [])
    assert [message["weight"] for message in report["messages"]] == ["routine"]


@pytest.mark.parametrize(
    "line",
    [
        "mlx5_core: loading out-of-tree module taints kernel.",
        "ice: Intel(R) Ethernet Connection E800 Series Linux Driver",
        "[  3.5] ice: The DDP package was successfully loaded",
        COMMAND.format("CREATE_MKEY(0x200)", "limits exceeded(0x8)", "0x59c8a4"),
        f"{KERNEL}: lag map port 1:1 port 2:2",
    ],
)
def test_other_lines_of_a_driver_are_no_refusal(line):
    assert recognise(line) is None


def test_every_syndrome_and_case_has_its_fix():
    for name, entry in CAUSES.items():
        for code in entry.syndromes:
            assert recognise(COMMAND.format(ADD_RULE, BAD, code)).cause == name
        assert all(recognise(phrase).case in ("", *entry.fixes) for phrase in entry.messages), name


FILTERED = "# ovs-appctl dpctl/dump-flows -m type=offloaded\n"
WEIGHED = {
    "another card": (OTHER_SWITCH.format("pf0vf3") + DECAP, "harmless", "fine"),
    "another card, unnamed": (NAMELESS + DECAP + LOCAL, "harmless", "fine"),
    "a port in legacy mode": ("mlx5_core: Match on tunnel is not supported\n" + DECAP, "harmless", "fine"),
    "another output": (OTHER_SWITCH.format("vnet4") + DECAP, "open", "finding"),
    "no shared filter": (OTHER_SWITCH.format("pf0vf3") + LOCAL, "open", "finding"),
    "the dump hides refused flows": (NAMELESS + FILTERED + DECAP, "open", "finding"),
    "a command failed": ("Error: " + NAMELESS.partition("=")[2] + DECAP, "open", "finding"),
    "the firmware failed": (COMMAND.format(ADD_RULE, BAD, "0x5") + DECAP, "open", "finding"),
    "the port has recovered": (failed("pf0vf2") + LOCAL, "outdated", "inconclusive"),
    "the port has no flow": (failed("pf0vf9") + LOCAL, "open", "finding"),
    "its flow is there": (OTHER_SWITCH.format("eth7") + DECAP + flow("p0", "eth7", "dp:tc"), "explained", "finding"),
}


@pytest.mark.parametrize("name", WEIGHED)
def test_a_line_is_weighed_against_the_dump(explain, name):
    text, weight, status = WEIGHED[name]
    report = explain(text, "--json")[1]
    assert ([message["weight"] for message in report["messages"]], report["status"]) == ([weight], status)
    assert bool(report["causes"]) == (status == "finding")


def test_a_harmless_line_is_not_pinned_on_another_flow(explain):
    report = explain(OTHER_SWITCH.format("pf0vf3") + DECAP + flow("pf0vf2", "pf0vf4", "dp:tc"), "--json")[1]
    assert [cause["id"] for cause in report["causes"]] == ["unknown"]


@pytest.mark.parametrize(
    ("interface", "device", "same"),
    [
        ("ovn-hv2-0", "genev_sys_6081", True),
        ("ovn-hv2-0", "4", True),
        ("vxlan-0a090002", "vxlan_sys_4789", True),
        ("to-rack2", "gre_sys", True),
        ("vxlan-0a090002", "genev_sys_6081", False),
        ("ovn-k8s-mp0", "genev_sys_6081", False),
        ("br-ex", "genev_sys_6081", False),
        ("pf0vf7", "genev_sys_6081", False),
        ("enp3s0f0", "4", False),
    ],
)
def test_the_log_names_a_tunnels_interface_and_the_dump_its_device(explain, interface, device, same):
    report = explain(failed(interface) + flow(device, "pf0vf3", "dp:ovs", TUNNEL) + LOCAL, "--json")[1]
    assert report["flows"][0]["cause"]["id"] == ("tc-add-failed" if same else "unknown")


def policed(verdict, priority=1, more=""):
    return f"""# tc filter show dev pf0vf2 ingress
filter protocol all pref {priority} matchall chain 0
filter protocol all pref {priority} matchall chain 0 handle 0x1
  not_in_hw
\taction order 1:  police 0x2 rate 5Mbit burst 64Kb mtu 64Kb action {verdict} overhead 0b
\tref 1 bind 1
{more}
filter protocol ip pref 4 flower chain 0 handle 0x7
  eth_type ipv4
  in_hw in_hw_count 1
\taction order 1: mirred (Egress Redirect to device pf0vf3) stolen
"""


def policed_json(verdict):
    police = f'{{"order":1,"kind":"police","control_action":{{"type":"drop"}},"control_action":{{"type":"{verdict}"}}}}'
    return (
        f'[{{"protocol":"all","pref":1,"kind":"matchall","chain":0,"options":{{"handle":1,"actions":[{police}]}}}}]\n'
    )


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (policed("drop/pipe"), "pipe"),
        (policed("drop"), "pass"),
        (policed("reclassify/pipe", priority=3), "pipe"),
        (policed("drop/pipe").partition("filter protocol ip")[0], "pipe"),
        (policed_json("pipe"), "pipe"),
        (policed("drop/continue"), None),
        (policed("drop/pipe", priority=9), None),
        (policed("drop/pipe").replace("not_in_hw", "skip_sw in_hw"), None),
        (policed("drop/pipe").replace("protocol all", "protocol arp"), None),
        (policed("drop/pipe").replace("protocol all", "protocol ip"), "pipe"),
        (policed("drop/pipe", more="\taction order 2: gact action continue"), None),
        (policed("drop/pipe", more="\taction order 2: gact action goto chain 5"), None),
        (policed_json("continue") + LOCAL, None),
        (json.dumps(json.loads(policed_json("continue"))) + "\n" + LOCAL, None),
    ],
)
def test_a_policer_ahead_of_flower_must_let_packets_continue(explain, text, ending):
    status, report = explain(text, "--json")
    found = [(cause["id"], f"ends in `{ending}`" in cause["evidence"]) for cause in report["causes"]]
    assert (status, found) == ((1, [("policer-ahead", True)]) if ending else (0, []))
