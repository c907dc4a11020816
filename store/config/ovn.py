"""The keys that say how to reach OVN's databases. They change nothing on the host."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated

from store.config import values

_SERVER = re.compile(r"unix:\S+|cid:[0-9a-f-]+|(?:tcp|ssl):(?:\[[^\]\s]+\]|[^:\[\]\s]+)(?::([0-9]{1,5}))?")


def _remotes(text: str) -> str:
    servers = [each for each in re.split(r"[,\s]+", text) if each]
    for server in servers or [text]:
        found = _SERVER.fullmatch(server)
        if not found or not server.isprintable() or not 0 < int(found[1] or 1) < 1 << 16:
            raise ValueError(f'{server!r} is not a database\'s address. Write it like "ssl:192.0.2.1:6641".')
    return ",".join(servers)


@dataclass(frozen=True)
class OvnConfig:
    southbound: Annotated[str, _remotes] | None = None
    northbound: Annotated[str, _remotes] | None = None
    private_key: Annotated[str, values.path] | None = None
    certificate: Annotated[str, values.path] | None = None
    ca_cert: Annotated[str, values.path] | None = None
    timeout: Annotated[float, values.within(0.1, 60)] = 5.0
    connect: bool = True
