"""Takes secrets out of every bundle, and on request the addresses and names too."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from offload_checks.analysis.assessment import assess
from offload_checks.bundle.addresses import Addresses, is_address
from offload_checks.bundle.archive import BundleError
from offload_checks.bundle.contents import Bundle, Samples
from offload_checks.bundle.names import Names
from offload_checks.doctor import examine
from offload_checks.model.host import HostState
from store.config import Config

T = TypeVar("T")
# Given a string and the field that holds it, such as "name" or "options:peer", gives what to store instead.
Rewrite = Callable[[str, str], str]

CONFIG, OPENFLOW, OVS_DATABASE, LINK_DETAILS = "config.toml", "ovs/openflow.txt", "ovs/database.txt", "links.txt"
OVS_LOG, DMESG = "ovs/ovs-vswitchd.log", "dmesg.txt"
# These hold free text, or addresses in forms that can't be told from other numbers.
_UNREDACTABLE = (CONFIG, OPENFLOW, OVS_DATABASE, LINK_DETAILS)

_SECRET = re.compile(r'\b(psk|password|passphrase|secret)=(?:"(?:[^"\\]|\\.)*"|[^\s,}]+)')
_SECRET_FIELD = re.compile(r".*:(?:.*[_-])?(?:psk|password|passphrase|secret)")
_REMOVED = "removed"

_NAME_FIELD = re.compile(
    "name|altnames|master|lower|netdev|representor|uplink|device|in_port|configured|host"
    "|bridge|uplink_bridge|members|tls_cert|tls_key|source|(?:options|other_config|external_ids):.*"
)
# These hold words of the kernel or of OVS, which stay even when a device is named after one.
_VOCABULARY_FIELD = re.compile(
    "kind|type|mode|role|place|layer|driver|driver_override|version|inhw|release|pci|port_name|bond_mode|inline_mode"
    "|encap_mode|lag_state|tc_offload|neighbour|datapath_type|fail_mode|samplers|ufid|params:.*"
    "|out_of_tree|options:[A-Z0-9_]+"  # the kernel's modules and build options
    "|options:(?:tos|ttl|exts|packet_type)|other_config:(?:tc-policy|hw-offload.*)"
    "|external_ids:(?:inhw|inhw-source|iface-status|ovn-encap-type|rundir|system-type)"
)
_SETTINGS = ("options", "other_config", "external_ids", "params")
_FIXED_KEYS = (*_SETTINGS, "sources", "protocols")

_KEPT_LOG_LINES = {
    OVS_LOG: r"\|(?:tc|netdev_offload\w*|dpif\w*|netlink_socket|ofproto_dpif_upcall|timeval)\b",
    DMESG: r"mlx5|openvswitch|DMAR|AMD-Vi|(?i:iommu|e-?switch)|\bbond\d*:",
}
# Logs and `ip` also name things that are gone, or that the samples don't hold.
_MENTION = re.compile(
    r"(?:\b(?:added|deleted) interface|\bnetwork device|\|bridge|\brenamed from|\blink-netns|\bslave) ([^\s:,()]+)"
    r"|([^\s:]+)(?: \(while UP\))?: renamed from|\bin_port\(([^()\s]+)\)|failed to offload flow: [^:\n]*: (\S+)"
)
# tc prints rewritten addresses as raw words, and OVN keeps MACs in conntrack labels.
_REWRITTEN_ADDRESS = re.compile(r"(at (?:eth\+\d+|ipv4\+1[26]|ipv6\+(?:8|[123]\d)|-?\d+): (?:val|add) )[0-9a-f]{8}")
_LABEL = re.compile(r"((?:ct_label[( ]|\blabel[= ])(?:0x)?0*)([0-9a-f]{9,32})")
_KERNEL_ARGUMENT = re.compile(r"(?<!\S)\w*(?:iommu|pci)[\w.]*=\S+")


def without_secrets(bundle: Bundle) -> Bundle:
    """An IPsec tunnel's key is one of its options."""

    def clean(host: HostState) -> HostState:
        switch = _walk(host.switch, "", lambda text, field: _REMOVED if _SECRET_FIELD.fullmatch(field) else text)
        return dataclasses.replace(host, switch=switch)

    before, after = bundle.samples.before, bundle.samples.after
    samples = Samples(
        before and dataclasses.replace(before, host=clean(before.host)),
        dataclasses.replace(after, host=clean(after.host)),
    )
    texts = {name: _SECRET.sub(rf"\1={_REMOVED}", text) for name, text in bundle.texts.items()}
    return Bundle(bundle.manifest, samples, texts)


