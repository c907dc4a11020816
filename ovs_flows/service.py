"""The running ovs-vswitchd: whether it offloads, waiting for it, and restarting it."""

import contextlib
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence

from ovs_flows import appctl
from ovs_flows.errors import OvsError
from ovs_flows.upcalls import DUMP_MILLISECONDS, TC_FLOWS

UNITS = ("openvswitch-switch.service", "openvswitch.service")  # Debian's and Red Hat's
RESTART_SECONDS = 300
START_SECONDS = 60
REVALIDATOR_REST = 0.5  # between rounds. A change of the rules cuts it short.


def is_offloading() -> bool:
    """True from when offload was first turned on until the next restart, whatever the database says by now.

    Before 2.15, and from 3.7 while no flow is offloaded, the daemon doesn't tell, and this is False.
    """
    return TC_FLOWS.search(appctl.call("upcall/show")) is not None


def purge_flows() -> None:
    """Drop the datapath's cached flows. The next packet of each sets it up again."""
    appctl.call("revalidator/purge", timeout=60)


def wait_for_revalidation() -> None:
    """Return when the datapath's flows follow the OpenFlow rules as they are now."""
    # The first round may have begun before the rules changed.
    for _ in range(2):
        rounds_ms = DUMP_MILLISECONDS.findall(appctl.call("upcall/show"))
        if len(rounds_ms) == 1:
            appctl.call("revalidator/wait")
        else:  # OVS refuses that command when it has two datapaths, as with a userspace bridge
            time.sleep(REVALIDATOR_REST + max(map(int, rounds_ms), default=0) / 1000)


def restart_command(configured: Sequence[str]) -> Sequence[str]:
    """Raises if there is none that could be run."""
    if configured and not shutil.which(configured[0]):
        raise OvsError(
            f"Open vSwitch needs a restart, but [ovs] restart_command names no program: {configured[0]!r}. "
            'Write it as a list, such as ["podman", "restart", "ovs"].'
        )
    if configured:
        return configured
    for unit in UNITS if shutil.which("systemctl") else ():
        if _run(("systemctl", "is-active", unit)).returncode == 0:
            # The packaged units' reload is a restart that saves and restores the OpenFlow tables.
            return "systemctl", "reload-or-restart", unit
    raise OvsError(
        f"Open vSwitch needs a restart, but systemd runs neither {' nor '.join(UNITS)}. "
        "Give the config an [ovs] restart_command, and apply it."
    )


def restart(configured: Sequence[str]) -> None:
    before, command = appctl.vswitchd_process(), restart_command(configured)
    done = _run(command)
    with contextlib.suppress(OvsError):  # the first failure says more
        if done.returncode and not configured and appctl.vswitchd_process() == before:
            # Debian 11 lacks the script that its unit reloads with. The daemon's own unit keeps the tables too.
            done = _run(command := ("systemctl", "reload", "ovs-vswitchd.service"))
    if done.returncode:
        raise OvsError(f"restarting Open vSwitch with `{shlex.join(command)}` failed: {' '.join(done.stderr.split())}")
    # A container engine returns before the daemon listens, and it knows this command only once it has its database.
    deadline = time.monotonic() + START_SECONDS
    while configured and time.monotonic() < deadline:
        with contextlib.suppress(OvsError):
            if appctl.vswitchd_process() != before:
                appctl.call("upcall/show")
                return
        time.sleep(0.2)


def _run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=RESTART_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OvsError(f"Open vSwitch needs a restart, but `{shlex.join(command)}` failed: {error}") from error
