"""What a config says. Each field is a key; its annotation holds the check that the reader runs on it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Union

from store.config import function_names, values
from store.config.findings import AcceptConfig, CheckConfig
from store.config.history import HistoryConfig
from store.config.ovn import OvnConfig

Name = Annotated[str, values.name]
Device = Annotated[str, values.device]
Address = Annotated[str, values.address]
FilePath = Annotated[str, values.path]
Mtu = Annotated[int, values.within(68, 65535)]
Vlan = Annotated[int, values.within(1, 4094)]
Count = Annotated[int, values.within(0, 65535)]
Rate = Annotated[int, values.within(0, 10_000_000)]  # Mbit/s; 0 is no limit
ExternalIds = Annotated[dict[str, Any], values.external_ids]


@dataclass(frozen=True)
class BridgeConfig:
    name: Name
    external: bool = False


@dataclass(frozen=True)
class VfConfig:
    index: Count
    mac: Annotated[str, values.mac] | None = None
    mtu: Mtu | None = None
    bridge: Name | None = None
    vlan: Vlan | None = None
    trunks: tuple[Annotated[int, values.within(0, 4094)], ...] = ()
    external_ids: ExternalIds = field(default_factory=dict)
    min_tx_rate: Rate | None = None
    max_tx_rate: Rate | None = None
    bind: bool = True
    link_up: bool = True


@dataclass(frozen=True)
class FunctionConfig:
    names: tuple[Annotated[str, function_names.check], ...]
    mtu: Mtu | None = None
    bridge: Name | None = None
    vlan: Vlan | None = None
    trunks: tuple[Annotated[int, values.within(0, 4094)], ...] = ()
    external_ids: ExternalIds = field(default_factory=dict)
    link_up: bool = True


@dataclass(frozen=True)
class RouteConfig:
    to: Annotated[str, values.network]
    via: Annotated[str, values.gateway] | None = None
    metric: Annotated[int, values.within(0, 2**32 - 1)] | None = None


@dataclass(frozen=True)
class NicConfig:
    device: Device
    vfs: Count = field(default=0, metadata={"required_unless": "external_vfs"})
    external_vfs: bool = False
    bridge: Name | None = None
    address: Address | None = None
    uplink_bridge: Name | None = None
    mtu: Mtu | None = None
    vlan: Vlan | None = None
    vlan_device: Name | None = None
    route: tuple[RouteConfig, ...] = ()
    link_up: bool = True
    vf_mtu: Mtu | None = None
    vm_pool: tuple[Count, ...] = ()
    bind_vfs: bool = True
    steering_mode: Annotated[str, values.one_of("smfs", "dmfs", "hmfs")] | None = None
    encap_mode: Annotated[str, values.one_of("basic", "none")] | None = None
    inline_mode: Annotated[str, values.one_of("none", "link", "network", "transport")] | None = None
    params: dict[str, bool | int | str] = field(default_factory=dict)
    vf: tuple[VfConfig, ...] = ()
    function: tuple[FunctionConfig, ...] = ()

    def settings_of(self, index: int) -> VfConfig:
        return next((vf for vf in self.vf if vf.index == index), VfConfig(index))


@dataclass(frozen=True)
class BondConfig:
    name: Name
    members: tuple[Device, ...]
    mode: Annotated[str, values.bond_mode] | None = None
    external: bool = False
    address: Address | None = None
    uplink_bridge: Name | None = None
    mtu: Mtu | None = None
    vlan: Vlan | None = None
    vlan_device: Name | None = None
    route: tuple[RouteConfig, ...] = ()
    link_up: bool = True


UplinkConfig = Union[NicConfig, BondConfig]


@dataclass(frozen=True)
class TunnelConfig:
    name: Name
    bridge: Name
    type: Annotated[str, values.one_of("vxlan", "gre", "geneve")]
    remote_ip: Annotated[str, values.host_or_flow]
    local_ip: Annotated[str, values.host_or_flow] | None = None
    key: Annotated[int | str, values.tunnel_key] | None = None
    dst_port: Annotated[int, values.within(1, 65535)] | None = None
    vlan: Vlan | None = None
    protected: bool = True
    external_ids: ExternalIds = field(default_factory=dict)


@dataclass(frozen=True)
class OvsConfig:
    tc_policy: Annotated[str, values.one_of("none", "skip_sw", "skip_hw")] | None = None
    restart_command: tuple[Annotated[str, values.argument], ...] = ()
    max_idle: Annotated[int, values.within(500, 2**31 - 1)] | None = None  # milliseconds
    flow_limit: Annotated[int, values.within(1, 2**31 - 1)] | None = None

    @property
    def other_config(self) -> dict[str, str]:
        """As Open vSwitch spells them."""
        options = {"tc-policy": self.tc_policy, "max-idle": self.max_idle, "flow-limit": self.flow_limit}
        return {key: str(value) for key, value in options.items() if value is not None}


@dataclass(frozen=True)
class MetricsConfig:
    listen: Annotated[str, values.listen] = "127.0.0.1:9947"
    interval: Annotated[float, values.within(0.1, 86400)] = 10.0
    cpu_share: Annotated[float, values.within(0.001, 1)] = 0.05
    repair: bool = True
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None

    @property
    def host(self) -> str:
        """Empty for every address."""
        return self.listen.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.listen.rpartition(":")[2])


@dataclass(frozen=True)
class Config:
    version: Annotated[int, values.format_version] = 1
    bridges: tuple[BridgeConfig, ...] = field(default=(), metadata={"key": "bridge"})
    nics: tuple[NicConfig, ...] = field(default=(), metadata={"key": "nic"})
    bonds: tuple[BondConfig, ...] = field(default=(), metadata={"key": "bond"})
    tunnels: tuple[TunnelConfig, ...] = field(default=(), metadata={"key": "tunnel"})
    ovs: OvsConfig = OvsConfig()
    metrics: MetricsConfig = MetricsConfig()
    ovn: OvnConfig = field(default_factory=OvnConfig, compare=False)  # it asks nothing of the host
    accepted: tuple[AcceptConfig, ...] = field(default=(), compare=False, metadata={"key": "accept"})  # nor do these
    check: CheckConfig = field(default=CheckConfig(), compare=False)
    history: HistoryConfig = field(default_factory=HistoryConfig, compare=False)  # nor does this
    source: str = field(default="config", compare=False, metadata={"key": None})  # the file's name, for messages

    @property
    def is_empty(self) -> bool:
        """Whether it asks nothing of the host."""
        return not (self.nics or self.bridges or self.ovs.other_config)
