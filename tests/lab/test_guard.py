"""`apply` and `reset` among other people's devices, addresses and routes, judged by `ip`; and `--confirm-within`.

Each test starts from the same config with nothing foreign on it.
"""

import collections
import os
import random

import pytest

from tests.lab.bringup_rig import Saboteur, configure, state
from tests.lab.foreign_rig import CLEAR, NAMESPACE, OWN_ADDRESSES, Stacker, foreign, harmed

SEED = int(os.environ.get("INHW_SEED", "1"))
ROUNDS = 30
CHOICES = {
    "bond": ["active-backup", "balance-xor", None],
    "address": [*OWN_ADDRESSES, None],
    "uplink_bridge": [None, "br-up"],
    "mtu": [None, 1600],
    "bridge": ["br0", "br1"],
    "vfs": [1, 2],
    "vlan": [None, 3000],
    "route": [None, "203.0.113.0/24"],
}
BASE = {key: values[0] for key, values in CHOICES.items()}
# The host's management network, and a container's, on inhw's bond.
STACK = f"""
    ip link add link bond0 name x100 up type vlan id 100
    ip address add 10.0.100.10/24 dev x100; ip address add 2001:db8::10/64 dev x100 nodad
    ip route add default via 10.0.100.1 protocol 99
    ip link add link x100 name xpod netns {NAMESPACE} type macvlan mode bridge
    ip -n {NAMESPACE} link set xpod up; ip -n {NAMESPACE} address add 10.0.100.11/24 dev xpod
    ip -n {NAMESPACE} route add default via 10.0.100.1 protocol 99
    ip address add 198.51.100.150/24 dev bond0
    ip -4 route add 10.1.0.0/16 via inet6 fe80::1 dev bond0 table 4000 protocol 99
    ip route add 10.2.0.0/16 protocol 99 nexthop via 10.0.100.1 nexthop via 198.51.100.9 weight 3
    wait_for 10 ip nexthop add id 7 via 10.0.100.2 dev x100 protocol 99; ip route add 10.3.0.0/16 nhid 7 protocol 99
"""
TIMER_GONE = "! systemctl list-units --plain --no-legend 'inhw-rollback-*' | grep ."
ASKED = "grep -s 'type yes' /root/err"


def config(**changes):
    chosen = BASE | changes
    uplink = f'address = "{chosen["address"]}/24"\n' if chosen["address"] else ""
    uplink += "".join(f"{key} = {chosen[key]!r}\n" for key in ("uplink_bridge", "mtu") if chosen[key])
    if chosen["address"] and chosen["vlan"]:
        uplink += f"vlan = {chosen['vlan']}\n"
    if chosen["address"] and chosen["route"]:
        router = chosen["address"].rpartition(".")[0] + ".254"
        uplink += f'route = [{{to = "{chosen["route"]}", via = "{router}"}}]\n'
    text = "".join(f'[[bridge]]\nname = "{name}"\n' for name in (chosen["bridge"], chosen["uplink_bridge"]) if name)
    text += '[[nic]]\ndevice = "PF1"\nvfs = 1\nbind_vfs = false\n'
    text += f'[[nic]]\ndevice = "PF0"\nvfs = {chosen["vfs"]}\nbind_vfs = false\nbridge = "{chosen["bridge"]}"\n'
    if chosen["bond"]:
        text += f'[[bond]]\nname = "bond0"\nmembers = ["PF0", "PF1"]\nmode = "{chosen["bond"]}"\n'
    return text + uplink


@pytest.fixture(scope="module")
def server(hv):
    hv.sh(f"ip netns add {NAMESPACE}; sysctl -w net.ipv4.conf.{{all,default}}.promote_secondaries=0")
    return Saboteur(hv)


@pytest.fixture
def inhw(hv, server):
    hv.sh(f"systemctl stop 'inhw-rollback-*'; rm -f /root/err; {CLEAR}")

    def run(command, **changes):
        configure(hv, config(**changes))
        report = server.run(command)
        return report["status"], report["output"]

    assert (first := run("apply"))[0] == 0, (first, hv.read("/root/saboteur.log"))
    return run


