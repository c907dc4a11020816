"""The lab keeps its own promises."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.labkit.host import CommandFailed

RUN = Path(__file__).with_name("run")


@pytest.mark.core
def test_run_relays_a_script_on_two_fresh_hosts(labs, tmp_path):
    labs.take_turn()
    (tmp_path / "script").write_text(
        """
        echo "$(whoami) $HOSTNAME $LAB_PF0 $LAB_PF1"
        echo to stderr >&2
        cat /sys/bus/pci/devices/{$LAB_PF0,$LAB_PF1}/sriov_numvfs
        devlink dev eswitch show pci/$LAB_PF0 | grep -o 'mode legacy'
        ovs-vsctl get Open_vSwitch . other_config
        inhw --help > /dev/null && echo inhw runs
        echo piped | on hv2 'cat; hostname; echo from hv2 >&2; exit 5'
        echo "status $?"
        on hv2 printf '%s\\n' 'two words'
        sleep 1000 &
        firmware fail PMTU; ip link set "$(uplink $LAB_PF0)" mtu 1600 2> /dev/null || echo refused
        exit 7
        """
    )
    command = [sys.executable, RUN, "--hosts", "2", "--timeout", "300", "script"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 7, result.stderr
    assert result.stdout.splitlines() == [
        "root hv1 0000:01:00.0 0000:01:00.1",
        *("0", "0", "mode legacy", "{}", "inhw runs"),
        *("piped", "hv2", "status 5", "two words", "refused"),
    ]
    assert [line for line in result.stderr.splitlines() if not line.startswith("lab: ")] == ["to stderr", "from hv2"]


def test_the_demo_shows_a_tunnel_in_hardware_and_a_flow_on_the_cpu(labs):
    labs.take_turn()
    command = [sys.executable, RUN, "--loop", "--timeout", "300", RUN.with_name("demo.sh")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "driver: mlx5_core" in result.stdout and "sample" in result.stdout
    assert [int(count) > 100 for count in re.findall(r"the tunnel: +(\d+) packets", result.stdout)] == [True, True]


@pytest.mark.core
def test_a_guest_has_no_way_out(pair):
    for host in pair:
        assert {link["ifname"] for link in host.json("ip -j link")} == {"lo", "p0", "p1"}
        assert host.json("ip -j route") == []


def test_a_guest_runs_on_both_of_its_cpus(pair):
    assert [host.sh("nproc").out for host in pair] == ["2\n", "2\n"]


def test_each_cable_joins_the_same_port_of_both_hosts(pair):
    for number, host in enumerate(pair, 1):
        host.sh(f"for p in 0 1; do ip address add 198.18.$p.{number}/24 dev p$p; ip link set p$p mtu 9000 up; done")
    hv1, hv2 = pair
    for port in (0, 1):
        hv1.until(f"ping -c1 -W2 -Mdo -s8972 198.18.{port}.2")

    hv1.link(0, up=False)
    hv2.until("ip link show p0 | grep NO-CARRIER")
    assert hv1.sh("ping -c1 -W1 198.18.0.2", check=False).rc != 0
    hv1.until("ping -c1 -W2 198.18.1.2")
    hv1.link(0, up=True)
    hv1.until("ping -c1 -W2 198.18.0.2")


def test_guest_functions_tell_hardware_packets_from_software_ones(pair):
    hv1 = pair[0]
    names = hv1.sh(
        """
        echo 2 > /sys/bus/pci/devices/$LAB_PF1/sriov_numvfs
        devlink dev eswitch set pci/$LAB_PF1 mode switchdev
        udevadm settle
        uplink $LAB_PF1
        ip link set p1 up
        skip=(skip_sw skip_hw)
        for vf in 0 1; do
            rep=$(rep $LAB_PF1 $vf | tee /dev/stderr)
            ip link set $rep up
            vf_netns $LAB_PF1 $vf n$vf 192.0.2.1$vf/24
            ip -n n$vf neighbour add 192.0.2.99 lladdr 02:00:00:00:00:99 dev nic
            tc qdisc add dev $rep ingress
            tc filter add dev $rep ingress protocol ip flower ${skip[vf]} ip_proto udp action drop
            send_udp n$vf 192.0.2.99 2$vf 100
        done 2>&1
        """
    ).out.split()
    assert names == ["p1", "pf1vf0", "pf1vf1"]
    hv1.until(
        'counts=$(for rep in pf1vf0 pf1vf1; do hw_packets $rep; sw_packets $rep; done | xargs); echo "$counts"\n'
        '[ "$counts" = "20 0 0 21" ]'
    )


def test_a_failing_or_stuck_script_fails_with_its_output(pair):
    with pytest.raises(CommandFailed, match=r"(?s)exit status 1.*stdout\n42\n"):
        pair[0].sh("echo $((6 * 7)); false | true; true")
    with pytest.raises(CommandFailed, match="still running"):
        pair[0].sh("sleep 1000", timeout=1)


def test_a_kernel_warning_is_noticed(labs, pair):
    pair[1].sh("echo '<4>WARNING: CPU: 0 PID: 1 staged by a test' > /dev/kmsg")
    with pytest.raises(pytest.fail.Exception, match=r"(?s)hv2: the kernel reported.*staged by a test"):
        for _ in range(100):
            labs.check_kernels()
            pair[1].sh("sleep 0.2")


def test_the_lean_kernel_comes_back_from_a_power_cut_with_its_disk_and_card(lean):
    lean.write("/root/kept", "text")
    lean.sh("touch /run/lost; sync")
    lean.power_cut()
    assert lean.read("/root/kept") == "text"
    assert lean.sh("test -e /run/lost", check=False).rc == 1
    assert "CONFIG_NET_TC_SKB_EXT=y" in lean.sh("zcat /proc/config.gz").out.splitlines()
    assert lean.sh("uplink $LAB_PF0; systemctl is-active ovs-vswitchd").out.split() == ["p0", "active"]
