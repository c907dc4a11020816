"""Compiles the optional decoder. As a script: native_library.py SOURCE LIBRARY."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path

SOURCE, LIBRARY = "offload_checks/tc/native.c", "offload_checks/tc/libnative.so"
FLAGS = ("-O2", "-std=gnu11", "-fno-strict-aliasing", "-Wall", "-Wextra", "-fPIC", "-shared", "-s")


def build(source: Path | str, library: Path | str, *flags: str) -> None:
    """Raises OSError or CalledProcessError."""
    subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *flags, "-o", library, source], check=True)


if __name__ == "__main__":
    build(*sys.argv[1:])
