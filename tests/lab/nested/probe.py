"""probe.py ADDRESS RATE: ping at a steady rate and echo over one TCP connection, logging each event with its time."""

import itertools
import select
import socket
import struct
import sys
import time

ECHO_REQUEST, IDENTIFIER, IP_HEADER = 8, 0x6877, 20


def log(*words):
    print(*words, f"{time.time():.3f}", flush=True)


def echo_request(number):
    checksum = -((ECHO_REQUEST << 8) + IDENTIFIER + number) % 0xFFFF
    return struct.pack("!BxHHH", ECHO_REQUEST, checksum, IDENTIFIER, number)


def connect(address):
    """The guest answers pings a while before its echo service listens."""
    while True:
        try:
            return socket.create_connection((address, 7))
        except ConnectionRefusedError:
            time.sleep(1)


def main():
    address, rate = sys.argv[1], int(sys.argv[2])
    icmp = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
    stream = connect(address)
    due, echoed = time.monotonic(), 0
    for number in itertools.count():
        log("sent", number)
        icmp.sendto(echo_request(number), (address, 0))
        if number % rate == 0:
            stream.sendall(b".")
        due += 1 / rate
        while ready := select.select([icmp, stream], [], [], max(due - time.monotonic(), 0))[0]:
            if icmp in ready:
                packet, (sender, _) = icmp.recvfrom(200)
                kind, _, identifier, answered = struct.unpack_from("!BxHHH", packet, IP_HEADER)
                if (sender, kind, identifier) == (address, 0, IDENTIFIER):
                    log("answered", answered)
            if stream in ready:
                if not (data := stream.recv(4096)):
                    sys.exit("the guest closed the connection")
                echoed += len(data)
                log("echoed", echoed)


if __name__ == "__main__":
    main()
