"""Knowing the hook of an older release without a record of it, as when its .deb was removed and left it behind."""

import hashlib
import re

from agent.installation.contents import HOOK, File
from agent.installation.manifest import Digests, digest
from agent.installation.tree import Entry

# Each is of the script without the line that names the program, which differs from host to host.
RELEASED = {"e1d36ee29ecf1767328e0556f45cbaec29a98f47a9683a4348828173021fa687": "0.1.0"}
PROGRAM_LINE = re.compile(rb"^program=(\S+|'.+')\n", re.MULTILINE)


def with_older_hook(recorded: Digests, hook: Entry) -> Digests:
    """The record, in which `hook` counts as inhw's own if it is as an older release wrote it."""
    if isinstance(hook, File) and hashlib.sha256(PROGRAM_LINE.sub(b"", hook.data, count=1)).hexdigest() in RELEASED:
        return recorded | {HOOK: frozenset({digest(hook)})}
    return recorded
