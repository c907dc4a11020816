"""libvirt's calls wait without limit for a QEMU that hangs. Here each runs on a thread, one at a time for a domain."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, TypeVar

from libvirt_hooks.connection import Connection
from libvirt_hooks.interfaces import Domain

READ_SECONDS = 10.0
CHANGE_SECONDS = 0.5

logger = logging.getLogger(__name__)
Answer = TypeVar("Answer")


def in_background(work: Callable[[], Answer]) -> Future[Answer]:
    """An executor's thread would keep the process from ending."""
    future: Future[Answer] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="libvirt call", daemon=True).start()
    return future


class DomainCalls:
    """An `interfaces.Hypervisor`. A domain with a call under way is not `answering`, and `wake` tells when it ends."""

    def __init__(self, connection: Connection, wake: Callable[[], None]) -> None:
        self._connection, self._wake = connection, wake
        self._outlines: dict[str, Domain] = {}
        self._last: dict[str, Future[Any]] = {}
        self._unheard: dict[tuple[str, ...], Future[None]] = {}  # changes that outlasted their caller's patience
        self._silent: set[str] = set()

    def domains(self) -> dict[str, Domain]:
        # An attach that is under way could still reach the next run of a domain that has stopped.
        busy = {uuid: outline for uuid, outline in self._outlines.items() if self._is_busy(uuid)}
        outlines = self._outlines = busy | self._connection.outlines()
        self._last = {uuid: call for uuid, call in self._last.items() if uuid in outlines}
        self._unheard = {key: call for key, call in self._unheard.items() if key[0] in outlines}
        self._silent &= outlines.keys()
        return {uuid: domain for uuid, outline in outlines.items() if (domain := self._read(outline))}

    def _read(self, outline: Domain) -> Domain | None:
        definition, uuid = outline.definition, outline.definition.uuid
        if not (definition.enabled or definition.vfs or self._is_busy(uuid)):
            return replace(outline, job=None, answering=True)
        if self._connection.silent_seconds(uuid) > READ_SECONDS:
            if uuid not in self._silent:
                logger.warning("%s: its QEMU does not answer. Its VFs stay as they are until it does", definition.name)
            self._silent.add(uuid)
            return outline
        self._silent.discard(uuid)
        if self._is_busy(uuid):
            return outline
        call = self._call(uuid, lambda: self._connection.domain(uuid), READ_SECONDS)
        return call.result() if call.done() else outline

    def attach(self, domain: str, device: str) -> None:
        self._change((domain, "attach", device), lambda: self._connection.attach(domain, device))

    def detach(self, domain: str, alias: str) -> None:
        self._change((domain, "detach", alias), lambda: self._connection.detach(domain, alias))

    def abort_job(self, domain: str) -> None:
        self._change((domain, "abort"), lambda: self._connection.abort_job(domain))

    def start(self, domain: str, work: Callable[[], None]) -> None:
        """For work that deals with its own failures."""
        self._call(domain, work, CHANGE_SECONDS)

    def _change(self, key: tuple[str, ...], work: Callable[[], None]) -> None:
        """A failure that came too late for its caller is raised when the same change is asked for again."""
        if (earlier := self._unheard.pop(key, None)) and earlier.done():
            earlier.result()
        call = self._call(key[0], work, CHANGE_SECONDS)
        if call.done():
            call.result()
        else:
            self._unheard[key] = call

    def _call(self, domain: str, work: Callable[[], Answer], patience: float) -> Future[Answer]:
        before = self._last.get(domain)

        def in_turn() -> Answer:
            wait([before] if before else [])
            return work()

        call = self._last[domain] = in_background(in_turn)
        if not wait([call], patience).done:
            call.add_done_callback(lambda _: self._wake())
        return call

    def _is_busy(self, domain: str) -> bool:
        return domain in self._last and not self._last[domain].done()
