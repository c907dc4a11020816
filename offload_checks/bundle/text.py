"""Redacts text. A word, a number or a run of bytes is replaced unless it is known to be safe."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from functools import lru_cache, partial

from offload_checks.bundle.addresses import Addresses, is_mask
from offload_checks.bundle.names import PCI, WELL_KNOWN, Names

UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# All but ASCII's punctuation and controls, so that a name can be in any script.
WORD = re.compile(r"[\w.\x80-\U0010ffff-]+")
_CHUNKS, _PIECES = re.compile(r"([\s,]+)", re.ASCII), re.compile(r"[._-]")
_HEXADECIMAL = re.compile(r"[0-9a-f.]+", re.IGNORECASE)

# An IPv4 address as one number has eight digits or more, or seven in hex.
_SMALL_NUMBER = re.compile(
    r"""\d{0,7} | 0x0*[0-9a-f]{1,6} | (?:0x)?[0f]+ | 429496729[45]
      | \d{1,7}(?:[mun]?s|sec|[kmg]?(?:b|bit|bps)|p|k|m|g)
      | (?:rx|tx|ch|if|x|cpu|dmar|handler|revalidator|urcu|pmd|key|lse|el|deb|fc|rc|dev|ubuntu)\d{1,4}""",
    re.VERBOSE,
)
_LARGE_NUMBER = re.compile(r"(0x)?([0-9a-f]{7,})", re.IGNORECASE)
_SPELLED_ADDRESS = re.compile(r"\d([._-])\d+\1\d+\1\d|\d{4}\.\d{4}\.\d{4}")  # as in "ip-10-0-0-1"
_KEPT = re.compile(
    rf"""(?<![0-9A-Za-z_])(?: {PCI} | (?:mega_)?ufid:{UUID}
        | (?<!:)(?:\d{{4}}-\d\d-\d\dT)?[0-2]\d:[0-5]\d:[0-6]\d(?!:)(?:\.\d{{1,9}})?(?:Z|[+-]\d\d:?\d\d)?
        | (?:packets|bytes|errors|dropped|hit|missed|lost|total):\d+
        | (?:pid|output|output_port|obs_domain_id|obs_point_id)=\d+
        | 0/0x[0-9a-f]{{1,32}} | (?:tun_id=|rule_cookie=|recirc_id\(|recirc\(|dp_hash\()0x[0-9a-f]{{1,16}}
        )(?![0-9A-Za-z_])""",
    re.VERBOSE,
)
_HEX_DUMP = re.compile(r"\b(?<!\.)[0-9a-fA-F]{2}(?: [0-9a-fA-F]{2}){3,}\b")
_LONG_HARDWARE_ADDRESS = re.compile(r"(?<![\w:])[0-9a-f]{2}(?::[0-9a-f]{2}){6,}(?![\w:])", re.IGNORECASE)
# tc's u32 matches on raw words, and OVN keeps MACs in conntrack labels.
_MASKED_OR_GROUPS = re.compile(
    r"\b(?:(?P<base>(?:0x)?)(?P<value>[0-9a-f]{7,32})/(?P=base)(?P<mask>[0-9a-f]{7,32})"
    r"|[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){2,})\b",
    re.IGNORECASE,
)
_CACHED = 1 << 16


class Text:
    """Each step takes what it recognises, and hands the rest to the next."""

    def __init__(self, addresses: Addresses, names: Names, words: Collection[str], chosen: Collection[str]) -> None:
        self._addresses, self._names, self._words, self._chosen = addresses, names, words, chosen
        odd = sorted((name for name in chosen if not WORD.fullmatch(name)), key=len, reverse=True)
        numbers = _step(_KEPT, re.Match.group, _step(_MASKED_OR_GROUPS, self._masked, partial(WORD.sub, self._word)))
        addressed = _step(_LONG_HARDWARE_ADDRESS, self._digits, partial(addresses.replace, rest=numbers))
        self._chunk = lru_cache(_CACHED)(_step(WORD, self._device, addressed))
        self.redact = _step(_HEX_DUMP, self._digits, self._chunks)
        if odd:
            pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, odd))})(?!\w)")
            self.redact = _step(pattern, lambda found: names.stand_in(found[0]), self.redact)

    def redact_around(self, kept: re.Pattern[str], text: str) -> str:
        return _step(kept, re.Match.group, self.redact)(text)

    def _chunks(self, text: str) -> str:
        """Most of a dump repeats, so each distinct part is worked out once."""
        parts = _CHUNKS.split(text)
        parts[::2] = map(self._chunk, parts[::2])
        return "".join(parts)

    def _device(self, found: re.Match[str]) -> str | None:
        """A name may hold an address, as in "vx-10.0.0.1". One such as "db8" may as well be part of an address."""
        whole = found[0] in self._chosen and not _HEXADECIMAL.fullmatch(found[0])
        return self._names.stand_in(found[0]) if whole else None

    def _word(self, found: re.Match[str]) -> str:
        word = found[0] if found[0] in self._chosen else found[0].strip(".-")
        return found[0].replace(word, self._bare_word(word), 1)

    def _bare_word(self, word: str) -> str:
        if word in self._chosen:
            return self._names.stand_in(word)
        device, dot, suffix = word.rpartition(".")
        if device in self._chosen:
            return self._names.stand_in(device) + dot + self._bare_word(suffix)
        pieces = _PIECES.split(word.lower())
        known = all(piece in self._words or _SMALL_NUMBER.fullmatch(piece) for piece in pieces)
        if (known and not _SPELLED_ADDRESS.search(word)) or WELL_KNOWN.fullmatch(word):
            return word
        if number := _LARGE_NUMBER.fullmatch(word):
            return word if is_mask(int(number[2], 16)) else (number[1] or "") + self._addresses.digits(number[2])
        return self._names.stand_in(word)

    def _digits(self, found: re.Match[str]) -> str:
        return self._addresses.digits(found[0])

    def _masked(self, found: re.Match[str]) -> str | None:
        if found["mask"] is None:
            return self._digits(found)
        value, mask = int(found["value"], 16), int(found["mask"], 16)
        if value & ~mask or (value == mask and not is_mask(mask)):
            return None
        if value and not is_mask(value):
            value = int(self._addresses.digits(found["value"]), 16) & mask or mask
        return f"{found['base']}{value:0{len(found['value'])}x}/{found['base']}{found['mask']}"


def _step(
    pattern: re.Pattern[str], inside: Callable[[re.Match[str]], str | None], outside: Callable[[str], str]
) -> Callable[[str], str]:
    """`inside` rewrites each match, or gives None to pass it on. `outside` rewrites all else."""

    def rewrite(text: str) -> str:
        parts, done = [], 0
        for found in pattern.finditer(text):
            if (replacement := inside(found)) is not None:
                parts += [outside(text[done : found.start()]), replacement]
                done = found.end()
        return "".join([*parts, outside(text[done:])])

    return rewrite
