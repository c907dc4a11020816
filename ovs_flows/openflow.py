"""OpenFlow, through ovs-ofctl."""

import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence

from ovs_flows.errors import OvsError, OvsUnavailable
from ovs_flows.rpc import START_HINT, run_directory

TIMEOUT = 20
_ANY_VERSION = "OpenFlow10,OpenFlow13,OpenFlow14,OpenFlow15"


def dump_flows(bridge: str) -> str:
    return _ofctl("dump-flows", bridge, "table=0")


def commit(bridge: str, lines: Sequence[str]) -> None:
    """Make all of the changes at one instant, or none."""
    _ofctl("bundle", bridge, "-", stdin="".join(f"{line}\n" for line in lines))


def add_tlv_map(bridge: str, mapping: str) -> None:
    """Give a Geneve option a `tun_metadata` field, on this bridge alone."""
    _ofctl("add-tlv-map", bridge, mapping)


def set_flood(bridge: str, port: int, flood: bool) -> None:
    # OpenFlow 1.1 dropped this flag.
    _ofctl("mod-port", bridge, str(port), "flood" if flood else "no-flood", version="OpenFlow10")


def stream(command: str, bridge: str, *arguments: str, timeout: float = TIMEOUT) -> Iterator[str]:
    """A dump, line by line. OVN can put a million rules in one bridge."""
    line = _command_line(command, bridge, arguments, _ANY_VERSION)
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            process = subprocess.Popen(
                line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, errors="replace"
            )
        except OSError as error:
            raise OvsUnavailable(f"running ovs-ofctl: {error.strerror}. {START_HINT}") from error
        deadline = threading.Timer(timeout, process.kill)
        deadline.daemon = True
        with process:
            deadline.start()
            try:
                yield from process.stdout or ()
                process.wait()
            finally:
                deadline.cancel()
                process.kill()
        if process.returncode < 0:
            raise OvsUnavailable(f"bridge {bridge} did not answer {command} in {timeout:.0f} s.")
        if process.returncode:
            errors.seek(0)
            raise OvsError(f"bridge {bridge} refused {command}: {' '.join(errors.read().split())}")


def _command_line(command: str, bridge: str, arguments: Sequence[str], version: str) -> list[str]:
    # Named by its socket, a bridge can't be taken for an option or a remote switch.
    target = f"unix:{run_directory() / f'{bridge}.mgmt'}"
    return ["ovs-ofctl", "-O", version, "--no-names", command, target, *arguments]


def _ofctl(command: str, bridge: str, *arguments: str, stdin: str = "", version: str = "OpenFlow14") -> str:
    line = _command_line(command, bridge, arguments, version)
    try:
        done = subprocess.run(line, input=stdin, capture_output=True, errors="replace", timeout=TIMEOUT, check=False)
    except OSError as error:
        raise OvsUnavailable(f"running ovs-ofctl: {error.strerror}. {START_HINT}") from error
    except subprocess.TimeoutExpired:
        raise OvsUnavailable(f"bridge {bridge} did not answer {command} in {TIMEOUT} s.") from None
    if done.returncode:
        raise OvsError(f"bridge {bridge} refused {command}: {' '.join(done.stderr.split())}")
    return done.stdout
