"""`inhw bundle --redact` on a host with a marked name or address in each source, and the card's own state."""

import gzip
import json
import re

import pytest

from tests.lab.doctor_rig import doctor, explain, fetch, findings
from tests.lab.test_doctor import members, verdicts

CONFIG = """
# Racked by canarycomment.
[[bridge]]
name = "canarybr"

[[nic]]
device = "{pf}"
vfs = 2
bridge = "canarybr"
address = "198.51.100.1/24"
mtu = 1550

[metrics]
listen = "canarylisten.example:9947"
"""
PLANT = r"""
echo 1 | tee /proc/sys/net/ipv6/conf/{default,all}/disable_ipv6
inhw apply
hostname canaryhost.canarydomain.example
vf_netns $LAB_PF0 0 canaryns 10.71.1.1/24
mkdir -p /etc/iproute2/rt_{tables,protos}.d
echo '77 canarytable' > /etc/iproute2/rt_tables.d/c.conf
echo '77 canaryproto' > /etc/iproute2/rt_protos.d/c.conf
echo '77 canarygroup' >> /etc/iproute2/group
echo '77 canaryrealm' >> /etc/iproute2/rt_realms
ip -batch - <<END
link set p0 alias canaryalias
address add 203.0.113.99/24 dev p0 label p0:canarylabel
route add 203.0.114.0/24 via 203.0.113.1 table 77 proto 77 realm 77
neighbour add 203.0.113.1 dev p0 lladdr 52:54:00:77:88:99
link add canaryveth group 77 up type veth peer name canarypeer netns canaryns
link property add dev canaryveth altname canaryalt
link add canarygre type gre local 203.0.113.99 remote 203.0.113.1
link add canarygre6 type ip6gre local 2001:db8:5151::1 remote 2001:db8:5151::2
link add canarygone type dummy
link add canary,(odd up type dummy
END
ip link add "$(printf 'canary\xff')" type dummy
echo 0 > /proc/sys/net/ipv6/conf/canarygre6/disable_ipv6
ip address add 2001:db8:5151::77/64 dev canarygre6
ovs-vsctl set Open_vSwitch . other_config:max-idle=600000 other_config:min-revalidate-pps=0 \
        other_config:ovn-chassis-idx-canarychassis='""' external_ids:ovn-encap-ip-canarychassis=198.51.100.1 \
        external_ids:system-id=canarychassis external_ids:rundir=/run/canarydir external_ids:canarykey=1 \
    -- set Bridge canarybr external_ids:ct-zone-canaryspace_canarypod=5 \
    -- set Interface pf0vf1 external_ids:vm-name=canaryvm external_ids:iface-id=canaryspace_canarypod \
    -- add-port canarybr canaryveth -- add-port canarybr canarygone -- add-port canarybr canarymissing \
    -- add-port canarybr canarytyped -- set Interface canarytyped type=canarytype \
    -- add-port canarybr geneve-cb007101 external_ids:ovn-chassis-id=canaryremote@203.0.113.1 \
    -- set Interface geneve-cb007101 type=geneve options:remote_ip=203.0.113.1 options:key=flow \
        options:remote_name=canaryremote 2> /dev/null
ovs-vsctl del-port canarygone
ip link del canarygone
ovs-ofctl replace-flows canarybr - <<END
udp,nw_dst=10.71.1.2,actions=output:pf0vf1
udp,nw_dst=10.71.1.3,actions=mod_nw_src:203.0.113.99,mod_dl_dst:52:54:00:77:88:99,output:canaryveth
udp,nw_dst=10.71.1.4,actions=ct(commit,exec(set_field:0x525400778899->ct_label)),set_field:0xcb007163->pkt_mark,output:pf0vf1
END
tc qdisc add dev canary,\(odd ingress
tc filter add dev pf0vf1 ingress pref 61 protocol ip u32 match ip dst 203.0.113.99/32 action drop cookie cb007163
tc filter add dev pf0vf1 ingress pref 62 protocol ip basic match 'cmp(u32 at 16 layer network eq 172425571)' \
    action simple sdata canarydata
echo 'mlx5_core: canarykmsg reached 203.0.113.99' > /dev/kmsg
for host in 2 3 4; do
    ip -n canaryns neighbour add 10.71.1.$host dev nic lladdr 52:54:00:77:88:99
    send_udp canaryns 10.71.1.$host 20
done
"""
# 172425571 is 10.71.1.99. Each mark must be in the plain bundle, or its absence later would prove nothing.
NAMES = (
    "comment br listen host domain ns table proto group realm alias label veth alt gre gone chassis dir key space pod "
    "vm missing type remote data kmsg"
)
MARKS = (
    *(f"canary{name}" for name in NAMES.split()),
    *("canary,(odd", "canary\\xff", "203.0.113.", "203.0.114.", "198.51.100.", "10.71.1.", "2001:db8:5151"),
    *("cb007163", "cb007101", "cb:00:71:63", "172425571", "77:88:99", "525400778899"),
)
# The lab has no mstflint, and its card has no stored settings. This mock prints a constructed table.
MSTCONFIG = """#!/bin/sh
echo "$*" >> /root/mstconfig.calls
cat <<END
Configurations:                              Default         Current         Next Boot
*        NUM_OF_VFS                          0               8               1
*        SRIOV_EN                            False(0)        True(1)         True(1)
END
"""