def refusals(hv, inhw, command, **changes):
    before = foreign(hv)
    status, output = inhw(command, **changes)
    assert output, hv.read("/root/saboteur.log")
    assert (status, output["steps"], foreign(hv)) == (1, [], before), output
    return [text.partition(", which")[0] for text in output["refusals"]]


@pytest.mark.core
def test_all_that_stands_on_a_bond_is_named_and_a_harmless_change_goes_ahead(hv, inhw):
    hv.sh(STACK)
    assert set(refusals(hv, inhw, "apply", bond="balance-xor")) == {
        "bond0 has x100 on top of it",
        "bond0 has address 198.51.100.150/24",
        "bond0 has route 10.1.0.0/16 via inet6 fe80::1 table 4000",
        "bond0 has route 10.2.0.0/16 via 10.0.100.1 via 198.51.100.9",
        "x100 has address 10.0.100.10/24",
        "x100 has address 2001:db8::10/64",
        "x100 has route default via 10.0.100.1",
        "x100 has route 10.2.0.0/16 via 10.0.100.1 via 198.51.100.9",
        "x100 has nexthop 7 via 10.0.100.2",
        "x100 has route 10.3.0.0/16 nhid 7",
        "x100 has xpod in network namespace blue on top of it",
        "xpod in network namespace blue has address 10.0.100.11/24",
        "xpod in network namespace blue has route default via 10.0.100.1",
    }
    before = foreign(hv)
    assert (inhw("plan --exit-code", bridge="br1")[0], inhw("apply", bridge="br1")[0], foreign(hv)) == (1, 0, before)
    assert inhw("plan --exit-code", bridge="br1")[0] == 0


def test_a_second_address_in_the_subnet_is_kept(hv, inhw):
    hv.sh("sysctl -w net.ipv4.conf.bond0.promote_secondaries=0; ip address add 198.51.100.150/24 dev bond0")
    assert refusals(hv, inhw, "apply", address="198.51.100.2") == ["bond0 has address 198.51.100.150/24"]
    before = foreign(hv)
    hv.sh("sysctl -w net.ipv4.conf.bond0.promote_secondaries=1")
    try:
        assert (inhw("apply", address="198.51.100.2")[0], foreign(hv)) == (0, before)
    finally:
        hv.sh(f"{CLEAR}\nsysctl -w net.ipv4.conf.bond0.promote_secondaries=0")


def test_reset_sees_a_vlan_in_a_namespace_without_a_name_and_a_route_that_names_no_device(hv, inhw):
    holder = hv.sh("""
        unshare --net sleep 100 > /dev/null 2>&1 &
        wait_for 10 grep -q sleep /proc/$!/comm
        ip link set br0 up; ip link add link br0 name x200 netns $! type vlan id 200
        sysctl -qw net.ipv4.nexthop_compat_mode=0
        ip nexthop add id 1 via fe80::1 dev br0 protocol 99; ip nexthop add id 2 group 1 protocol 99
        ip route add 10.4.0.0/16 nhid 2 protocol 99
        echo $!
    """).out.strip()
    try:
        assert set(refusals(hv, inhw, "reset")) == {
            f"br0 has x200 in network namespace of sleep (process {holder}) on top of it",
            "br0 has nexthop 1 via fe80::1",
            "br0 has nexthop 2 group 1",
            "br0 has route 10.4.0.0/16 nhid 2",
        }
    finally:
        hv.sh(f"sysctl -w net.ipv4.nexthop_compat_mode=1; nsenter -n -t {holder} ip link del x200; kill {holder}")


