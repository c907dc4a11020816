"""bnxt, ice and a driver that inhw doesn't know, on values written from the kernel's source."""

import json

import pytest

from agent.cli import run
from offload_checks.causes.diagnosis import diagnose
from offload_checks.causes.table import CAUSES
from switchdev.drivers import driver_of
from switchdev.model import Nic
from tests.unit import doctor_hosts as make
from tests.unit.test_causes import FROM_TEXT, HEALTHY, proto, tc

OTHERS = ["bnxt_en", "ice", "acme"]
SCTP = proto(132, "sctp(dst=9)")


def host_with(driver):
    return make.nic(make.nic(HEALTHY, driver=driver), make.PF1, driver=driver).host


@pytest.mark.parametrize("driver", [*OTHERS, "mlx5_core", None])
def test_only_ice_refuses_a_mode_change_while_it_has_vfs(driver):
    assert driver_of(Nic("", driver=driver)).mode_change_needs_no_vfs == (driver == "ice")


@pytest.mark.parametrize("driver", OTHERS)
def test_no_refusal_of_mlx5s_is_certain_on_another_driver(driver):
    # The last port is one whose NIC is not known, such as a subfunction's representor.
    flows = [*(flow for flow, *_ in FROM_TEXT), tc(match=SCTP, in_port="pf0sf5")]

    def certain(name):
        causes = (verdict.cause for verdict in diagnose(flows, host_with(name)))
        return {
            each.id for each in causes if each and each.confidence == "certain" and CAUSES[each.id].section == "nic"
        }

    assert {"sctp-match", "mpls", "hairpin"} < certain("mlx5_core")
    assert certain(driver) <= {"port-off-eswitch", "internal-port", "unicast-flood"}


@pytest.mark.parametrize("driver", OTHERS)
def test_a_tap_is_a_certain_cause_on_any_driver_and_no_connectx_is_asked_for(driver):
    tap, meter = (each.cause for each in diagnose([tc("tap-payroll"), tc("meter(1),pf0vf1")], host_with(driver)))
    assert (tap.id, tap.confidence) == ("port-off-eswitch", "certain")
    assert "ConnectX" not in meter.evidence


@pytest.mark.parametrize(
    ("line", "confidence"),
    [("", "certain"), ("Error: mlx5_core: No room.", "certain"), ("Error: bnxt_en: No room.", "likely")],
)
def test_pasted_text_can_name_the_driver(tmp_path, capsys, line, confidence):
    flow = f"recirc_id(0),in_port(2),{SCTP}, packets:900, bytes:90000, used:0.1s, dp:tc, actions:3"
    (tmp_path / "paste").write_text(f"{flow}\n{line}\n")
    run(["explain", "--json", str(tmp_path / "paste")])
    [found] = json.loads(capsys.readouterr().out)["flows"]
    assert (found["cause"]["id"], found["cause"]["confidence"]) == ("sctp-match", confidence)