def redact(bundle: Bundle, config: Config | None, key: bytes) -> Bundle:
    """`key` decides the addresses' stand-ins. Whoever has it can undo them, so it is random and never stored."""
    redactor = _Redactor(bundle, config, key)
    texts = {
        name: redactor.text(_relevant_lines(name, text, bundle.samples.after.host))
        for name, text in bundle.texts.items()
        if name not in _UNREDACTABLE
    }
    if config is not None:
        texts["config.json"] = msgspec.json.format(msgspec.json.encode(_walk(config, "", redactor.field))).decode()
    left_out = tuple(name for name in bundle.texts if name in _UNREDACTABLE)
    manifest = dataclasses.replace(_walk(bundle.manifest, "", redactor.field), redacted=True, left_out=left_out)
    redacted = Bundle(manifest, _walk(bundle.samples, "", redactor.field), texts)
    if _verdicts(redacted) != _verdicts(bundle):
        raise BundleError(
            "redacting would change the verdicts, probably because a port is named after a word that flows use. "
            "Nothing was written. Take the bundle without --redact."
        )
    return redacted


class _Redactor:
    def __init__(self, bundle: Bundle, config: Config | None, key: bytes) -> None:
        self._addresses = Addresses(key)
        names = [*bundle.manifest.host.split(".", 1), *([config.metrics.host] if config else [])]
        serials: list[str] = []

        def note(text: str, field: str) -> str:
            if field == "switch_id" or (field.startswith("external_ids") and text.isdigit() and len(text) > 5):
                serials.append(text)
            elif _NAME_FIELD.fullmatch(field) and not _VOCABULARY_FIELD.fullmatch(field):
                names.append(text)
            elif field == "mac" and text.strip("0:"):
                # As in a bridge's datapath id.
                serials.extend((text.replace(":", ""), "0000" + text.replace(":", "")))
            return text

        _walk((bundle.manifest, bundle.samples, config), "", note)
        for text in bundle.texts.values():
            names += (name for groups in _MENTION.findall(text) for name in groups if name)
        fixed = {serial: self._hex(serial) for serial in serials}
        self._names = Names((name for name in dict.fromkeys(names) if not is_address(name)), fixed)

    def field(self, text: str, field: str) -> str:
        if _VOCABULARY_FIELD.fullmatch(field):
            return text
        if field == "command_line":
            return " ".join(_KERNEL_ARGUMENT.findall(text))
        if field == "mac" and len(text) != len("00:00:00:00:00:00"):
            return ""  # a tunnel device's is its IP address in hex
        return self.text(text)

    def text(self, text: str) -> str:
        text = _REWRITTEN_ADDRESS.sub(r"\g<1>00000000", text)
        text = _LABEL.sub(lambda found: found[1] + self._hex(found[2]), text)
        return self._addresses.replace(self._names.replace(text))

    def _hex(self, digits: str) -> str:
        return self._addresses.digest(digits).hex()[: len(digits)]


def _relevant_lines(member: str, text: str, host: HostState) -> str:
    """A log can hold anything, so only its lines about offload and the NICs are kept."""
    if member not in _KEPT_LOG_LINES:
        return text
    nics = [re.escape(nic.pci) for nic in host.inventory.nics if nic.may_have_eswitch] if host.inventory else []
    wanted = re.compile("|".join(["^# ", _KEPT_LOG_LINES[member], *nics]))
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if wanted.search(line) and "ommand line" not in line)


def _walk(value: T, field: str, rewrite: Rewrite) -> T:
    """Copy a value with each of its strings rewritten, so that a field added later is never missed."""
    copy: Any = value
    if isinstance(value, str):
        copy = rewrite(value, field)
    elif isinstance(value, (list, tuple)):
        copy = type(value)(_walk(each, field, rewrite) for each in value)
    elif isinstance(value, dict):
        # A failure's key is the name of a source, or a command line.
        keys = (
            key if field in _FIXED_KEYS or (field == "failures" and key.isidentifier()) else rewrite(key, "key")
            for key in value
        )
        items = (_walk(each, f"{field}:{key}" if field in _SETTINGS else field, rewrite) for key, each in value.items())
        copy = dict(zip(keys, items, strict=True))
    elif isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        names = getattr(value, "__struct_fields__", None) or getattr(value, "__dataclass_fields__", ())
        copy = type(copy)(**{name: _walk(getattr(value, name), name, rewrite) for name in names})
    rewritten: T = copy
    return rewritten


def _verdicts(bundle: Bundle) -> object:
    before, after = bundle.samples.before, bundle.samples.after
    report, examination = assess(before, after), examine(before, after, bundle.manifest.configured)
    return (
        [(each.flow.place, each.cause and (each.cause.id, each.cause.expected)) for each in report.verdicts],
        sorted(each.id for each in report.notices),
        sorted(each.id for each in examination.findings),
        [each.check for each in examination.unchecked],
    )
