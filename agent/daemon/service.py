"""The main loop: it starts the jobs, hands them events and signals, and answers to systemd."""

from __future__ import annotations

import contextlib
import logging
import os
import selectors
import signal
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

from agent.bringup.repair import find_drift
from agent.console.exits import Failure
from agent.daemon import events, heap
from agent.daemon.host_jobs import NicReader, SwitchReader
from agent.daemon.inventory_cache import InventoryCache
from agent.daemon.jobs import Job
from agent.daemon.metrics import VERSION, exposition
from agent.daemon.notify import Notifier
from agent.daemon.recorder import Recorder
from agent.daemon.repairs import Repairer
from agent.daemon.scan_jobs import CounterReader, Scanner
from agent.daemon.server import MetricsServer, load_tls
from agent.daemon.settings import Settings, metrics_of
from agent.daemon.state import SharedState, State
from agent.daemon.timeline import Observation
from agent.daemon.urgency import Urgency
from agent.daemon.vm_job import VmJob
from ovs_flows import database
from ovs_flows.errors import OvsError
from store.config import Config, MetricsConfig
from store.errors import ConfigError, StoreError
from switchdev.errors import HostError
from switchdev.inventory import observe

TICK = 1.0
# Every read has a time limit far below this, so a job that takes longer is stuck for good.
STUCK_SECONDS = 600.0
REPAIR_FINISH_SECONDS = 15.0
# The counter job gives up the interpreter at every system call, and must then wait this long for a busy scan.
SWITCH_INTERVAL = 0.0005
SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

logger = logging.getLogger(__name__)


