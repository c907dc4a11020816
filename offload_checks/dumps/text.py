"""From the bytes that somebody saved to clean lines."""

import gzip
import io
import json
import quopri
import re
import zlib
from collections.abc import Iterator

from offload_checks.dumps import limits
from offload_checks.dumps.limits import BadDump

# Colour codes and window titles, also after a pager or an editor spelled the escape character out.
_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\u241b|\\033|\\x1[bB]|\\u001[bB]|\\e)(?:\[[0-9;?]{0,40}[A-Za-z]|\(B)"
    r"|\x1b\][^\x07\x1b]{0,500}(?:\x07|\x1b\\)"
)
# Bounded, since each repeat takes memory.
_QUOTING = re.compile(r"(?:[A-Z]{1,4}>\s|[\s>]+|\|(?![a-z])|&gt;|&nbsp;){0,1000}")
_LOOKALIKES = {
    # A non-breaking space saved as Latin-1 decodes to U+FFFD.
    **dict.fromkeys([0xA0, 0x202F, 0x205F, 0x3000, 0xFFFD, *range(0x2000, 0x200B)], " "),
    **dict.fromkeys([0xAD, 0xC2, 0x2060, 0xFEFF, *range(0x200B, 0x2010)], ""),
    **dict.fromkeys([0x201C, 0x201D], '"'),
    **dict.fromkeys([0x2018, 0x2019], "'"),
    **dict.fromkeys([0x2010, 0x2011, 0x2013], "-"),
}
_MARKUP = (("\\_", "_"), ("&nbsp;", " "), ("&quot;", '"'), ("&#39;", "'"), ("\\t", " "), ('\\"', '"'), ("\0", ""))
_BREAKS = re.compile(r"\\n|<br ?/?>")
_QUOTED_PRINTABLE = re.compile(rb"=3D(?:no\)|0x|[0-9a-f]{2}:)|Content-Transfer-Encoding: quoted-printable")
_SNIFFED = 1 << 16
_DUMP_LESS = "Split it, or dump less: type=non-offloaded."


def _inflate(data: bytes) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadDump(f"damaged gzip data ({error}). Copy the file again.") from error


def _clean(line: str) -> str:
    if "[" in line or "\x1b" in line:
        line = _ESCAPES.sub("", line)
    if not line.isascii():
        line = line.translate(_LOOKALIKES)
    quoting = _QUOTING.match(line)
    line = line[quoting.end() if quoting else 0 :]
    if "\\" in line or "&" in line or "\0" in line:
        for written, meant in _MARKUP:
            line = line.replace(written, meant)
    return line.strip()


def lines(data: bytes) -> Iterator[str]:
    """Yield each line without quoting, indentation or colour."""
    data = _inflate(data) if data.startswith(b"\x1f\x8b") else data
    if len(data) > limits.MAX_BYTES:
        raise BadDump(f"holds more than {limits.MAX_BYTES // limits.MIB} MiB. {_DUMP_LESS}")
    if max(data.count(b"\n"), data.count(b"\r"), data.count(b"\\n")) > limits.MAX_LINES:
        raise BadDump(f"holds more than {limits.MAX_LINES:,} lines. {_DUMP_LESS}")
    if _QUOTED_PRINTABLE.search(data, 0, _SNIFFED):
        data = quopri.decodestring(data)
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace"), 1):
        if len(line) > limits.MAX_LINE and '"kind"' not in line[:_SNIFFED]:
            raise BadDump(
                f"line {number} is longer than {limits.MAX_LINE:,} characters, which no flow is."
                " Check that this is the right file."
            )
        if ("\\" in line and "\\n" in line) or ("<" in line and "<br" in line):
            yield from map(_clean, _BREAKS.split(line))
        else:
            yield _clean(line)
