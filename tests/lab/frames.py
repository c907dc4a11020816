"""Packets as bytes, from the ethertype on. Their checksums are right, or conntrack would call them invalid."""

import socket
import struct

IPV4_PEER, IPV6_PEER = "203.0.113.200", "2001:db8::2"
ICMP, TCP, UDP, GRE, ICMPV6, SCTP = 1, 6, 17, 47, 58, 132
_CHECKSUM_AT = {TCP: 16, UDP: 6, ICMPV6: 2}


def _checksum(data):
    return (0xFFFF - sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF).to_bytes(2)


def _with_checksum(protocol, addresses, payload):
    if (at := _CHECKSUM_AT.get(protocol)) is None:
        return payload
    return (
        payload[:at] + _checksum(addresses + struct.pack("!2H", protocol, len(payload)) + payload) + payload[at + 2 :]
    )


def udp(source=4000, destination=9, data=bytes(32)):
    return struct.pack("!4H", source, destination, 8 + len(data), 0) + data


def tcp(flags=0x02, source=4000):
    return struct.pack("!2H2I2B3H", source, 21, 1, 0, 0x50, flags, 1000, 0, 0) + bytes(20)


def echo():
    return bytes([8, 0, 0xF7, 0xFF]) + bytes(28)


def solicitation():
    return bytes([135]) + bytes(7) + socket.inet_pton(socket.AF_INET6, IPV6_PEER)


def ipv4(protocol=UDP, payload=None, fragment=0, source="203.0.113.1", destination=IPV4_PEER, tos=0, checksum=True):
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    payload = udp() if payload is None else payload
    header = struct.pack("!2B3H2BH", 0x45, tos, 20 + len(payload), 1, fragment, 64, protocol, 0) + addresses
    header = header[:10] + _checksum(header) + header[12:]
    return b"\x08\x00" + header + (_with_checksum(protocol, addresses, payload) if checksum else payload)


def ipv6(protocol=UDP, payload=None):
    addresses = b"".join(socket.inet_pton(socket.AF_INET6, each) for each in ("2001:db8::1", IPV6_PEER))
    payload = _with_checksum(protocol, addresses, udp() if payload is None else payload)
    return b"\x86\xdd" + struct.pack("!IH2B", 6 << 28, len(payload), protocol, 255) + addresses + payload


def ipv6_fragment():
    return ipv6(44, bytes([UDP, 0, 0, 1, 0, 0, 0, 1]) + udp())


def arp():
    return b"\x08\x06" + struct.pack("!2H2BH", 1, 0x0800, 6, 4, 1) + bytes(38)


def tagged(packet, vid=5, tpid=0x8100):
    return struct.pack("!2H", tpid, vid) + packet


def frame(destination, source, packet):
    return bytes.fromhex(f"{destination}{source}".replace(":", "")) + packet
