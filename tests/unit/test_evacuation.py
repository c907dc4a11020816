"""Where `inhw evacuate` places each VM, and what it does and says when some fail."""

import contextlib
import json
import random
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agent import cli
from agent.console.exits import Exit, Failure
from agent.vms import detached, evacuation, pool_offer, waiting
from agent.vms.migration import Result
from agent.vms.placement import OVERHEAD_KIB, Destination, place, take_vfs
from agent.vms.pool_offer import PoolOffer
from libvirt_hooks.domain import Definition, Interface, parse
from libvirt_hooks.errors import LibvirtUnavailable, VmError
from libvirt_hooks.interfaces import Domain, Job, PoolVf
from store import lease_locks
from tests.unit.test_vm_pairs import domain

GIB = 1 << 20


def vm(name, gib=1, nics=1, huge=0, **nic):
    macs = tuple(f"{name}-{number}" for number in range(nics))
    interfaces = {mac: replace(Interface(mac, bridge="br0", on_ovs=True), **nic) for mac in macs}
    return Definition(name, name, enabled=macs, interfaces=interfaces, memory_kib=gib * GIB, huge_page_kib=huge)


def host(uri, vfs=1, gib=8, **more):
    free = tuple(PoolVf(f"{uri}{number}", "pf", frozenset({"br0"})) for number in range(vfs))
    return replace(Destination(uri, PoolOffer(False, free, frozenset({"br0"})), free_kib={0: gib * GIB}), **more)


def places(moves):
    return {move.name: (move.destination, bool(move.without_vf)) for move in moves}


def test_an_offer_is_read_back_and_that_of_release_0_1_0_too():
    offer = replace(host("a").offer, bridges=frozenset({"<&"}))
    assert pool_offer.decode(pool_offer.encode(offer)) == offer
    assert pool_offer.decode(pool_offer.encode(offer).replace(',"waiting":[]', "")) == offer
    assert pool_offer.decode("<network/>") is None


def test_a_destination_is_judged_by_its_offer():
    assert take_vfs(vm("web", nics=2), host("a", 2))[1] is None
    assert take_vfs(vm("web", nics=2), host("a", 1))[1] == "it has no free VF for 1 of 2 NICs"
    assert "not looking after" in take_vfs(vm("web"), host("a", offer=None))[1]
    with pytest.raises(VmError, match="no Open vSwitch bridge br1"):
        take_vfs(replace(vm("web", bridge="br1"), enabled=()), host("a"))


def test_a_network_stands_for_the_destinations_own_bridge():
    web = vm("web", bridge="here", network="tenants")
    assert take_vfs(web, host("a", networks={"tenants": "br0"}))[1] is None
    assert "no free VF" in take_vfs(web, host("a", networks={"tenants": "br1"}))[1]
    with pytest.raises(VmError, match="no libvirt network tenants"):
        take_vfs(web, host("a"))


def test_a_free_vf_counts_for_more_than_memory_and_those_without_one_go_last():
    moves = place([vm("a"), vm("b", 2), vm("c", 3)], [host("roomy", 0, 64), host("small", 2, 6)], False)
    assert places(moves) == {"c": ("small", False), "b": ("small", False), "a": ("roomy", True)}
    assert [move.name for move in place([vm("a", 2, nics=2), vm("b", bridge="br0", nics=0)], [host("x")], False)] == [
        "b",
        "a",
    ]


def test_a_vm_that_fits_nowhere_is_told_why_for_each_destination():
    (move,) = place([vm("web", 4)], [host("a", 1, 3), host("b", 0)], True)
    assert (move.result, move.destination) == ("refused", None)
    assert (
        move.error
        == "a lacks 1,024 MiB of free memory. it would have no VF at b, since it has no free VF for 1 of 1 NICs."
    )


def test_a_vm_that_is_active_at_one_destination_goes_to_no_other():
    (move,) = place([vm("web")], [host("a"), host("b", active=frozenset({"web"}))], False)
    assert move.result == "refused" and "already active at b" in move.error


def test_huge_pages_are_counted_apart():
    backing = "<memory>4194304</memory><memoryBacking><hugepages>{}</hugepages></memoryBacking><devices>"
    sizes = [parse(domain().replace("<devices>", backing.format(page))) for page in ("", "<page size='1048576'/>")]
    assert [(each.memory_kib, each.huge_page_kib) for each in sizes] == [(4 * GIB, 2048), (4 * GIB, GIB)]
    moves = place([vm("a", 4, huge=GIB), vm("b", 4, huge=GIB)], [host("x", 2, free_kib={0: GIB, GIB: 6 * GIB})], False)
    assert [move.error for move in moves] == [None, "x lacks 2,048 MiB of free huge pages of 1048576 KiB."]


