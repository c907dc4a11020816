"""A rate limit on a port. Support bundles store these, so a new field needs a default and an old one keeps its name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policer:
    """A filter that limits the rate of all that a port receives."""

    port: str | None
    classifier: str  # "matchall" or "basic"
    priority: int
    conforming: str  # tc's word for what becomes of a packet within the rate; only "continue" goes on to flower
    in_hw: bool = False
