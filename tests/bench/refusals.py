"""What would prove each of inhw's causes, in the words of OVS and of the driver. It uses none of inhw's code."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Proof:
    """Every pattern that is given must be found."""

    cause: str
    evidence: str = ""  # picks the proof for what inhw blamed
    said: str = ""  # in the messages, while the rule or a reduction of it was refused
    alone: str = ""  # for a refusal without a message: in a reduction to one part or none, which is refused too
    rule: str = ""  # in the rule's text
    in_hardware: bool = False  # about a filter that the NIC took, whose packets the CPU counted

    def is_about(self, flow):
        cause = flow["cause"]
        here = self.in_hardware == (flow["place"] == "hardware") or cause["expected"]
        return here and cause["id"] == self.cause and bool(re.search(self.evidence, cause["evidence"].split(";")[0]))


_ACTION = "unsupported put action type: ({})$".format
_TUNNEL = "(vxlan|geneve|gre|gbp)"
_OTHER_SWITCH = "not on same switch HW"
_TRACKED = r"ct\("
PROOFS = (
    # Open vSwitch.
    Proof("controller-action", said=_ACTION(2)),
    Proof("dp-hash", said=f"{_ACTION(8)}|attribute dp_hash"),
    Proof("unsupported-action", "sample", _ACTION("2|6")),
    Proof("unsupported-action", "trunc", _ACTION(13)),
    Proof("unsupported-action", "_(eth|nsh)", _ACTION("14|15|17|18")),
    Proof("unsupported-action", "clone", _ACTION(20)),
    Proof("unsupported-action", "add_mpls|dec_ttl", _ACTION("22|23")),
    Proof("unsupported-match", "skb_mark", "attribute pkt_mark"),
    Proof("unsupported-match", "skb_priority", "attribute skb_priority"),
    Proof("unsupported-match", "mpls", "multiple mpls_lses"),
    Proof("unsupported-match", "label", "unknown attribute", rule="ipv6_label"),
    Proof("unsupported-match", "nat", "unknown attribute", rule="-snat"),
    Proof("unsupported-match", "ct_tuple", "unknown attribute", rule="ct_nw_dst"),
    Proof("unsupported-rewrite", said="unsupported (sub attribute of )?set action"),
    # OVS matches on a field that it sets, and may refuse that first.
    Proof("unsupported-rewrite", "skb_mark", "attribute pkt_mark", rule="->pkt_mark"),
    Proof("unsupported-rewrite", "skb_priority", "attribute skb_priority", rule="set_queue"),
    Proof("unsupported-rewrite", "label", "unknown attribute", rule="->ipv6_label"),
    Proof("ipv6-fragment", said="IPv6 fragments"),
    Proof("fragment-rewrite", said="not supported on fragments"),
    Proof("rewrite-protocol", said="can't offload rewrite of IP/IPV6 with ip_proto"),
    Proof("too-many-actions", said="Can only support 16 actions"),
    Proof("ct-helper", alone="alg=ftp"),
    Proof("vlan-mask", alone="any-tag|some-tags|qinq"),
    Proof("tunnel-option", said="unsupported tunnel key attribute"),
    Proof("tunnel-option", "oam", "unknown attribute", rule="tun_flags"),
    Proof(
        "tunnel-mirror-recirc", said="offload flow: (Operation not supported|Unknown error -95)", rule=f"from {_TUNNEL}"
    ),
    Proof("recirc-unsupported", said="recirc_id sharing not supported"),
    Proof("kernel-module", said="Failed to load TC action module|TC classifier not found"),
    Proof("kernel-module", "act_ct", alone="ct[(_]"),
    # The driver.
    Proof("port-off-eswitch", "input", alone="from veth0"),
    Proof("port-off-eswitch", "output", _OTHER_SWITCH, rule="veth0|tap0|flood|normal"),
    Proof("port-off-eswitch", "output", alone="output:(veth0|tap0)"),
    Proof("internal-port", "input", alone="from int0"),
    Proof("internal-port", "output", alone="output:int0|local"),
    Proof("unicast-flood", alone="output:int0|local|flood|normal"),
    Proof(
        "other-uplink", said=f"{_OTHER_SWITCH}|devices are (both|not the same) uplink", rule="p1|pf1vf0|flood|normal"
    ),
    Proof("hairpin", said="from a VF to itself|devices are both uplink"),
    Proof("hairpin", "tunnel", alone="from p[01].*output:(vxlan|geneve|gre|gbp|inherit|silent|unrouted)"),
    Proof("duplicate-output", said="can't duplicate"),
    Proof("duplicate-output", "_sys", _OTHER_SWITCH),
    Proof("gre-checksum", alone="grecsum"),
    Proof("tunnel-route", alone="unrouted"),
    Proof("tunnel-flags", said="Failed to parse tunnel attributes", alone=f"from {_TUNNEL}"),
    Proof("tunnel-match", said="ecn|GBP|GENEVE options"),
    Proof("fragment-match", said="frag first/later"),
    # Linux 6.12 formats this message, and such messages miss the tracepoint.
    Proof("fragment-match", alone="(first|later)-fragment"),
    Proof("sctp-match", said="Only UDP and TCP transports"),
    Proof("mpls", said="(?i)mpls"),
    Proof("nic-match", "arp", "Unsupported key"),
    Proof("nic-match", "icmp", "Flex protocols for ICMP"),
    Proof("nic-rewrite", "ECN", "unsupported field"),
    Proof("nic-rewrite", "scattered", "few sub-fields"),
    Proof("nic-rewrite", "twice", "Acting twice"),
    Proof("nic-rewrite", "checksum", "csum action for some header"),
    Proof("nic-rewrite", "proto=", "re-write of non TCP/UDP"),
    Proof("nic-rewrite", "limit", "too many pedit"),
    Proof("vlan-action", "priority", "Changing VLAN prio"),
    Proof("vlan-action", "replaces", "must have VLAN protocol match"),
    Proof("vlan-action", "twice", "Acting twice"),
    Proof("vlan-action", "pushes", "Total vlans"),
    Proof("meter", alone="meter"),
    Proof("length-check", alone="check_pkt_larger"),
    Proof("nic-action", "drop", "forward/drop|forward.drop|Drop with modify header"),
    Proof("nic-action", "last action", "forward/drop"),
    Proof("nic-action", "gbp", alone="tun_gbp_id"),
    Proof("mirror-limit", "both", rule="output:p[01]|in_port"),
    Proof("mirror-limit", "the tunnel", "mirred device not found"),
    Proof("ct-state", said=r"ct_state \+(rel|inv)"),
    Proof("ct-state-new", said=r"ct_state \+new"),
    Proof("ct-unavailable", said="ct offload isn't enabled|offload of ct"),
    Proof("rewrite-before-ct", said="with action ct|tuple modification"),
    Proof("chain-limit", said="Goto chain is not allowed"),
    # No one refuses these, so the proof is what the rule is known to send.
    Proof("tunnel-neighbour", rule="silent|flood|normal", in_hardware=True),
    Proof("other-uplink", rule=f"from {_TUNNEL}.*pf1vf0", in_hardware=True),
    Proof("ct-protocol", rule=f"(icmp6?|nd|sctp|esp|udplite): .*{_TRACKED}", in_hardware=True),
    Proof("ct-handshake", rule=f"(tcp6?|udp6?): .*{_TRACKED}", in_hardware=True),
    Proof("ct-one-way-udp", rule=f"udp(6|-answer)?: .*{_TRACKED}", in_hardware=True),
    Proof("ct-entry-missing", rule=_TRACKED, in_hardware=True),
    Proof("host-traffic", rule="from p[01].*local"),
    Proof("arp", rule="arp:"),
    Proof("neighbour-discovery", rule="nd:"),
    Proof("flood", rule="multicast"),
)
