"""`inhw-hook`, the program behind libvirt's qemu hook.

The installed script passes over the domains that are none of inhw's. That of 0.1.0 passes on every call, and stays in
place from a `pip install` until the next `inhw install`. So this too loads nothing before it has seen the domain.
"""

import signal
import sys

TIME_LIMIT = 90
OPERATIONS = ("migrate", "restore", "start", "release")
PAIRS_MARK, VF_MARK = b"urn:inhw:pairs", b"ua-inhw-vf-"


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
    if VF_MARK not in xml and (operation == "start" or PAIRS_MARK not in xml):
        return 0
    try:
        from libvirt_hooks.operations import run
    except ImportError as error:
        print(f"inhw: its installation is broken: {error}. Install it again.", file=sys.stderr)
        return int(VF_MARK in xml)
    return run(operation, sys.argv[4] if len(sys.argv) > 4 else "-", xml)
