"""The OpenFlow rules behind flows that are on the CPU, and the OVN objects behind those rules.

Support bundles store these, so a new field needs a default and an old one keeps its name.
"""

from __future__ import annotations

from dataclasses import field, replace

from light import record
from ovs_flows.rules import Rule

# An origin's setting is one of these two, or one of OVN's, which `causes/ovn_settings.py` lists.
RULE, STALE = "openflow-rule", "stale-flows"


@record
class OvnObject:
    """A row of the northbound database, as far as it could be read."""

    table: str
    uuid: str = ""  # from the southbound database alone, its first eight digits
    name: str = ""
    detail: str = ""  # what tells a row without a name from others, such as an ACL's match
    external_ids: dict[str, str] = field(default_factory=dict)  # only those that name an owner
    parent: OvnObject | None = None  # its router, switch or port group

    def without_text(self) -> OvnObject:
        return replace(self, detail="", parent=self.parent and self.parent.without_text())


@record
class Origin:
    setting: str
    rules: tuple[Rule, ...] = ()
    objects: tuple[OvnObject, ...] = ()
    more: bool = False  # there are other rules or objects than these
    features: tuple[str, ...] = ()  # what it puts in flows; see `features.py`
    ufids: tuple[str, ...] = ()  # the flows that led to it
    hit: bool = True  # False: no packet of these flows matched its rules, which OVS merely examined
    traced: bool = True  # False: OVS could not tell the flows' rules, so these are all that could be theirs

    def without_text(self) -> Origin:
        rules = tuple(replace(rule, match="", actions="") for rule in self.rules)
        return replace(self, rules=rules, objects=tuple(each.without_text() for each in self.objects))


@record
class Origins:
    found: tuple[Origin, ...] = ()
    version: str | None = None  # of ovn-northd
    gaps: dict[str, str] = field(default_factory=dict)  # why "openflow", "southbound" or "northbound" was not read
    looked_at: tuple[str, ...] = ()  # the UFIDs of the flows whose rules were sought

    def without_text(self) -> Origins:
        """Rules and matches hold names and addresses in forms that can't be told from other words and numbers."""
        gaps = dict.fromkeys(self.gaps, "the reason is redacted")
        return replace(self, found=tuple(each.without_text() for each in self.found), gaps=gaps)
