"""The commands tests/lab/run and tests/lab/build."""

import argparse
import functools
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from . import disk, firmware, kernels, openvswitch
from .cache import CACHE, LabError, in_parallel, say
from .host import CommandFailed
from .lab import Lab, prepare
from .qemu import DEFAULT_VFS
from .root import CURRENT, RELEASES
from .turns import turn

LAB_FAILED = 125
PARTS: dict[str, Callable[[], Path]] = {
    "image": disk.image,
    "firmware": firmware.library,
    **{name: functools.partial(kernels.files, name) for name in (*kernels.PACKAGED, "lean")},
}


def _as_root(work: Callable[[], int]) -> int:
    if os.geteuid():
        CACHE.parent.mkdir(parents=True, exist_ok=True)  # or root would own ~/.cache
        settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(("INHW_LAB_", "PIP_"))]
        os.execvp("sudo", ["sudo", "env", *settings, f"INHW_LAB_CACHE={CACHE}", sys.executable, "-B", *sys.argv])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return work()
    except (LabError, CommandFailed) as error:
        say(str(error))
        return LAB_FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE


def _relay(name: str, data: bytes) -> None:
    stream = sys.stdout if name == "out" else sys.stderr
    stream.buffer.write(data)
    stream.buffer.flush()


def run() -> int:
    parser = argparse.ArgumentParser(
        description="Run a bash script as root on a fresh emulated hypervisor, and exit with its status.",
        epilog=f"The status is {LAB_FAILED} if the lab fails or a guest's kernel reports a fault. See docs/lab.md.",
    )
    parser.add_argument("--hosts", type=int, choices=(1, 2), default=1, help="with 2, `on hv2 COMMAND` works")
    parser.add_argument("--kernel", choices=kernels.NAMES, default=kernels.DEFAULT, help="default: %(default)s")
    parser.add_argument("--ovs", choices=openvswitch.VERSIONS, default=openvswitch.DEFAULT, help="default: %(default)s")
    parser.add_argument("--debian", type=int, choices=RELEASES, default=CURRENT, help="default: %(default)s")
    parser.add_argument("--loop", action="store_true", help="cable each host's two ports to each other")
    parser.add_argument("--vfs", type=int, default=DEFAULT_VFS, help="the most VFs of a port; default: %(default)s")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="end the script after this long")
    parser.add_argument("script", type=argparse.FileType("rb"), help="a file, or - for standard input")
    parser.add_argument("arguments", nargs="*", default=[], help="passed to the script")
    options = parser.parse_args()

    def work() -> int:
        script = options.script.read()
        prepare(options.kernel, options.ovs, options.debian)
        with turn():
            choices = {name: getattr(options, name) for name in ("ovs", "loop", "vfs", "debian")}
            lab = Lab(options.hosts, options.kernel, **choices)
            try:
                lab.hosts[0].write("/run/lab-script", script)
                command = ["bash", "/run/lab-script", *options.arguments]
                status = lab.hosts[0].stream(command, _relay, timeout=options.timeout)
                if faults := lab.new_kernel_faults():
                    raise LabError(faults)
            finally:
                lab.stop()
        if status is None:
            raise LabError(f"the script was still running after {options.timeout:g} s")
        return status

    return _as_root(work)


def build() -> int:
    parser = argparse.ArgumentParser(description="Build parts of the lab without booting it, and print their paths.")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    options = parser.parse_args()

    def work() -> int:
        print(*in_parallel([PARTS[part] for part in options.parts]), sep="\n")
        return 0

    return _as_root(work)
