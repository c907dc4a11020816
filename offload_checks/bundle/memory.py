"""Bounds the memory that reading and judging one bundle may take, whatever is in it.

A few kilobytes can unpack, decode or parse to gigabytes in more ways than a reader can count beforehand, so the kernel
counts. A real bundle is large only by its flows, and their random UFIDs keep it from compressing much.
"""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from offload_checks.bundle.archive import BundleError

LEAST, PER_BYTE, MOST = 128 << 20, 400, 4 << 30


@contextmanager
def bounded_for(data: bytes) -> Iterator[None]:
    """Limits the whole process, until the block ends."""
    allowed = min(LEAST + PER_BYTE * len(data), MOST)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    finite = [limit for limit in limits if limit != resource.RLIM_INFINITY]
    try:
        try:
            resource.setrlimit(resource.RLIMIT_AS, (min([in_use + allowed, *finite]), limits[1]))
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
    except MemoryError:
        raise BundleError(
            f"the bundle needs more than {allowed >> 20} MiB of memory, which is the limit for a file of "
            f"{len(data):,} bytes. Take a new one with `inhw bundle`."
        ) from None