class Service:
    """Construction reads the config and takes the port, and raises if either is refused."""

    def __init__(self, config_path: Path | None) -> None:
        self._settings = settings = Settings(config_path)
        metrics = settings.metrics
        state = _configured(State(metrics.interval), settings.config)
        unread = dict.fromkeys(("scan", "counters", "inventory", "ovsdb", "datapath"))
        self._shared = shared = SharedState(state.with_reads(unread, time.monotonic(), state.interval))
        self._server = self._listen(metrics)
        self._notifier = Notifier(os.environ)
        self._stopping = False
        self._reload_wanted = False

        self._inventory = inventory = InventoryCache(observe)
        urgency = Urgency()
        self._counters = Job("counters", CounterReader(shared, urgency))
        self._recorder = Recorder(
            settings, config_path, lambda ok: shared.change(lambda state: replace(state, recorded=ok))
        )
        # Not among the jobs that the watchdog guards: a disk that hangs is no reason to restart the others.
        self._history = Job("history", self._recorder)
        self._scanner = Scanner(shared, settings, inventory, urgency, self._record)
        self._scan = Job("scan", self._scanner)
        self._repair = Job("repair", Repairer(shared, settings), self._cpu_share)
        self._reload = Job("reload", self._reload_config)
        self._vm_job = VmJob(lambda: settings.config, lambda vms: shared.change(lambda state: replace(state, vms=vms)))
        self._vms = Job("vms", self._vm_job)
        self._on_events = [
            Job("ports", NicReader(shared, inventory, urgency.source_returned), self._cpu_share),
            Job("switch", SwitchReader(shared, urgency.source_returned), self._cpu_share),
            self._repair,
        ]
        self._jobs = [*self._on_events, self._counters, self._scan, self._reload, self._vms]

    def run(self) -> None:
        """Returns on SIGTERM or SIGINT, leaving the host as it is."""
        sys.setswitchinterval(SWITCH_INTERVAL)
        heap.share_one_heap()
        heap.collect_often()
        with contextlib.ExitStack() as stack:
            selector = stack.enter_context(selectors.DefaultSelector())
            signals, signal_sender = map(stack.enter_context, socket.socketpair())
            signal_sender.setblocking(False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(signal_sender.fileno()))
            for number in SIGNALS:
                signal.signal(number, lambda *_: None)
            selector.register(signals, selectors.EVENT_READ, lambda: self._on_signals(signals.recv(64)))
            subscriptions = [
                stack.enter_context(
                    contextlib.closing(events.Subscription(selector, subscribe, self._on_change, is_news))
                )
                for subscribe, is_news in (
                    (events.subscribe_to_links, events.LinkNews()),
                    (lambda: events.subscribe_to_database(database.socket_path()), bool),
                )
            ]
            self._server.start()
            for job in (*self._jobs, self._history):
                job.start()
            logger.info("inhw %s started: %s", VERSION, self._summary())
            self._notifier.send(READY=1, STATUS=self._summary())
            self._loop(selector, subscriptions)
            self._notifier.send(STOPPING=1)
            for job in (*self._jobs, self._history):
                job.stop()
            self._recorder.abandon_bundle()
            self._repair.stop(wait=REPAIR_FINISH_SECONDS)
            self._vms.stop(wait=REPAIR_FINISH_SECONDS)
            self._vm_job.close()
        logger.info("stopped; forwarding is as it was")

    def _loop(self, selector: selectors.BaseSelector, subscriptions: list[events.Subscription]) -> None:
        next_tick = next_ping = 0.0
        while not self._stopping:
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + TICK
                for subscription in subscriptions:
                    subscription.keep_open()
                if self._scanner.is_wanted_early(now):
                    self._scan.wake()
            if self._notifier.watchdog and now >= next_ping:
                next_ping = now + self._notifier.watchdog / 3
                if stuck := [job.name for job in self._jobs if job.busy_for(now) > STUCK_SECONDS]:
                    logger.error("the %s job is stuck; leaving it to systemd's watchdog", stuck[0])
                else:
                    self._notifier.send(WATCHDOG=1)
            for key, _ in selector.select(next_tick - now):
                key.data()

    def _record(self, observation: Observation) -> None:
        self._recorder.observe(observation)
        self._history.wake()

    def _cpu_share(self) -> float:
        return self._settings.metrics.cpu_share

    def _on_change(self) -> None:
        self._inventory.invalidate()
        self._vm_job.wake()
        for job in self._on_events:
            job.wake()

    def _on_signals(self, numbers: bytes) -> None:
        for number in numbers:
            if number == signal.SIGHUP:
                self._reload_wanted = True
                self._reload.wake()
            else:
                self._stopping = True

    def _reload_config(self) -> float:
        """Runs as a job, since trying the config against the host may wait for Open vSwitch."""
        if not self._reload_wanted:
            return float("inf")
        self._reload_wanted = False
        try:
            config = self._settings.read()
            # `repair = false` must take effect even on a host that no longer fits the set-up.
            if config is not None and self._settings.differs(config):
                # A host that can't be read just now says nothing against the config.
                with contextlib.suppress(HostError, OvsError, StoreError):
                    if misfit := find_drift(config).misfit:
                        raise misfit
            self._move_server(metrics_of(config))
        except (ConfigError, Failure) as error:
            logger.error("reload refused, the old config runs on: %s", "; ".join(str(error).split("\n")))
            self._shared.change(lambda state: replace(state, reloaded=False))
        else:
            self._settings.config = config
            self._shared.change(lambda state: _configured(state, config))
            logger.info("reloaded: %s", self._summary())
            self._notifier.send(STATUS=self._summary())
            for job in (self._counters, self._scan, *self._on_events, self._vms):
                job.wake()
        return float("inf")

    def _listen(self, metrics: MetricsConfig) -> MetricsServer:
        return MetricsServer(
            metrics.host,
            metrics.port,
            load_tls(metrics.tls_cert, metrics.tls_key),
            lambda: exposition(self._shared.state, time.monotonic()),
            lambda: self._shared.state.problems(time.monotonic()),
        )

    def _move_server(self, metrics: MetricsConfig) -> None:
        """Also reads the TLS files again, which is how a renewed certificate comes into use."""
        old, tls = self._server, load_tls(metrics.tls_cert, metrics.tls_key)
        running = self._settings.metrics
        if (metrics.host, metrics.port) == (running.host, running.port):
            old.tls = tls
            return
        # One port can't be held on a wildcard and on an address at once, so the old goes first.
        old.stop()
        try:
            self._server = self._listen(metrics)
        except Failure:
            self._server = MetricsServer(running.host, running.port, old.tls, old.metrics, old.problems)
            raise
        finally:
            self._server.start()

    def _summary(self) -> str:
        config = self._settings.config
        role = "repairing drift" if config and config.metrics.repair else "observing only"
        return f"{role}, metrics at {'https' if self._server.tls else 'http'}://{self._server.where}/metrics"


def _configured(state: State, config: Config | None) -> State:
    nics = None if config is None else tuple(nic.device for nic in config.nics)
    return replace(state, interval=metrics_of(config).interval, nics=nics, reloaded=True)
