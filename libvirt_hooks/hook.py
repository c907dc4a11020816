"""`inhw-hook`: libvirt's qemu hook. libvirt waits for it on every domain, so it starts with nothing loaded."""

import signal
import sys

TIME_LIMIT = 90
OPERATIONS = ("migrate", "restore", "start", "release")
MARKS = (b"urn:inhw:pairs", b"ua-inhw-vf-")


def main() -> int:
    if len(sys.argv) < 4:
        print("usage: inhw-hook DOMAIN OPERATION SUB-OPERATION EXTRA, as libvirt calls it", file=sys.stderr)
        return 2
    # The default action ends the process even inside a system call. The ledger survives that at any point.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(TIME_LIMIT)
    operation = sys.argv[2]
    # `reconnect` is not among them: a failure there would kill the running VM.
    if operation not in OPERATIONS:
        return 0
    xml = sys.stdin.buffer.read()
    # A start concerns us only when the domain comes with a VF already.
    if not any(mark in xml for mark in (MARKS[1:] if operation == "start" else MARKS)):
        return 0
    from libvirt_hooks.operations import run

    return run(operation, sys.argv[4] if len(sys.argv) > 4 else "-", xml)
