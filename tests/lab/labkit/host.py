"""A hypervisor in the lab, as a test sees it."""

import contextlib
import io
import json
import shlex
import tarfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache import LabError
from .channel import Channel, Sink
from .qemu import Machine

BASH = ("bash", "-e", "-o", "pipefail", "-c")
UNPACK = "tar -x --no-overwrite-dir --keep-directory-symlink -C"


@dataclass(frozen=True)
class Result:
    rc: int
    out: str
    err: str

    def __str__(self) -> str:
        return f"--- stdout\n{self.out}\n--- stderr\n{self.err}"


class CommandFailed(AssertionError):
    """A script failed, or didn't end in time."""


class Host:
    pf0 = "0000:01:00.0"
    pf1 = "0000:01:00.1"

    def __init__(self, machine: Machine, channel: Channel, cabled: Sequence[Machine]) -> None:
        self.name = machine.name
        self._machine = machine
        self._channel = channel
        self._cabled = cabled

    def stream(self, argv: Sequence[str], sink: Sink, stdin: bytes = b"", timeout: float | None = None) -> int | None:
        """Run a command, passing on its output as it comes. Return its status, or None if time ran out."""
        if self._machine not in self._cabled:
            raise LabError(f"{self.name} has been shut down. Only one lab is alive at a time: group tests by fixture.")
        return self._channel.execute(argv, stdin, sink, timeout)

    def sh(self, script: str, check: bool = True, timeout: float = 120, stdin: str | bytes = b"") -> Result:
        """Run a script as root under `bash -e -o pipefail`."""
        __tracebackhide__ = True
        output = {"out": bytearray(), "err": bytearray()}
        data = stdin.encode() if isinstance(stdin, str) else stdin
        rc = self.stream([*BASH, script], lambda name, chunk: output[name].extend(chunk), data, timeout)
        result = Result(rc or 0, output["out"].decode(errors="replace"), output["err"].decode(errors="replace"))
        if rc is None or (check and rc):
            problem = f"still running after {timeout} s" if rc is None else f"exit status {rc}"
            raise CommandFailed(f"{self.name}: {problem}\n--- script\n{script}\n{result}")
        return result

    def json(self, script: str, check: bool = True, timeout: float = 120) -> Any:
        __tracebackhide__ = True
        result = self.sh(script, check, timeout)
        try:
            return json.loads(result.out)
        except ValueError as error:
            raise CommandFailed(f"{self.name}: not JSON: {error}\n--- script\n{script}\n{result}") from None

    def until(self, script: str, timeout: float = 60) -> Result:
        """Repeat a script until it succeeds."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        while (result := self.sh(script, check=False, timeout=max(timeout, 120))).rc:
            if time.monotonic() > deadline:
                raise CommandFailed(f"{self.name}: still failing after {timeout} s\n--- script\n{script}\n{result}")
            time.sleep(0.3)
        return result

    def write(self, path: str, content: str | bytes) -> None:
        self.sh(f"mkdir -p {shlex.quote(str(Path(path).parent))}; cat > {shlex.quote(path)}", stdin=content)

    def read(self, path: str) -> str:
        return self.sh(f"cat {shlex.quote(path)}").out

    def put(self, local: str | Path, path: str) -> None:
        """Copy a file or a directory to the absolute `path`, keeping modes."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
            tar.add(local, path.lstrip("/"))
        self.sh(f"{UNPACK} / --no-same-owner -m", stdin=archive.getvalue(), timeout=600)

    def reboot(self) -> None:
        # The answer must leave the guest before the agent is stopped.
        self.sh("(sleep 1; systemctl reboot) &")
        self.wait_for_boot()

    def power_cut(self) -> None:
        """Reset the machine: it loses whatever has not reached the disk."""
        self._machine.qmp("system_reset")
        self.wait_for_boot()

    def wait_for_boot(self) -> None:
        self._channel.wait_for_boot()
        # A unit that failed is for the test to judge.
        self.sh("systemctl is-system-running --wait", check=False, timeout=900)

    def link(self, port: int, up: bool) -> None:
        """Pull or plug a port's cable. Both ends see it."""
        for machine in self._cabled:
            machine.qmp("set_link", name=f"port{port}", up=up)

    def set_firmware(self, **controls: str | int) -> None:
        """Set controls of the firmware model, on both ports. firmware/README.md lists them."""
        for name, value in controls.items():
            self._machine.set_firmware(name, value if isinstance(value, str) else f"{value:d}")

    @contextlib.contextmanager
    def firmware(self, **controls: str | int) -> Iterator[None]:
        """Set controls, and reset them afterwards."""
        try:
            self.set_firmware(**controls)
            yield
        finally:
            self.set_firmware(**dict.fromkeys(controls, ""))
