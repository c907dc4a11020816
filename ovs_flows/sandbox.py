"""A private Open vSwitch on a dummy datapath, which can reach nothing of the host and can't outlive this process.

It has network, mount and PID namespaces of its own. Its files are on a tmpfs that covers /run there, which also hides
the host's Open vSwitch. The first process of the namespace waits on a pipe from us. However we end, the pipe closes,
and the kernel kills the daemons and frees the tmpfs.
"""

import os
import select
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ovs_flows.database import DATABASE, Operation, transact_on
from ovs_flows.errors import OvsError, OvsUnavailable
from ovs_flows.rpc import Connection

TIMEOUT = 300  # seconds for any one step: OVN can put a million rules in one bridge

_NAME = "the private ovs-vswitchd"
_DIRECTORY = "/run/inhw-sandbox"
_READY = b"ready"
_SCRIPT = f"""
set -e
mount -n -t tmpfs -o mode=700 inhw-sandbox /run
mkdir {_DIRECTORY}
cd {_DIRECTORY}
ip link set lo up
ovsdb-tool create conf.db
ovsdb-server conf.db --remote=punix:db.sock --detach --no-chdir -vconsole:err
ovs-vswitchd unix:db.sock --unixctl=vswitchd.ctl --enable-dummy --disable-system --disable-system-route \\
    --detach --no-chdir -vconsole:err
echo {_READY.decode()}
read -r _
"""
_COMMAND = ("unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", _SCRIPT)


class Refused(OvsError):
    """The private Open vSwitch did not take what it was given. The message is its own."""


class Sandbox:
    def __init__(self, directory: Path, control: Connection) -> None:
        self._directory, self._control = directory, control

    def transact(self, operations: Sequence[Operation]) -> None:
        with Connection("the private ovsdb-server", self._directory / "db.sock", TIMEOUT) as connection:
            transact_on(connection, DATABASE, operations)

    def call(self, command: str, *arguments: str) -> str:
        try:
            return "".join(self._control.request_text(command, list(arguments)))
        except OvsUnavailable as error:
            raise OvsUnavailable(f"{_NAME} crashed or hung at {command}.") from error
        except OvsError as error:
            raise Refused(str(error).removeprefix(f"{_NAME} refused {command}: ")) from error

    def ofctl(self, version: str, command: str, bridge: str, *arguments: str, stdin: str = "") -> str:
        target = f"unix:{self._directory / f'{bridge}.mgmt'}"
        line = ["ovs-ofctl", "-vsyslog:off", "-O", version, command, target, *arguments]
        try:
            done = subprocess.run(
                line, input=stdin, capture_output=True, errors="replace", timeout=TIMEOUT, check=False
            )
        except OSError as error:
            raise OvsUnavailable(f"running ovs-ofctl: {error.strerror}.") from error
        except subprocess.TimeoutExpired:
            raise OvsUnavailable(f"{_NAME} did not answer {command} in {TIMEOUT} s.") from None
        if done.returncode:
            raise Refused(done.stderr.replace(target, bridge).strip())
        return done.stdout


@contextmanager
def sandbox() -> Iterator[Sandbox]:
    places = dict.fromkeys(("OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR", "OVS_SYSCONFDIR"), _DIRECTORY)
    with ExitStack() as stack:
        try:
            process = subprocess.Popen(
                _COMMAND,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | places | {"OVS_SYSLOG_METHOD": "null"},
                start_new_session=True,
            )
        except OSError as error:
            raise OvsUnavailable(f"running unshare: {error.strerror}. Install util-linux.") from error
        stack.enter_context(process)
        try:
            _await_start(process)
        except BaseException:
            process.kill()
            raise
        directory = Path(f"/proc/{process.pid}/root{_DIRECTORY}")
        yield Sandbox(directory, stack.enter_context(Connection(_NAME, directory / "vswitchd.ctl", TIMEOUT)))


def _await_start(process: "subprocess.Popen[bytes]") -> None:
    said = b""
    while _READY not in said.splitlines():
        if not (process.stdout and select.select([process.stdout], [], [], TIMEOUT)[0]):
            raise OvsUnavailable(f"{_NAME} did not start in {TIMEOUT} s.")
        if not (more := process.stdout.read(4096)):
            raise OvsUnavailable(
                f"{_NAME} did not start: {' '.join(said.decode(errors='replace').split())}\n"
                "It needs Open vSwitch's programs in PATH, and the right to create namespaces (CAP_SYS_ADMIN)."
            )
        said += more
