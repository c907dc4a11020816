"""Redacts the strings of the manifest, the samples and the config. A field that is not listed here holds a name."""

import re
from collections.abc import Collection, Iterable
from functools import cache

from offload_checks.bundle.addresses import Addresses, without_addresses
from offload_checks.bundle.members import MESSAGE_WORDS
from offload_checks.bundle.names import PCI, Names, is_common
from offload_checks.bundle.text import UUID, Text
from offload_checks.bundle.walk import Place, walk
from offload_checks.bundle.words import listed, vocabulary
from offload_checks.causes.ovn_settings import SETTINGS
from offload_checks.causes.table import CAUSES
from offload_checks.model.features import FEATURES
from offload_checks.model.origins import RULE, STALE
from offload_checks.model.owners import OWNER_KEYS

# Words of the kernel, of OVS or of inhw, which stay even when a device is named after one.
_VALUES = frozenset(
    {
        *("kind", "type", "mode", "driver", "driver_override", "port_name", "switch_id", "neighbour", "protocols"),
        *("bond_mode", "inline_mode", "encap_mode", "steering_mode", "lag_state", "params", "tc_policy"),
        *("datapath_type", "fail_mode", "samplers", "out_of_tree", "tc_modules", "Kernel.options"),
        *("HealthReporter.name", "HealthReporter.device", "Policer.classifier", "Policer.conforming"),
    }
)
_VERSIONS = frozenset({"version", "release", "inhw", "driver_version", "firmware_version"})
_FLOWS = frozenset({"match", "actions", "openflow"})
_UFIDS = frozenset({"ufid", "ufids", "looked_at", "openflow"})
_MESSAGES = frozenset({"failures", "messages", "gaps"})  # and any field that is named for an error
_OVS_MAPS = frozenset({"Interface.options", "other_config", "external_ids"})
_OTHERS = frozenset({"uuid", "command_line", "mac"})
# The keys of these are compiled into inhw, the kernel or the firmware. Another key of `failures` is a command.
_COMPILED_KEYS = frozenset({"sources", "failures", "gaps", "Kernel.options", "Nic.params", "Card.firmware"})
# By field, the ids of inhw, OVN and its clients that it may hold. Anything else in it is a name.
_IDS: dict[tuple[str, str], Collection[str]] = {
    ("AcceptConfig", "cause"): CAUSES,
    ("Function", "kind"): {"pf", "vf", "sf"},
    ("Origin", "setting"): {RULE, STALE, *SETTINGS},
    ("Origin", "features"): FEATURES,
    ("OvnObject", "table"): listed("tables"),
    ("OvnObject", "external_ids"): OWNER_KEYS | listed("owners"),
}

_NUMBERS = re.compile(rf"(?:tcp:|ssl:)?(?:[][,:/ ]|{PCI}|\d{{1,5}}(?![\d.]))*|[!-/:-@\[-`{{-~ ]*")
_RELEASE = re.compile(r"\d\.\d{1,3}(?:\.\d{1,3})?|")
_KERNEL_ARGUMENT = re.compile(r"(?<!\S)[\w-]*(?:iommu|pci)[\w.]*=\S+")
_ZONE_SUFFIX = re.compile(r"(_[ds]nat)?\Z")
_UFID = re.compile(UUID)


class Fields:
    def __init__(self, key: bytes, named_in: object, more_names: Iterable[str]) -> None:
        """The names of devices and of the host are gathered first, since the texts mention them too."""
        self._addresses, self._names = Addresses(key), Names()
        self._name = cache(self._replace_name)
        self._texts: dict[tuple[tuple[str, ...], bool], Text] = {}
        self._plain = Text(self._addresses, self._names, {"tcp", "ssl"}, ())
        names = dict.fromkeys(more_names)

        def note(text: str, place: Place) -> str:
            if not _is_listed(place) and not _is_id(text, place):
                names[text] = None
            return text

        walk(named_in, note)
        for name in filter(_is_chosen, names):
            self._names.choose(name)

    def text(self, words: tuple[str, ...], with_names: bool = True) -> Text:
        if (words, with_names) not in self._texts:
            chosen = self._names.chosen if with_names else ()
            self._texts[words, with_names] = Text(self._addresses, self._names, vocabulary(*words), chosen)
        return self._texts[words, with_names]

    def rewrite(self, text: str, place: Place) -> str:
        if _is_id(text, place) or (place.field in _UFIDS and _UFID.fullmatch(text)):
            return text
        if place.field in _FLOWS:
            return self.text(()).redact(text)
        if place.is_key and place.is_one_of(_COMPILED_KEYS) and text.isidentifier():
            return text
        if place.is_one_of(_VALUES):
            return self._value(text)
        if place.is_one_of(_OVS_MAPS):
            return self._ovs_key(text) if place.is_key else self._ovs_value(text, place.key or "")
        if _is_message(place):
            return self.text(MESSAGE_WORDS).redact(text)
        if place.field in _VERSIONS:
            release = _RELEASE.match(text)
            cut = release.end() if release else 0
            return text[:cut] + self._value(text[cut:])
        if place.field == "command_line":
            return self._value(" ".join(_KERNEL_ARGUMENT.findall(text)))
        if place.field == "mac" and len(text) != len("00:00:00:00:00:00"):
            return ""  # a tunnel device's is its IP address in hex
        return self._name(text)

    def _value(self, text: str) -> str:
        return self.text(("values",), with_names=False).redact(text)

    def _replace_name(self, name: str) -> str:
        if _is_chosen(name):
            return self._names.stand_in(name)
        return name if is_common(name) else self._plain.redact(name)

    def _ovs_key(self, key: str) -> str:
        """OVN ends some keys with a name: "ct-zone-PORT", "ovn-encap-ip-CHASSIS"."""
        known = listed("settings") | listed("labels")
        if key in known:
            return key
        stem = max((f"{each}-" for each in known if key.startswith(f"{each}-")), key=len, default="")
        name, suffix, *_ = _ZONE_SUFFIX.split(key.removeprefix(stem))
        return stem + self._name(name) + (suffix or "")

    def _ovs_value(self, value: str, key: str) -> str:
        if key not in listed("settings"):
            return self._name(value)
        return value if value.isdecimal() else self._value(value)


def _is_chosen(name: str) -> bool:
    """False for addresses, small numbers and mere punctuation, and for what every host has."""
    return not is_common(name) and not _NUMBERS.fullmatch(without_addresses(name))


def _is_id(text: str, place: Place) -> bool:
    return text in _IDS.get((place.owner, place.field), ())


def _is_message(place: Place) -> bool:
    return place.field in _MESSAGES or place.field.endswith("error")


def _is_listed(place: Place) -> bool:
    groups = (_VALUES, _VERSIONS, _FLOWS, _UFIDS, _OVS_MAPS, _OTHERS, _COMPILED_KEYS)
    return _is_message(place) or any(map(place.is_one_of, groups))
