"""A plan being written, and the host as it will be once the steps so far are taken."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from agent.bringup.observe import Observed, target_of
from agent.bringup.resolve import Resolved
from agent.bringup.settings import Stage, all_settings, current, kinds_in, setting_of
from agent.bringup.steps import ABSENT, Kind, State, Step
from store.journal import Key, Value
from switchdev.model import Nic

Wanted = dict[Key, Value]


def configured(config: Resolved) -> Wanted:
    """The value that the config gives each setting."""
    return {key: value for setting in all_settings().values() for key, value in setting.wanted(config)}


class Draft:
    def __init__(self, host: Observed, wanted: Wanted, external: Collection[str] = ()) -> None:
        self.host = host
        self.wanted = wanted
        self.external = external  # the NICs whose VFs are an orchestrator's, by PCI address
        self._steps: list[Step] = []
        self._forecast: dict[Key, State] = {}
        self._remade: list[Callable[[Key], bool]] = []

    def value(self, key: Key) -> State:
        if key in self._forecast:
            return self._forecast[key]
        return ABSENT if self.is_remade(key) else current(self.host, key)

    def sibling(self, key: Key, kind: Kind) -> State:
        """Another setting of the same device."""
        return self.value(replace(key, kind=kind, item=None))

    def remake(self, covers: Callable[[Key], bool]) -> None:
        """Note that these settings' devices are created anew, so that nothing is known of them."""
        self._remade.append(covers)
        self._forecast = {key: value for key, value in self._forecast.items() if not covers(key)}

    def remake_device(self, device: Key) -> None:
        kinds = kinds_in(Stage.DEVICE)
        self.remake(lambda key: replace(key, kind=device.kind, item=None) == device and key.kind in kinds)

    def is_remade(self, key: Key) -> bool:
        return any(covers(key) for covers in self._remade)

    def differs(self, key: Key) -> bool:
        return key in self.wanted and self.wanted[key] != self.value(key)

    def each(self, kind: str, nics: Sequence[Nic] | None = None) -> Iterator[tuple[Key, Value]]:
        """The wanted settings of one kind: all, or those of some NICs."""
        for key, value in self.wanted.items():
            if key.kind == kind and (nics is None or any(nic.pci == key.pci for nic in nics)):
                yield key, value

    def set(self, key: Key, after: State, **traits: Any) -> bool:
        """Add a step unless the setting will have that value anyway. `traits` are Step's optional fields."""
        step = Step(key, target_of(self.host, key), self.value(key), after, setting_of(key.kind).describe, **traits)
        # No step makes such a function, though a change of mode may bring its representor.
        awaited = key.function is not None and step.before is ABSENT and not self.is_remade(key)
        if awaited or step.is_met_by(step.before):
            return False
        self._steps.append(step)
        self._forecast[key] = after
        return True

    def set_on_link(self, key: Key, after: State) -> None:
        """Add a step for a setting that has a stage."""
        self.set(key, after, disruptive=setting_of(key.kind).interrupts and self.sibling(key, Kind.LINK_UP) is True)

    def take(self) -> list[Step]:
        """The steps added since the last call."""
        steps, self._steps = self._steps, []
        return steps
