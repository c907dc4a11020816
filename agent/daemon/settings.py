"""The config that the service runs on."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from agent.options.shared import optional_config
from store.config import Config, MetricsConfig
from store.errors import ConfigError


class Settings:
    """`config` is None when there is no file, and the service only observes."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.config = self.read()

    @property
    def metrics(self) -> MetricsConfig:
        return metrics_of(self.config)

    def read(self) -> Config | None:
        return optional_config(self._path)

    def outdated(self) -> bool:
        """Whether the file now asks for another host. A bad file asks for nothing."""
        try:
            return self.differs(self.read())
        except ConfigError:
            return False

    def differs(self, config: Config | None) -> bool:
        """Whether it asks for another host than the running config does."""
        return _host_part(config) != _host_part(self.config)


def metrics_of(config: Config | None) -> MetricsConfig:
    return config.metrics if config else MetricsConfig()


def _host_part(config: Config | None) -> object:
    return config and replace(config, metrics=MetricsConfig())