def test_an_unconfirmed_change_is_rolled_back_though_its_whole_session_is_killed(hv, inhw):
    hv.sh(STACK)
    before = state(hv), foreign(hv)
    configure(hv, config(uplink_bridge="br-up"))
    hv.sh(f"""
        systemd-run --collect --unit=session -p StandardError=file:/root/err inhw apply --force --confirm-within 5
        wait_for 60 {ASKED} || {{ cat /root/err; journalctl -t inhw-rollback; exit 1; }}
        systemctl kill -s KILL session; ovs-vsctl port-to-br bond0
    """)
    hv.until(TIMER_GONE, timeout=90)
    assert (state(hv), foreign(hv)) == before, hv.sh("journalctl -t inhw-rollback").out
    assert "ingress" not in hv.sh("tc qdisc show dev bond0").out
    status, output = inhw("confirm")
    assert (status, output["confirmed"], output["not_restored"]) == (1, False, []), output


def test_a_rollback_makes_others_devices_again_even_if_its_timer_was_killed(hv, inhw):
    hv.sh(STACK)
    before = state(hv), foreign(hv)
    configure(hv, config(bond="balance-xor"))
    result = hv.sh(
        f"""
        inhw apply --force --confirm-within 5 2> /root/err &
        wait_for 60 {ASKED}; ip link show x100 && exit 9
        systemctl kill -s KILL 'inhw-rollback-*'
        wait $!
        """,
        check=False,
    )
    told = hv.sh("cat /root/err; journalctl -t inhw-rollback").out
    assert (result.rc, state(hv)) == (1, before[0]), told
    assert foreign(hv) == before[1], told
    assert "inhw: rolled back: the host is as it was." in told


def test_a_command_that_is_killed_among_its_steps_is_rolled_back(hv, inhw, server):
    before = state(hv)
    configure(hv, config(address="192.0.2.1"))
    assert "address" in server.run("apply --confirm-within 600", kill_unless=[])["hit"]
    hv.until(TIMER_GONE, timeout=60)
    assert state(hv) == before, hv.sh("journalctl -t inhw-rollback").out


def test_a_change_is_confirmed_from_another_login_after_a_hangup(hv, inhw):
    configure(hv, config(mtu=1600))
    hv.sh(f"""
        script -qfc 'inhw apply --confirm-within 600' /root/err < <(sleep 100) > /dev/null 2>&1 &
        wait_for 40 {ASKED}; kill -KILL $!
    """)
    assert (inhw("reset")[0], inhw("confirm")[0]) == (1, 0)
    hv.until(TIMER_GONE)
    hv.sh("ip link show bond0 | grep 'mtu 1600'")


def test_a_change_is_confirmed_at_the_prompt(hv, inhw):
    configure(hv, config(mtu=1600))
    hv.sh(f"(wait_for 40 {ASKED} >&2; echo yes) | script -qefc 'inhw apply --confirm-within 30' /root/err")
    hv.until(TIMER_GONE)
    hv.sh("ip link show bond0 | grep 'mtu 1600'")


def test_the_service_neither_undoes_nor_keeps_a_change_that_waits(hv, inhw):
    hv.write("/root/new.toml", config(bridge="br1").replace("PF0", hv.pf0).replace("PF1", hv.pf1))
    before = state(hv)
    try:
        hv.sh(f"""
            systemctl start --no-block inhw
            inhw apply --config /root/new.toml --confirm-within 600 > /dev/null 2> /root/err &
            wait_for 60 {ASKED}; systemctl start inhw
            ip link set pf0vf0 down
        """)
        # It has seen a link that both configs want up, and that it would raise at any other time.
        hv.until("curl -s 127.0.0.1:9947/metrics | grep '^inhw_drift_info.*pf0vf0' | grep link-up | grep pending")
        assert hv.sh("ovs-vsctl list-br; ip -br link show dev pf0vf0 up").out.split() == ["br1"]
        hv.sh("systemctl stop 'inhw-rollback-*'")
        hv.until("journalctl -u inhw | grep 'repaired: pf0vf0: set the link up'")
        assert state(hv) == before
        # From inside its sandbox, it also sees what stands on a port in another namespace.
        hv.sh(f"ip link add link pf0vf0 name x7 netns {NAMESPACE} type vlan id 7; ovs-vsctl del-port pf0vf0")
        hv.until("curl -s 127.0.0.1:9947/metrics | grep '^inhw_drift_info.*pf0vf0' | grep not-ours")
        assert hv.sh("ovs-vsctl list-ports br0").out == ""
    finally:
        hv.sh("systemctl stop inhw")


