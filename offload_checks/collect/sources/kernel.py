"""The running kernel's build options and modules, and its per-CPU counters."""

from __future__ import annotations

import gzip
import os
import re
from functools import cache
from pathlib import Path

from light import regex
from offload_checks.model.host import Cpu, Kernel
from switchdev.drivers import all_drivers

_OFFLOAD_OPTIONS = r"(?:NET_(?:TC|CLS|ACT|SCH|SWITCHDEV|DEVLINK)|OPENVSWITCH|NF_FLOW|NF_CONNTRACK)\w*"
_OUT_OF_TREE = regex(r"^(\S+) .* \([A-Z]*O[A-Z]*[+-]?\)$", re.M)
_TC_MODULE = regex(r"^((?:act|cls)_\w+) ", re.M)


def read_kernel() -> Kernel:
    release = os.uname().release
    listing = Path("/proc/modules")
    modules = listing.read_text() if listing.exists() else ""
    return Kernel(
        release,
        _options(release),
        tuple(sorted(_OUT_OF_TREE.findall(modules))),
        Path("/proc/cmdline").read_text(errors="replace").strip(),
        tuple(sorted(_TC_MODULE.findall(modules))),
    )


@cache
def _options(release: str) -> dict[str, str] | None:
    for name in ("/proc/config.gz", f"/boot/config-{release}", f"/lib/modules/{release}/config"):
        try:
            data = Path(name).read_bytes()
        except OSError:
            continue
        text = (gzip.decompress(data) if name.endswith(".gz") else data).decode(errors="replace")
        named = {option for each in all_drivers().values() for option in (each.offload_option, each.conntrack_option)}
        wanted = "|".join([_OFFLOAD_OPTIONS, *filter(None, named)])
        # With a line break in place of ^, the search skips ahead to each option, and is several times faster.
        return dict(re.findall(rf"\nCONFIG_({wanted})=(\w+)$", f"\n{text}", re.M))
    return None


def read_cpus() -> tuple[Cpu, ...]:
    return parse_cpus(Path("/proc/stat").read_text(), Path("/proc/net/softnet_stat").read_text())


def parse_cpus(stat: str, softnet: str) -> tuple[Cpu, ...]:
    """Both files list the online CPUs, in order."""
    queues = [[int(word, 16) for word in line.split()[:3]] for line in softnet.splitlines()]
    cpus = []
    for position, (index, columns) in enumerate(re.findall(r"^cpu(\d+) (.*)", stat, re.M)):
        # Guest time, in the columns after these, is already part of user time.
        ticks = [int(word) for word in columns.split()[:8]]
        queue = queues[position] if position < len(queues) else []
        cpus.append(Cpu(int(index), sum(ticks), ticks[3] + ticks[4], ticks[6], *queue))
    return tuple(cpus)
