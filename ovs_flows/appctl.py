"""ovs-vswitchd's control socket: what `ovs-appctl` talks to."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from light import regex
from ovs_flows.errors import OvsUnavailable
from ovs_flows.rpc import START_HINT, Connection, run_directory, unavailable

DAEMON = "ovs-vswitchd"
_SOCKET = regex(rf"{DAEMON}\.(\d+)\.ctl")


def vswitchd_pid() -> int:
    """As the daemon knows it. In a container that is the same at every start."""
    path = run_directory() / f"{DAEMON}.pid"
    try:
        if not path.exists() and (pid := _pid_of_newest_socket()):
            return pid
        return int(path.read_text())
    except OSError as error:
        raise unavailable(DAEMON, path, error) from error
    except ValueError:
        raise OvsUnavailable(f"{DAEMON} is not running ({path} holds no process id). {START_HINT}") from None


def _pid_of_newest_socket() -> int | None:
    """A container's daemon may write no pid file, and one that was killed leaves its socket behind."""
    named = (match for path in run_directory().glob("*.ctl") if (match := _SOCKET.fullmatch(path.name)))
    return max((int(match[1]) for match in named), key=lambda pid: _socket(pid).stat().st_mtime_ns, default=None)


def _socket(pid: int) -> Path:
    return run_directory() / f"{DAEMON}.{pid}.ctl"


def control_socket() -> Path:
    return _socket(vswitchd_pid())


def vswitchd_process() -> int:
    """Its pid as this host knows it, which a restart changes even when it runs in a container."""
    with Connection(DAEMON, control_socket(), 10) as connection:
        return connection.peer_pid() or vswitchd_pid()


def call(command: str, *arguments: str, timeout: float = 10) -> str:
    return "".join(stream(command, *arguments, timeout=timeout))


def stream(command: str, *arguments: str, timeout: float = 10) -> Iterator[str]:
    """The answer in runs of whole lines."""
    with Connection(DAEMON, control_socket(), timeout) as connection:
        yield from connection.request_text(command, list(arguments))
