"""The kernel's packet generator. Each namespace has its own, so other users of pktgen see no change."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from offload_checks.selftest.namespace import Namespace
from switchdev import sysfs
from switchdev.errors import HostError

_ROOT = Path("/proc/thread-self/net/pktgen")
# Not _ROOT: before Linux 5.11 a look-up there is cached, and would outlive our change of namespace.
_LOADED = Path("/proc/net/pktgen")
_RESULT = re.compile(r"started: (\d+)us.*^Result: OK: (\d+)\(c\d+\+d\d+\) usec, (\d+) ", re.M | re.S)
_FCS = 4
_LONGEST_BURST = 32
_BURSTS_A_SECOND = 100_000  # one thread can't keep time for many more
_CLONES = 1000
_STOP_SECONDS = 30


@dataclass(frozen=True)
class Stream:
    mac: str
    source: str
    destination: str
    source_port: int
    port: int
    flows: int = 1  # source ports, used in turn


class Sent(NamedTuple):
    packets: int
    started: float  # on the monotonic clock
    seconds: float


def load() -> None:
    if not _LOADED.is_dir():
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["modprobe", "pktgen"], capture_output=True, timeout=60, check=False)
    if not _LOADED.is_dir():
        raise HostError("this kernel has no pktgen module. Install its extra modules, then try: modprobe pktgen")


def parse_result(text: str) -> Sent | None:
    """None until the device has run and stopped."""
    found = _RESULT.search(text)
    return Sent(int(found[3]), int(found[1]) / 1e6, int(found[2]) / 1e6) if found else None


def pacing(rate: float | None, seconds: float | None, may_burst: bool) -> dict[str, int]:
    """One thread's settings. A count or a delay of 0 means no limit."""
    burst = _LONGEST_BURST if rate is None else min(max(int(rate / _BURSTS_A_SECOND), 1), _LONGEST_BURST)
    burst = burst if may_burst else 1
    return {
        "burst": burst,
        "delay": round(burst * 1e9 / rate) if rate else 0,
        "count": max(round(rate * seconds), 1) if rate and seconds else 0,
    }


class Generator:
    def __init__(self, namespace: Namespace, device: str, threads: int) -> None:
        self._namespace = namespace
        # The first CPUs tend to take the interrupts.
        cpus = sorted(os.sched_getaffinity(0))[-threads:]
        self._devices = [f"{device}@{cpu}" for cpu in cpus]
        self.threads = len(cpus)
        for cpu, name in zip(cpus, self._devices):
            self._write(f"kpktgend_{cpu}", f"add_device {name}")
            self._write(name, "flag QUEUE_MAP_CPU")
        try:
            self._write(self._devices[0], "clone_skb 1")
            self._may_share = True
        except HostError:  # the driver can't send one buffer twice
            self._may_share = False

    def send(self, stream: Stream, size: int, rate: int | None, seconds: float) -> Sent:
        """`size` includes the FCS. A generator that falls behind gets twice the time."""
        self._configure(stream, size, rate, seconds)
        with self._running() as starter:
            deadline = time.monotonic() + (seconds if rate is None else 2 * seconds + 1)
            starter.join(deadline - time.monotonic())
            while time.monotonic() < deadline and not self._result():
                time.sleep(0.05)
        return self.finished()

    @contextmanager
    def sending(self, stream: Stream, size: int, rate: int) -> Iterator[None]:
        self._configure(stream, size, rate, None)
        with self._running():
            yield

    def finished(self) -> Sent:
        deadline = time.monotonic() + _STOP_SECONDS
        while (sent := self._result()) is None:
            if time.monotonic() > deadline:
                raise HostError(f"pktgen gave no result for {self._devices[0]}. See dmesg.")
            # A stop that comes before its threads have woken is lost.
            self._write("pgctrl", "stop")
            time.sleep(0.05)
        if not sent.packets:
            raise HostError(f"pktgen sent nothing on {self._devices[0]}: the VF may have lost its carrier. See dmesg.")
        return sent

    def _configure(self, stream: Stream, size: int, rate: int | None, seconds: float | None) -> None:
        repeats = self._may_share and stream.flows == 1
        settings = {
            "pkt_size": size - _FCS,
            "clone_skb": _CLONES * repeats,
            "dst_mac": stream.mac,
            "src_min": stream.source,
            "dst_min": stream.destination,
            "udp_src_min": stream.source_port,
            # pktgen stops one short of this.
            "udp_src_max": stream.source_port + (stream.flows if stream.flows > 1 else 0),
            "udp_dst_min": stream.port,
            "udp_dst_max": stream.port,
            **pacing(rate / self.threads if rate else None, seconds, repeats),
        }
        with self._namespace.entered():
            for device in self._devices:
                for name, value in settings.items():
                    sysfs.write(_ROOT / device, f"{name} {value}")

    @contextmanager
    def _running(self) -> Iterator[threading.Thread]:
        """The write that starts pktgen returns when it has stopped, and stops it if the writer is killed."""
        starter = threading.Thread(target=self._start, daemon=True)
        starter.start()
        try:
            yield starter
        finally:
            while starter.is_alive():
                self._write("pgctrl", "stop")
                starter.join(0.2)

    def _start(self) -> None:
        with suppress(HostError):  # it shows as a missing result
            self._write("pgctrl", "start")

    def _result(self) -> Sent | None:
        with self._namespace.entered():
            results = [parse_result(sysfs.read(_ROOT / device) or "") for device in self._devices]
        done = [result for result in results if result]
        if len(done) < len(results):
            return None
        return Sent(
            sum(each.packets for each in done), min(each.started for each in done), max(each.seconds for each in done)
        )

    def _write(self, file: str, command: str) -> None:
        with self._namespace.entered():
            sysfs.write(_ROOT / file, command)
