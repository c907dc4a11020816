"""A healthy OVN host pages nobody, and a fallback on it does. Prometheus runs the shipped rules.

An alert takes minutes, so the tests run in order on traffic that goes on from one to the next.
"""

import contextlib
import json
from collections import defaultdict

import pytest

from tests.lab import ovn_rig, service_rig
from tests.lab.ovn_rig import OUTSIDE, VIP, B, C

pytestmark = pytest.mark.lean_kernel

# This card encapsulates only for an address on the uplink itself.
CONFIG = ovn_rig.CONFIG.replace("vfs = 4", "vfs = 5").replace('uplink_bridge = "br-ex"\n', "")
EXPECTED = 'sum(instance_cause:inhw_software_packets:rate{expected="true"})'
UNEXPECTED = 'sum(instance_cause:inhw_software_packets:rate{expected="false"})'
# The other port of the card is cabled to the uplink, and stands for a second host.
TUNNEL = """
    ovs-vsctl add-br br-vx -- add-port br-vx pf0vf4 -- set Interface pf0vf4 external_ids:vm-uuid=vm-e \\
        -- add-port br-vx vx -- set Interface vx type=vxlan options:remote_ip=198.51.100.2 options:key=7
    ovs-ofctl add-flow br-vx 'in_port=vx,actions=load:1->NXM_NX_PKT_MARK[],output:pf0vf4'
    ovs-ofctl add-flow br-vx in_port=pf0vf4,actions=output:vx
    vf_netns $LAB_PF0 4 e 192.0.2.1/24
    ip netns add far
    ip link set p1 netns far
    printf '%s\\n' 'address add 198.51.100.2/24 dev p1' 'link set p1 up' \\
        'link add vx type vxlan id 7 remote 198.51.100.1 dstport 4789' 'address add 192.0.2.2/24 dev vx' \\
        'link set vx up' | ip -n far -batch -
    wait_for 60 ip netns exec e ping -c1 -W1 192.0.2.2
"""


class Service(service_rig.Rig):
    def __init__(self, hv):
        self.hv = hv

    def start_prometheus(self):
        """Debian's unit needs user namespaces, which the lean kernel lacks."""
        config = f"{service_rig.MONITORING}/prometheus.example.yml"
        script = f"prometheus --config.file={config} --storage.tsdb.path=/tmp/series &> /tmp/prometheus.log & echo $!"
        self.prometheus = self.hv.sh(script).out.strip()


@pytest.fixture(scope="module")
def service(labs):
    with labs.start(kernel="lean", loop=True) as (host,):
        yield Service(host)


@pytest.fixture(scope="module")
def ovn(service):
    rig = ovn_rig.Rig(service.hv, CONFIG)
    # Without it, replies to SNAT are looked up in their zone twice, and really do leave the NIC.
    rig.nbctl("set Logical_Router r1 options:ct-commit-all=true")
    service.hv.sh("systemctl start inhw")
    service.start_prometheus()
    return rig


def settled(ovn, wanted):
    """A starved guest gets a few tries."""
    for _ in range(3):
        report = ovn.inhw("check --interval 3")
        print(json.dumps({key: report[key] for key in ("summary", "findings", "causes", "ports")}))
        if wanted(report):
            break
        print(json.dumps(report["flows"]))
    return report


def faults(report):
    rates = defaultdict(float)
    for cause in report["causes"]:
        if not cause["expected"]:
            rates[cause["id"]] += cause["software_rate"]
    return rates


def on_the_cpu(report):
    return sum(port["packets"]["software"] for port in report["ports"]) / report["seconds"]


