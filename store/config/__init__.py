"""The config file: its model, and the reader that checks it."""

from store.config.model import (
    BondConfig,
    BridgeConfig,
    Config,
    FunctionConfig,
    MetricsConfig,
    NicConfig,
    OvsConfig,
    RouteConfig,
    TunnelConfig,
    UplinkConfig,
    VfConfig,
)
from store.config.reader import load, parse

__all__ = [
    "BondConfig",
    "BridgeConfig",
    "Config",
    "FunctionConfig",
    "MetricsConfig",
    "NicConfig",
    "OvsConfig",
    "RouteConfig",
    "TunnelConfig",
    "UplinkConfig",
    "VfConfig",
    "load",
    "parse",
]
