"""Build stages kept outside the checkout, each named after a hash of its inputs."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

LAB = Path(__file__).resolve().parents[1]
CHECKOUT = LAB.parents[1]
CACHE = Path(os.environ.get("INHW_LAB_CACHE") or Path.home() / ".cache/inhw-lab").resolve()
PROGRESS_SECONDS = 15
UNUSED_SECONDS = 24 * 3600

T = TypeVar("T")


class LabError(Exception):
    """The lab itself failed, as opposed to something that ran in it."""


def say(text: str) -> None:
    print(f"lab: {text}", file=sys.stderr, flush=True)


def digest(*inputs: object) -> str:
    """Hash values, and the names and contents of the files at or below each Path."""
    total = hashlib.sha256()
    for item in inputs:
        if not isinstance(item, Path):
            total.update(repr(item).encode())
            continue
        for path in [item, *sorted(item.rglob("*"))]:
            if path.is_file() and "__pycache__" not in path.parts:
                total.update(bytes(path.relative_to(item.parent)) + b"\0" + path.read_bytes())
    return total.hexdigest()[:12]


@contextlib.contextmanager
def _building(name: str) -> Iterator[None]:
    with (CACHE / f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for the {name} to be built")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def stage(name: str, key: str, build: Callable[[Path], None]) -> Path:
    """Return the stage's directory, calling `build` to fill it unless that was done before."""
    CACHE.mkdir(parents=True, exist_ok=True)
    directory = CACHE / f"{name}-{key}"
    done = directory / "done"
    if not done.exists():
        with _building(name):
            if not done.exists():
                _prune(name)
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                say(f"building the {name} in {directory}")
                started = time.monotonic()
                build(directory)
                done.touch()
                say(f"built the {name} in {time.monotonic() - started:.0f} s")
    done.touch()
    return directory


def _prune(name: str) -> None:
    for old in CACHE.glob(f"{name}-{'[0-9a-f]' * 12}"):
        done = old / "done"
        if not done.exists() or time.time() - done.stat().st_mtime > UNUSED_SECONDS:
            shutil.rmtree(old)


def in_parallel(jobs: Sequence[Callable[[], T]]) -> list[T]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda job: job(), jobs))


def tied(command: Sequence[str | Path]) -> list[str]:
    """Wrap a command so that it dies with the thread that starts it, however that ends."""
    return ["setpriv", "--pdeathsig", "KILL", *map(str, command)]


def step(what: str, command: Sequence[str | Path], log: Path) -> None:
    """Run a build command, showing its latest line now and then and its last ones on failure."""
    started = time.monotonic()
    with log.open("ab") as output:
        process = subprocess.Popen(tied(command), stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(PROGRESS_SECONDS)
            break
        say(f"{what}, {time.monotonic() - started:.0f} s: {tail(log, 1).strip()[:90]}")
    if process.returncode:
        raise LabError(f"{what} failed. The end of {log}:\n{tail(log, 40)}")


def tail(log: Path, lines: int) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