class TestWhileConnectionsComeAndGo:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def workload(cls, ovn, service):
        with contextlib.ExitStack() as stack:
            stack.enter_context(ovn.traffic(5, f"tcp@{B}", f"udp@{B}", f"tcp@{C}", f"tcp@{OUTSIDE}", f"tcp@{VIP}"))
            stack.enter_context(ovn.traffic(26, f"new@{B}"))
            stack.enter_context(ovn.traffic(2, f"new@{VIP}", f"new@{OUTSIDE}"))
            stack.enter_context(service.running(*(f"ip netns exec a ping {to}" for to in (B, OUTSIDE, "10.0.1.1"))))
            yield

    def test_no_alert_is_even_pending(self, service):
        service.wait_for_query(f"count_over_time(({EXPECTED} > 100)[45s:15s]) >= 3")
        print(service.query(f"max_over_time({UNEXPECTED}[10m:5s])"), service.log())
        assert service.query("count_over_time(ALERTS[10m])") == []

    def test_check_finds_nothing_and_gives_the_connection_rate(self, ovn, service):
        opened = "ip netns exec a awk '/^Tcp: [0-9]/ {print $6}' /proc/net/snmp; cut -d' ' -f1 /proc/uptime"
        first = list(map(float, service.hv.sh(opened).out.split()))
        report = ovn.inhw("check --interval 4")
        last = list(map(float, service.hv.sh(opened).out.split()))
        print(json.dumps(report))
        assert (report["status"], faults(report)) == ("fine", {})
        assert {"ct-handshake", "ct-protocol"} <= {cause["id"] for cause in report["causes"]}
        by_the_guest = (last[0] - first[0]) / (last[1] - first[1])
        assert report["summary"]["connection_rate"] == pytest.approx(by_the_guest, rel=0.35)
        assert sum(each["software_rate"] for each in report["causes"]) == pytest.approx(on_the_cpu(report), rel=0.25)

    def test_a_logged_acl_fires_with_its_cause_until_the_config_accepts_it(self, ovn, service):
        ovn.nbctl("meter-add logs drop 1 pktps\nset ACL dns53 log=true meter=logs")
        with service.running(f"send_udp a {B}:53 10000000 160"):
            [alert] = service.wait_for_query('ALERTS{alertname="InhwSoftwareTrafficHigh", alertstate="firing"}', 130)
            cause = alert["metric"]["cause"]
            assert cause == "controller-action"
            report = settled(ovn, lambda report: faults(report).get(cause, 0) > 100)
            assert faults(report)[cause] == pytest.approx(165, rel=0.3)

            accept = f'[[accept]]\ncause = "{cause}"\nports = ["pf0vf0"]\nreason = "audit"\n'
            assert service.reload(CONFIG + accept).startswith("reloaded")
            report = settled(ovn, lambda report: report["status"] == "fine")
            assert (report["status"], faults(report)) == ("fine", {})
            service.wait_for_query(f"absent(ALERTS) and on () {EXPECTED} > 100", 60)


def test_a_filter_that_is_not_ovss_is_a_finding_above_the_floor(ovn, service):
    service.hv.sh(f"kill {service.prometheus}; systemctl stop inhw")
    redirect = "priority 1 protocol all flower skip_hw action mirred egress redirect dev pf0vf1"
    script = f"ovs-appctl revalidator/purge; tc filter add dev pf0vf2 ingress {redirect}"
    with (
        service.changed(script, "tc filter del dev pf0vf2 ingress priority 1"),
        service.running("send_udp c 10.0.2.255 10000000 20"),
    ):
        report = settled(ovn, lambda report: report["findings"])
        assert [(each["id"], each["subject"]) for each in report["findings"]] == [("unattributed-software", "pf0vf2")]
        assert ovn.inhw("check --floor 100")["status"] == "fine"


def test_decapsulation_in_software_shows_on_the_host_and_the_vm(ovn, service):
    service.hv.sh(TUNNEL, timeout=200)
    with service.running("send_udp e 192.0.2.2 10000000 100", "send_udp far 192.0.2.1 10000000 100"):
        service.hv.until("(( $(hw_packets pf0vf4) > 100 ))")
        report = settled(ovn, lambda report: abs(report["summary"]["offload_ratio"] - 0.5) < 0.08)
    [vm] = [each for each in report["vms"] if each["vm"] == "vm-e"]
    ratios = (
        report["summary"]["offload_ratio"],
        vm["ratio"],
        *(vm[way]["offload_ratio"] for way in ("sent", "received")),
    )
    assert ratios == pytest.approx((0.5, 0.5, 1, 0), abs=0.08)
