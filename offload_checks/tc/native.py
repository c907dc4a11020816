"""Loads native.c's library. It is optional: without it the same work is done in Python, more slowly."""

from __future__ import annotations

import ctypes
import functools
from array import array
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

LIBRARY = Path(__file__).with_name("libnative.so")

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "inhw_decode": (c_int64, c_char_p, c_size_t, c_void_p, c_size_t, c_void_p),
    "inhw_sieve_size": (c_size_t,),
    "inhw_teach": (None, c_void_p, c_char_p, c_char_p, c_uint32),
    "inhw_sift": (c_size_t, c_void_p, c_char_p, c_size_t, c_size_t, c_void_p, c_size_t, c_void_p),
    "inhw_index": (c_size_t, c_void_p, c_size_t, c_char_p),
    "inhw_find": (None, c_void_p, c_size_t, c_char_p, c_char_p, c_void_p),
    "inhw_gather": (c_bool, c_void_p, c_size_t, c_size_t, c_void_p, c_size_t, c_void_p),
}


def library() -> ctypes.CDLL | None:
    return load(LIBRARY)


@functools.cache
def load(path: Path) -> ctypes.CDLL | None:
    try:
        loaded = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError):  # the latter, for one that was built from an older source
        return None
    return loaded


def address(column: array[int]) -> int:
    return column.buffer_info()[0]