@pytest.fixture(scope="module")
def planted(hv):
    hv.sh("mkdir -p /etc/inhw")
    hv.write("/etc/inhw/config.toml", CONFIG.format(pf=hv.pf0))
    hv.write("/usr/local/bin/mstconfig", MSTCONFIG)
    hv.sh(f"chmod +x /usr/local/bin/mstconfig\n{PLANT}", timeout=300)
    return hv


@pytest.fixture(scope="module")
def plain(planted):
    planted.sh("inhw bundle -o /root/plain.tar.gz")
    return fetch(planted, "/root/plain.tar.gz")


@pytest.fixture(scope="module")
def redacted(planted):
    result = planted.sh("inhw bundle --json --redact -o /root/redacted.tar.gz")
    assert "canary" not in result.out + result.err
    return fetch(planted, "/root/redacted.tar.gz")


def test_no_mark_is_left(plain, redacted):
    before = gzip.decompress(plain).decode()
    assert [mark for mark in MARKS if mark not in before] == []
    anywhere = re.compile(rf".{{0,60}}(?:{'|'.join(map(re.escape, ('canary', *MARKS)))}).{{0,40}}", re.I)
    assert anywhere.findall(gzip.decompress(redacted).decode()) == []


def test_the_causes_and_findings_are_the_same(plain, redacted):
    one, other = explain(plain), explain(redacted)
    assert verdicts(other) == verdicts(one)
    assert len(set(verdicts(one).values())) == 3
    assert [each["id"] for each in other["doctor"]["findings"]] == [each["id"] for each in one["doctor"]["findings"]]


def test_what_the_tools_print_on_every_host_is_kept(plain, redacted):
    before, after = members(plain), members(redacted)
    for name in (
        "devlink.txt",
        "ethtool.txt",
        "firmware.txt",
        "ovs/datapath.txt",
        "ovs/dump-flows.txt",
        "tc/qdiscs.txt",
    ):
        old, new = (set(re.findall(r"\b[A-Za-z_]{3,}\b", texts[name])) for texts in (before, after))
        assert {word for word in old - new if not re.fullmatch("canary.*|odd|[a-f]+", word)} == set(), name


def test_doctor_counts_ovns_geneve_option_and_only_queries_the_firmware(planted):
    report = doctor(planted, 1)
    evidence = {finding["id"]: finding["evidence"] for finding in report["findings"]}
    assert {("mtu-headroom", "p0"), ("firmware-change-pending", planted.pf0)} < findings(report)
    assert "adds 58 bytes" in evidence["mtu-headroom"]
    assert evidence["firmware-change-pending"].endswith("it has 2 VFs, and the next boot allows 1")
    calls = set(planted.sh("cat /root/mstconfig.calls").out.splitlines())
    assert calls == {f"-e -d {pf} query" for pf in (planted.pf0, planted.pf1)}


def test_the_health_reporters_are_those_that_devlink_lists(planted, plain, redacted):
    cards, kept = (json.loads(members(each)["samples.json"])["after"]["host"]["cards"] for each in (plain, redacted))
    ours = {(each["device"], each["name"], each["failed"]) for card in cards.values() for each in card["reporters"]}
    listed = planted.json("devlink -j health show")["health"]
    vfs = planted.sh("readlink /sys/bus/pci/devices/$LAB_PF0/virtfn*").out.replace("../", "").split()
    theirs = {
        (device, each["reporter"], each["state"] == "error")
        for device, reporters in listed.items()
        for each in reporters
        if not any(vf in device for vf in vfs)
    }
    assert ours == theirs
    # The second port is in legacy mode, where the driver has reporters for its queues too.
    assert {"fw", "fw_fatal", "tx", "rx"} <= {each["name"] for each in cards[planted.pf1]["reporters"]}
    assert kept == cards
