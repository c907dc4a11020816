"""`inhw evacuate`: look at every destination, place the VMs, and move them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from agent.console.exits import Exit, Failure
from agent.console.progress import Bars
from agent.vms import detached
from agent.vms.migration import Request, movable, read_destination
from agent.vms.placement import Destination, Move, place, refused
from agent.vms.waiting import wait_for
from libvirt_hooks.connection import Connection
from libvirt_hooks.errors import LibvirtUnavailable, VmError
from store import lease_locks


def plan(source: Connection, uris: Sequence[str], request: Request, say: Callable[[str], None]) -> list[Move]:
    if lease_locks.holds():
        say("Waiting for the migrations that are under way to end.")
        wait_for(lambda: not lease_locks.holds(), request.timeout)
    definitions, staying = [], []
    for uuid, outline in source.outlines().items():
        try:
            definitions.append(movable(source, uuid).definition)
        except LibvirtUnavailable:
            raise
        except (VmError, Failure) as error:
            staying.append(refused(outline.definition, str(error)))
    page_sizes = {0, *(definition.huge_page_kib for definition in definitions)}
    return place(definitions, _destinations(source, uris, page_sizes), request.require_vf) + staying


def _destinations(source: Connection, uris: Sequence[str], page_sizes: Collection[int]) -> list[Destination]:
    """One that can't be reached ends the command before anything has moved."""
    seen, found = {source.host_uuid(): "this host"}, []
    for uri in dict.fromkeys(uris):
        with Connection(uri) as connection:
            if (host := connection.host_uuid()) in seen:
                raise Failure(Exit.USAGE, f"{uri} has the same host UUID as {seen[host]}. Name each other host once.")
            seen[host] = uri
            free = {size: connection.free_memory_kib(size) for size in page_sizes}
            found.append(replace(read_destination(connection, uri), free_kib=free))
    return found


def carry_out(moves: Sequence[Move], request: Request, parallel: int, say: Callable[[str], None]) -> list[Move]:
    def carry(move: Move) -> Move:
        if move.destination is None:
            return move
        if interrupts.count:
            return replace(move, result="cancelled")
        try:
            with bars.bar(move.name) as advance:
                order = detached.Order(move.uuid, move.destination, request)
                result = detached.migrate(order, interrupts, say, advance)
        except Failure as error:
            say(f"{move.name} stays here: {error}")
            return replace(move, result="failed", error=str(error))
        done = replace(move, **asdict(result))
        # Another VM may have come first, or have left a VF.
        lack = move.without_vf or "it got none in time. See `inhw vm status` there"
        return replace(done, without_vf=None if all(done.vfs.values()) else lack)

    with detached.Interrupts() as interrupts, Bars() as bars, ThreadPoolExecutor(parallel) as pool:
        return list(pool.map(carry, moves))


def newcomers(source: Connection, moves: Sequence[Move]) -> list[Move]:
    """libvirt has the last word on whether the host is empty."""
    left = {move.uuid for move in moves if move.result != "completed"}
    others = (outline.definition for uuid, outline in source.outlines().items() if uuid not in left)
    return [refused(definition, "it came to this host after the plan was made.") for definition in others]