@pytest.mark.parametrize("seed", range(50))
def test_no_plan_promises_more_than_a_destination_has(seed):
    pick = random.Random(seed).randint
    vms = {name: vm(name, pick(1, 8), pick(0, 2)) for name in "abcdefgh"}
    hosts = [host(uri, pick(0, 4), pick(1, 24)) for uri in "xyz"]
    moves, memory, vfs = place(list(vms.values()), hosts, bool(seed % 2)), Counter(), Counter()
    assert sorted(move.name for move in moves) == list(vms)
    for move in moves:
        assert (move.result == "planned") == (move.destination is not None) == (move.error is None)
        assert not (seed % 2 and move.without_vf)
        memory[move.destination] += move.memory_kib + OVERHEAD_KIB
        vfs[move.destination] += 0 if move.without_vf else len(move.vfs)
    assert all(memory[each.uri] <= each.free_kib[0] and vfs[each.uri] <= len(each.offer.free) for each in hosts)


@pytest.fixture
def source(monkeypatch, tmp_path):
    """A host with three VMs, whose migrations do what `source.migrate` does."""
    domains = {name: Domain(vm(name), 1) for name in ("a", "b", "c")}
    here = SimpleNamespace(domains=domains, outlines=domains.copy, domain=domains.get, find=str, moved=[])
    here.host_uuid, here.stopped_names, here.silent_seconds = lambda: "here", lambda: ["off"], lambda _uuid: 0

    def connect(uri):
        if uri == "down":
            raise LibvirtUnavailable("libvirt at down can't be reached")
        return contextlib.nullcontext(SimpleNamespace(host_uuid=lambda: uri, free_memory_kib=lambda _size: 64 * GIB))

    def move(order, _interrupts=None):
        del domains[order.domain]
        return Result(
            "completed", 9, {f"{order.domain}-0": None if order.domain == "c" else "0000:03:00.2"}, None, 0.25
        )

    here.move = here.migrate = move
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr(lease_locks, "DIRECTORY", tmp_path)
    monkeypatch.setattr(waiting, "Connection", lambda: contextlib.nullcontext(here))
    monkeypatch.setattr(evacuation, "Connection", connect)
    monkeypatch.setattr(evacuation, "read_destination", lambda _connection, uri: host(uri, 2))
    monkeypatch.setattr(detached, "migrate", lambda order, interrupts, *_: here.migrate(order, interrupts))
    return here


def results(capsys):
    return {each["name"]: each["result"] for each in json.loads(capsys.readouterr().out)["vms"]}


def test_the_table_gives_each_vms_pause_and_new_vf(source, capsys):
    assert cli.run(["evacuate", "hv2"]) == Exit.FINE
    assert capsys.readouterr().out.splitlines() == [
        "VM  DESTINATION  RESULT      PAUSE  NEW VF",
        "a   hv2          completed  0.25 s  0000:03:00.2",
        "b   hv2          completed  0.25 s  0000:03:00.2",
        "c   hv2          completed  0.25 s  virtio",
        "",
        "c has no VF at hv2, since it has no free VF for 1 of 1 NICs.",
        "These are shut off, and stay defined here: off.",
        "",
        "No VM runs on this host.",
    ]


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("hv2 --dry-run", Exit.FINE),
        ("hv2 --dry-run --require-vf", Exit.FINDING),
        ("hv2 down", Exit.BLIND),
        ("hv2 here", Exit.USAGE),
    ],
)
def test_nothing_moves_in_a_dry_run_or_with_a_bad_destination(source, words, status):
    assert (cli.run(["evacuate", *words.split()]), len(source.domains)) == (status, 3)


def test_it_goes_on_after_a_failure_and_past_a_vm_that_cannot_move(source, capsys):
    def migrate(order, _interrupts):
        if order.domain == "b":
            raise Failure(Exit.FINDING, "it went wrong")
        return source.move(order)

    source.migrate, source.domains["a"] = migrate, Domain(vm("a"), 1, job=Job())
    assert cli.run(["evacuate", "hv2", "--json"]) == Exit.FINDING
    assert results(capsys) == {"a": "refused", "b": "failed", "c": "completed"}


def test_a_vm_that_hangs_holds_up_only_its_own_place(source, capsys):
    others = threading.Semaphore(0)

    def migrate(order, _interrupts):
        if order.domain == "a":
            assert others.acquire(timeout=60) and others.acquire(timeout=60)
        others.release()
        return source.move(order)

    source.migrate = migrate
    assert cli.run(["evacuate", "hv2", "--parallel", "2"]) == Exit.FINE


def test_ctrl_c_starts_no_other_vm_and_a_second_run_moves_the_rest(source, capsys):
    source.migrate = lambda order, interrupts: interrupts.add() or source.move(order)
    assert cli.run(["evacuate", "hv2", "--json"]) == Exit.FINDING
    assert results(capsys) == {"a": "completed", "b": "cancelled", "c": "cancelled"}
    source.migrate = source.move
    assert cli.run(["evacuate", "hv2", "--json"]) == Exit.FINE
    assert results(capsys) == {"b": "completed", "c": "completed"}


def test_the_host_is_not_called_empty_when_a_vm_has_started_meanwhile(source, capsys):
    source.migrate = lambda order, _: source.domains.update(new=Domain(vm("new"), 2)) or source.move(order)
    assert cli.run(["evacuate", "hv2"]) == Exit.FINDING
    assert "new stays here: it came to this host after the plan was made." in capsys.readouterr().out
