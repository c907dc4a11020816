"""Dataclasses and regular expressions that cost little to define.

A check loads about seventy of each and uses a part of them. Compiling them all was a third of its start.
"""

from light.records import record
from light.regexes import regex

__all__ = ["record", "regex"]