def test_a_port_with_a_lower_mtu_does_not_shrink_a_vlan_on_the_bridge(hv, inhw):
    assert inhw("apply", uplink_bridge="br-up", mtu=1600)[0] == 0
    hv.sh("ip link add link br-up name x200 mtu 1600 type vlan id 200")
    assert refusals(hv, inhw, "apply", uplink_bridge="br-up") == ["x200 has MTU 1600"]
    assert inhw("apply --force", uplink_bridge="br-up")[0] == 0
    hv.until("ip link show x200 | grep 'mtu 1500'", timeout=10)


def test_apply_brings_the_host_back_after_the_database_is_lost(hv, inhw):
    assert inhw("apply", uplink_bridge="br-up")[0] == 0
    hv.sh("ip link set br0 down")  # as a new one is, since the config gives it no address
    before = state(hv)
    hv.sh("""
        systemctl stop openvswitch-switch ovs-vswitchd ovsdb-server
        rm /var/lib/openvswitch/conf.db
        systemctl start openvswitch-switch
        ip link add link br-up name x200 type vlan id 200
    """)
    assert refusals(hv, inhw, "apply", uplink_bridge="br-up") == ["br-up has x200 on top of it"]
    hv.sh("ip link del x200")
    status, output = inhw("apply", uplink_bridge="br-up")
    assert (status, set(state(hv)) ^ set(before)) == (0, set()), output


def test_the_configs_own_vlan_and_route_are_not_foreign_but_what_is_on_them_is(hv, inhw):
    own = {"vlan": 3000, "route": "203.0.113.0/24"}
    assert inhw("apply", **own)[0] == 0
    hv.sh(f"ip link add link bond0.3000 name xpod netns {NAMESPACE} type macvlan")
    assert refusals(hv, inhw, "apply", bond=None, **own) == [
        "bond0.3000 has xpod in network namespace blue on top of it"
    ]
    hv.sh(CLEAR)
    # The second change also makes a bond of an uplink that is on a bridge.
    for bond in (None, "balance-xor"):
        status, output = inhw("apply", bond=bond, uplink_bridge="br-up", **own)
        assert status == 0, output
    hv.sh("ip route show 203.0.113.0/24 | grep vlan3000; ovs-vsctl port-to-br bond0; ip link show p0 | grep bond0")


def test_random_changes_among_random_foreign_things_are_refused_or_harmless(hv, inhw):
    """INHW_SEED chooses another run."""
    chance, applied, verdicts, faults = random.Random(SEED), dict(BASE), collections.Counter(), []
    stacker = Stacker(chance)
    for _ in range(ROUNDS):
        devices = hv.sh(f"{CLEAR}\nls /sys/class/net").out.split()
        devices = [name for name in devices if name.startswith(("p0", "p1", "pf0", "bond0", "br", "vlan"))]
        script = "".join(stacker.script(chance.choice(devices)) for _ in range(chance.randint(1, 2)))
        hv.sh(script)
        before = foreign(hv)
        wanted = applied | {
            key: chance.choice([value for value in CHOICES[key] if value != applied[key]])
            for key in chance.sample(sorted(CHOICES), chance.randint(1, 2))
        }
        command = "reset" if chance.random() < 0.15 else "apply"
        _, output = inhw(command, **wanted)
        assert output, hv.read("/root/saboteur.log")
        verdict = "refused" if output["refusals"] else "failed" if output["error"] else "done"
        verdicts[verdict, bool(before)] += 1
        print(f"{applied} -> {command} {wanted}\n{script}{verdict}: {output['refusals'] or output['error']}\n")
        if (lost := harmed(before, foreign(hv))) or verdict == "failed" or (verdict == "refused" and not before):
            faults.append((applied, command, wanted, script, lost, output["refusals"], output["error"]))
        if verdict == "done" and command == "apply":
            applied = wanted
    assert faults == []
    assert min(verdicts["refused", True], verdicts["done", True]) >= ROUNDS // 6, verdicts
