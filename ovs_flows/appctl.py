"""ovs-vswitchd's control socket: what `ovs-appctl` talks to."""

from collections.abc import Iterator

from ovs_flows.errors import OvsUnavailable
from ovs_flows.rpc import START_HINT, Connection, run_directory, unavailable

DAEMON = "ovs-vswitchd"


def vswitchd_pid() -> int:
    path = run_directory() / f"{DAEMON}.pid"
    try:
        return int(path.read_text())
    except OSError as error:
        raise unavailable(DAEMON, path, error) from error
    except ValueError:
        raise OvsUnavailable(f"{DAEMON} is not running ({path} holds no process id). {START_HINT}") from None


def call(command: str, *arguments: str, timeout: float = 10) -> str:
    return "".join(stream(command, *arguments, timeout=timeout))


def stream(command: str, *arguments: str, timeout: float = 10) -> Iterator[str]:
    """The answer in runs of whole lines."""
    with Connection(DAEMON, run_directory() / f"{DAEMON}.{vswitchd_pid()}.ctl", timeout) as connection:
        yield from connection.request_text(command, list(arguments))
