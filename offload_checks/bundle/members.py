"""The text members that a redacted bundle keeps, and what is safe in each. Any other member is left out."""

from __future__ import annotations

import re
from typing import NamedTuple

from offload_checks.collect.sources.cards import FIRMWARE

OVS_LOG, DMESG = "ovs/ovs-vswitchd.log", "dmesg.txt"
MESSAGE_WORDS = ("values", "commands", "messages")


class Member(NamedTuple):
    words: tuple[str, ...]  # sections of words.toml
    # What is safe by where it stands: counters, and labels that are compiled into a driver or OVS.
    kept: str = r"\A"
    lines: str | None = None  # a log can hold anything, so only its lines about offload and the NICs are kept


MEMBERS = {
    "ovs/dump-flows.txt": Member(("commands",)),
    "ovs/datapath.txt": Member(("commands", "datapath"), r"^[a-z0-9_]+ +(?:[\d.]+/sec +){3}total: \d+$"),
    **dict.fromkeys(
        ("tc/filters.txt", "tc/qdiscs.txt"),
        Member(
            ("commands", "tc"),
            r"\bSent (?:software |hardware )?\d+ bytes \d+ pkt|\bcookie [0-9a-f]{32}\b"
            r"|\b(?:(?:enc_)?key_id|chain|index|installed|used|firstused|dropped|overlimits) \d+\b"
            r"|\b(?:handle|police) 0x[0-9a-f]{1,8}\b|\bmask [0-9a-f]{8}\b|\bgeneve_opts? [0-9a-f]{4}:[0-9a-f]{2}\b"
            r"|\b(?:ip_proto|eth_type|c?vlan_ethtype|(?:ip|enc)_t(?:os|tl)) [0-9a-f]{1,4}(?:/[0-9a-f]{1,4})?$"
            r"|\bat (?:ipv4\+[08]|ipv6\+[04]|tcp\+0|udp\+0): (?:val|add) [0-9a-f]{8}\b",
        ),
    ),
    "devlink.txt": Member(("commands", "values", "devlink"), r"^  name [a-z0-9_]+ type\b|\bvalue \d+$"),
    "ethtool.txt": Member(
        ("commands", "values", "ethtool"),
        r"^ {5}[\w .\[\]:-]+: \d+$|^\t?[a-z][a-z0-9_-]*: o(?:n|ff)\b|\([A-Z]{2,4}_?\d{10}\)$",
    ),
    "ip.txt": Member(("commands", "ip"), r"^(?: +\d+){6} *$"),
    FIRMWARE: Member(
        MESSAGE_WORDS,
        r"^(?:Device type|Name|Description): .*|^[* ](?:RO)? +[A-Z][A-Z0-9_\[\]]*(?= )|(?<=[ )])\w+\(\d{1,7}\)",
    ),
    OVS_LOG: Member(
        MESSAGE_WORDS, lines=r"\|(?:tc|netdev_offload\w*|dpif\w*|netlink_socket|ofproto_dpif_upcall|timeval)\b"
    ),
    DMESG: Member(
        MESSAGE_WORDS,
        r"^\[ *\d+\.\d+\]|\[[0-9a-f]{4}:[0-9a-f]{4}\]|\bsyndrome \(?0x[0-9a-f]{1,8}\b",
        lines=r"mlx5|openvswitch|DMAR|AMD-Vi|(?i:iommu|e-?switch)|\bbond\d*:",
    ),
}

# A log names devices that are gone, and such a name may be made of the log's own words.
MENTION = re.compile(
    r"(?:\b(?:added|deleted) interface|\bnetwork device|\|bridge|\brenamed from|\(slave) ([^\s:,()]+)"
    r"|([^\s:]+)(?: \(while UP\))?: (?:renamed from|Assigned flow API)|\bin_port\(([^()\s]+)\)"
    r"|failed to offload flow: [^:\n]*: ([^\s,]+)|\badded ingress qdisc to (\S+)"
)


def relevant_lines(member: Member, text: str, nics: list[str]) -> str:
    if member.lines is None:
        return text
    wanted = re.compile("|".join(["^# ", member.lines, *map(re.escape, nics)]))
    return "".join(line for line in text.splitlines(keepends=True) if wanted.search(line) and "ommand line" not in line)
