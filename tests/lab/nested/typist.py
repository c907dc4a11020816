"""typist.py PASSPHRASE COMMAND...: run a command on a terminal, answer ssh's prompt, and type Ctrl-C on SIGUSR1."""

import os
import pty
import signal
import sys

pid, terminal = pty.fork()
if pid == 0:
    os.execvp(sys.argv[2], sys.argv[2:])
signal.signal(signal.SIGUSR1, lambda *_: os.write(terminal, b"\x03"))
try:
    while text := os.read(terminal, 4096):
        os.write(1, text)
        if b"passphrase" in text:
            os.write(terminal, sys.argv[1].encode() + b"\n")
except OSError:  # the terminal's last user has ended
    pass
print("status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
