"""Keeping the service's memory at what it uses. A C library without these calls is left as it is."""

import ctypes
import gc

M_ARENA_MAX = -8
_OBJECTS_PER_COLLECTION = 2000

_libc = ctypes.CDLL(None)


def share_one_heap() -> None:
    """glibc gives threads heaps of their own, each holding on to its peak. Under the GIL, one serves as well."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(M_ARENA_MAX, 1)


def collect_often() -> None:
    """A command puts off collecting garbage, which a service can't afford. What is loaded need not be searched."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def return_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
