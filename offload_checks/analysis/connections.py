"""Tells the packets that conntrack sends to the CPU on any healthy host from those of a fault.

The NIC holds only established connections, so the first and last packets of each cross the CPU, and so does every
ping. They share their flows with established traffic, and only their number sets them apart. So each zone is allowed
some packets for each connection that was opened in it, and its flows are expected while they stay within that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from offload_checks.analysis.recirculation import Pipelines, software_packets, software_rate
from offload_checks.causes.chains import stage_name
from offload_checks.causes.table import Clue
from offload_checks.model.census import Census, Turnover, turnover
from offload_checks.model.flows import Cause, Verdict
from offload_checks.model.tracking import Tracking, answers_ping, tracking

# Both directions. A handshake and a close take seven, and data passes too until the driver has added the entry.
PACKETS_PER_CONNECTION = 32
# Where the NIC has refused a connection, what is over the bare minimum is likely to be that connection's.
_PACKETS_BESIDE_A_REFUSAL = 12
_PACKETS_PER_MOVE = 4
# Packets a second. More pings than this are a stream, and more attempts that a rule denies are a flood.
TRICKLE = 100
_PACKETS_PER_PING = 10  # a second, for each ICMP entry
_SHORTEST_LIFE = 10  # seconds for which the table keeps a connection that was reset
# What an `in_hw` flow is given when it counts software packets and nothing shows why.
_GUESSES = frozenset(
    {
        "ct-handshake",
        "ct-entry-missing",
        "ct-one-way-udp",
        "ct-protocol",
        "ct-zone-twice",
        "earlier-stage",
        "tunnel-neighbour",
        "unknown",
    }
)


class Churn(NamedTuple):
    verdicts: list[Verdict]
    rate: float | None  # connections opened a second; None with one sample, or when no flow uses conntrack


@dataclass
class _Zone:
    """In packets a second, or in packets when there was one sample."""

    table: Turnover
    committed: float = 0  # by flows that match only new connections
    denied: float = 0
    spent: float = 0


class _Stage(NamedTuple):
    """What is known of the packets that a flow handles."""

    does: Tracking
    zones: frozenset[int]  # where they may have missed the NIC's table
    last_zones: frozenset[int]  # of the last lookup that they passed, in this flow or before it
    new: bool
    ping: bool
    counted: bool  # an earlier stage has committed their connection


def excuse_connections(
    verdicts: list[Verdict],
    before: Census | None,
    after: Census | None,
    seconds: float | None,
    newborn: Collection[int],
) -> Churn:
    """`newborn` has the positions of the `in_hw` flows that are too young for a rate."""
    tracked = any(verdict.flow.is_read and verdict.flow.uses_conntrack for verdict in verdicts)
    if not tracked and not any(verdict.cause and answers_ping(verdict.flow) for verdict in verdicts):
        return Churn(verdicts, None)
    judged = list(verdicts)
    for index in newborn if seconds else ():
        flow = verdicts[index].flow
        rate = (flow.software_packets or 0) / (seconds or 1)
        judged[index] = Verdict(replace(flow, software_rate=rate), Clue("ct-entry-missing", "", "likely").cause())
    ledger = _Ledger(judged, before, after, seconds)
    excused = ledger.excuses()
    return Churn(
        [Verdict(judged[at].flow, excused[at]) if at in excused else verdict for at, verdict in enumerate(verdicts)],
        ledger.host_rate() if tracked and seconds is not None else None,
    )


class _Ledger:
    def __init__(
        self, verdicts: Sequence[Verdict], before: Census | None, after: Census | None, seconds: float | None
    ) -> None:
        self._verdicts, self._seconds = verdicts, seconds
        self._table = turnover(before, after) if after else None
        self._unseen = after.unseen if after else 0
        self._pipelines = Pipelines(verdicts)
        self._measure = software_packets if seconds is None else software_rate
        self._own = self._pipelines.counted_once(self._measure)
        self._stages = self._follow()
        self._zones = {zone: _Zone(each) for zone, each in (self._table or {}).items()}
        self._pings: defaultdict[str | None, float] = defaultdict(float)
        self._first_commits: defaultdict[int, float] = defaultdict(float)
        for index, stage in self._stages.items():
            self._enter(index, stage)

    def _follow(self) -> dict[int, _Stage]:
        stages = {}
        for index, verdict in enumerate(self._verdicts):
            if not verdict.flow.chain and verdict.flow.is_read and (verdict.cause or verdict.flow.recirculates):
                stages[index] = self._stage(index, None)
        for feeders, members in self._pipelines.stages():
            known = [stages[index] for index in feeders if index in stages]
            before = _merged(known) if known else None
            stages.update((at, self._stage(at, before)) for at in members if self._verdicts[at].flow.is_read)
        return stages

    def _stage(self, index: int, before: _Stage | None) -> _Stage:
        flow = self._verdicts[index].flow
        does = tracking(flow)
        own, inherited = frozenset(does.zones), before.last_zones if before else frozenset()
        # An invalid packet belongs to no connection, so the NIC never had an entry for it either.
        outsider = "+new" in does.state or ("+inv" in does.state and does.drops)
        tracked = bool(own or inherited or "+trk" in does.state)
        return _Stage(
            does,
            own if own and flow.place == "hardware" else inherited,
            frozenset(does.zones[-1:]) or inherited,
            new=outsider or bool(before and before.new and "+est" not in does.state),
            ping=answers_ping(flow) or (does.icmp and tracked) or bool(before and before.ping),
            counted=bool(before and before.counted),
        )

    def _zone(self, zone: int) -> _Zone:
        return self._zones.setdefault(zone, _Zone(Turnover()))

    def _enter(self, index: int, stage: _Stage) -> None:
        verdict, own = self._verdicts[index], self._own[index] or 0
        packets = self._measure(verdict.flow) or 0
        if stage.ping:
            self._pings[verdict.flow.in_port] += packets if stage.does.drops or not verdict.flow.recirculates else 0
            return
        if stage.new and stage.does.drops:
            for zone in stage.zones:
                self._zone(zone).denied += packets
        elif stage.new:
            for zone in stage.does.commits:
                self._zone(zone).committed += packets
            if stage.does.commits and not stage.counted:
                self._first_commits[min(stage.does.commits)] += packets
        if self._is_candidate(verdict, stage):
            for zone in stage.zones:
                self._zone(zone).spent += own

    @staticmethod
    def _is_candidate(verdict: Verdict, stage: _Stage) -> bool:
        cause = verdict.cause
        if cause is None or cause.expected or verdict.flow.orphaned:
            return False
        if stage.ping or stage.new or cause.id == "earlier-stage":
            return True
        return verdict.flow.place == "hardware" and cause.id in _GUESSES and cause.confidence != "certain"

    def _believed(self, zone: _Zone, commits: float) -> float:
        """A stream that stays new commits one connection over and over, so the table must bear the count out."""
        if self._table is None or (self._seconds is None and zone.table.closed):
            return commits
        return min(commits, (zone.table.held + self._unseen) / min(self._seconds or 1, _SHORTEST_LIFE))

    def _opened(self, zone: _Zone) -> float:
        """The table forgets connections that were brief, and flows show only those that a rule calls new."""
        return max(
            zone.table.held if self._seconds is None else zone.table.opened, self._believed(zone, zone.committed)
        )

    def _for_connections(self, zone: _Zone) -> float:
        # The connection that was opened just before the first sample ends within the interval.
        connections = self._opened(zone) + (1 / self._seconds if self._seconds and zone.table.closed else 0)
        each = _PACKETS_BESIDE_A_REFUSAL if zone.table.stuck else PACKETS_PER_CONNECTION
        unseen = self._unseen * _PACKETS_PER_MOVE / (self._seconds or 1)
        return connections * each + zone.table.moved * _PACKETS_PER_MOVE + self._trickle(2 * zone.denied + unseen)

    def _for_pings(self, zone: _Zone) -> float:
        return self._trickle(zone.table.icmp * _PACKETS_PER_PING)

    def _trickle(self, packets: float) -> float:
        return packets if self._seconds is None else min(packets, TRICKLE)

    def host_rate(self) -> float:
        """A connection is in each zone that it passes, and counts once."""
        by_flows = sum(self._believed(self._zones[zone], commits) for zone, commits in self._first_commits.items())
        return max([by_flows, *(zone.table.opened for zone in self._zones.values())])

    def excuses(self) -> dict[int, Cause]:
        """The new cause of each flow that is expected. One that a fault feeds is not."""
        found: dict[int, Cause] = {}

        def judge(members: Sequence[int], after_an_excuse: bool) -> None:
            for index in members:
                stage, verdict = self._stages.get(index), self._verdicts[index]
                eligible = stage and self._is_candidate(verdict, stage)
                if stage and eligible and (cause := self._excuse(verdict, stage, after_an_excuse)):
                    found[index] = cause

        judge([index for index in self._stages if not self._verdicts[index].flow.chain], after_an_excuse=False)
        for feeders, members in self._pipelines.stages():
            causes = [found.get(index) or self._verdicts[index].cause for index in feeders]
            if all(cause is None or cause.expected for cause in causes):
                judge(members, after_an_excuse=any(causes))
        return found

    def _excuse(self, verdict: Verdict, stage: _Stage, after_an_excuse: bool) -> Cause | None:
        flow, cause = verdict.flow, verdict.cause
        if cause is None or (cause.id == "earlier-stage" and not after_an_excuse):
            return None
        zones = [self._zone(zone) for zone in sorted(stage.zones)]
        if stage.ping:
            if self._seconds is not None and self._pings[flow.in_port] > TRICKLE:
                return None
            name, reason = "ct-protocol", "icmp, such as ping, at a low rate"
        elif not zones or any(zone.spent > self._for_connections(zone) + self._for_pings(zone) for zone in zones):
            return None
        elif not stage.new and all(self._for_pings(zone) > self._for_connections(zone) for zone in zones):
            name, reason = "ct-protocol", "ct holds icmp entries, and no more packets reach the CPU than their pings"
        else:
            name, reason = "ct-handshake", self._describe(max(stage.zones, key=lambda at: self._opened(self._zone(at))))
        if flow.place != "hardware" and cause.id != "earlier-stage":
            return replace(cause, expected=True, evidence=f"{cause.evidence}; only for {reason}")
        where = f"stage {stage_name(flow.chain)}: " if flow.chain else ""
        return replace(Clue(name, where + reason, "certain" if stage.does.icmp else "likely").cause(), expected=True)

    def _describe(self, number: int) -> str:
        zone = self._zone(number)
        opened = self._opened(zone)
        if zone.denied > opened:
            return f"packets of no connection, which a rule denies, in zone {number}"
        rate = "" if self._seconds is None else f", {opened:,.{int(opened < 10)}f} a second"
        return f"connections that open and close in zone {number}{rate}"


def _merged(feeders: Sequence[_Stage]) -> _Stage:
    """What holds for the packets of a stage, whichever of these flows sent them to it."""
    return feeders[0]._replace(
        last_zones=frozenset().union(*(each.last_zones for each in feeders)),
        new=all(each.new for each in feeders),
        ping=all(each.ping for each in feeders),
        counted=any(each.counted or (each.new and bool(each.does.commits)) for each in feeders),
    )
