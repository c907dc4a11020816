"""Samples of real OVN 25.03 on the real driver, recorded under the traffic of tests/lab/test_ovn_alerts.py.

The host has stateful ACLs, SNAT and a load balancer, and carries long and short connections and pings. In the second
recording, 165 packets a second also pass a logged ACL.
"""

from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from agent.daemon.digest import software_packets
from offload_checks.analysis.acceptance import Policy
from offload_checks.analysis.assessment import assess
from offload_checks.analysis.summary import groups
from offload_checks.bundle.contents import read
from store.config.findings import AcceptConfig


@pytest.fixture(params=["small host", "busy host"])
def recorded(request):
    """A busy host's flows have outlines in place of their matches."""

    def samples(name):
        stored = read((Path(__file__).parent / f"data/ovn-{name}.tar.gz").read_bytes()).samples
        return [
            replace(sample, flows=[structs.replace(flow, match=flow.outline[0]) for flow in sample.flows])
            if request.param == "busy host"
            else sample
            for sample in (stored.before, stored.after)
        ]

    return samples


def alerting(report):
    """The packets a second that the alert rules see."""
    unexpected = sum(count for key, count in software_packets(report).items() if not key.expected)
    return (unexpected + report.packets.unaccounted) / report.seconds


def test_the_healthy_host_has_no_finding_and_is_far_from_an_alert(recorded):
    before, after = recorded("healthy")
    report = assess(before, after)
    assert not report.has_finding and not assess(None, after).has_finding
    assert report.packets.software / report.seconds > 150
    assert alerting(report) < 20
    assert report.connection_rate == pytest.approx(26, abs=3)


def test_the_logged_acl_is_the_only_finding_and_each_packet_counts_once(recorded):
    report = assess(*recorded("logged-acl"))
    causes = groups(report.verdicts)
    assert [(each.id, each.rate) for each in causes if not each.expected] == [
        ("controller-action", pytest.approx(165, abs=5))
    ]
    assert alerting(report) == pytest.approx(165, abs=5)
    assert sum(each.rate for each in causes) == pytest.approx(report.packets.software / report.seconds, rel=0.05)


@pytest.mark.parametrize(("port", "finding"), [("pf0vf0", False), ("pf0vf1", True)])
def test_it_is_accepted_on_the_port_where_its_packets_enter(recorded, port, finding):
    report = assess(*recorded("logged-acl"), Policy((AcceptConfig("controller-action", "audit", (port,)),)))
    assert (report.has_finding, alerting(report) > 100) == (finding, finding)
