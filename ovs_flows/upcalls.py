"""The lines of `upcall/show`. It has a section for each datapath, and each pattern is found once in a section."""

from light import regex

LOAD = regex(r"(?m)^\s+flows\s*: \(current (\d+)\) \(avg \d+\) \(max (\d+)\) \(limit (\d+)\)")
TC_FLOWS = regex(r"(?m)^\s+offloaded flows\s*: (\d+)")
DUMP_MILLISECONDS = regex(r"(?m)^\s+dump duration\s*: (\d+)ms")
