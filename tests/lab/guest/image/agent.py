"""Runs in each guest and executes what the harness sends over a virtio serial port.

A message is a line of JSON with its bytes in base64, so the stream recovers from a power cut in
mid-message. `on` and `firmware` send the same messages to a local socket, and we relay them.
"""

import base64
import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

ON_SOCKET = "/run/lab-agent.sock"
LARGEST_PIPE = 1 << 20


def spawn(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


def open_port():
    while True:
        for name in Path("/sys/class/virtio-ports").glob("*/name"):
            with contextlib.suppress(OSError):
                if name.read_text().strip() == "agent":
                    return os.open(f"/dev/{name.parent.name}", os.O_RDWR)
        time.sleep(0.2)


class Agent:
    def __init__(self):
        self.port = open_port()
        self.writing = threading.Lock()
        self.callers = {}

    def write(self, line):
        with self.writing:
            while line:
                line = line[os.write(self.port, line) :]

    def send(self, op, request, data=b"", **fields):
        message = {"op": op, "id": request, "data": base64.b64encode(data).decode(), **fields}
        self.write(json.dumps(message).encode() + b"\n")

    def execute(self, message):
        request = message["id"]
        try:
            with open(os.memfd_create("stdin"), "w+b") as stdin:
                stdin.write(base64.b64decode(message["data"]))
                stdin.seek(0)
                process = subprocess.Popen(
                    message["argv"], stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
                )
        except (OSError, ValueError) as error:
            self.send("err", request, f"{error}\n".encode())
            self.send("exit", request, rc=127)
            return
        pipes = {process.stdout.fileno(): "out", process.stderr.fileno(): "err"}
        timed_out = self.stream(request, process, pipes, message["timeout"])
        rc = process.wait()
        self.send("exit", request, rc=128 - rc if rc < 0 else rc, timed_out=timed_out)
        # What it left in the background must neither block on its output nor die of SIGPIPE.
        while pipes:
            for pipe in select.select(pipes, [], [])[0]:
                if not os.read(pipe, 65536):
                    del pipes[pipe]
        process.stdout.close()
        process.stderr.close()

    def stream(self, request, process, pipes, timeout):
        """Send output until the process ends. Return whether we had to end it."""
        deadline = timeout and time.monotonic() + timeout
        timed_out = False
        ended = os.pidfd_open(process.pid)
        while True:
            ready = select.select([ended, *pipes], [], [], 1)[0]
            if ended in ready:
                ready = [ended, *select.select(pipes, [], [], 0)[0]]
            for pipe in pipes.keys() & ready:
                if data := os.read(pipe, LARGEST_PIPE):
                    self.send(pipes[pipe], request, data)
                else:
                    del pipes[pipe]
            if ended in ready:
                os.close(ended)
                return timed_out
            if deadline and time.monotonic() > deadline:
                timed_out = True
                os.killpg(process.pid, signal.SIGKILL)

    def accept_callers(self):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(ON_SOCKET)
        with socket.create_server(ON_SOCKET, family=socket.AF_UNIX) as server:
            while True:
                caller = server.accept()[0]
                line = caller.makefile("rb").readline()
                with contextlib.suppress(ValueError):
                    self.callers[json.loads(line)["id"]] = caller
                    self.write(line)

    def answer_caller(self, message, line):
        with contextlib.suppress(KeyError, OSError):
            self.callers[message["id"]].sendall(line)
        if message["op"] == "exit" and message["id"] in self.callers:
            self.callers.pop(message["id"]).close()

    def serve(self):
        spawn(self.accept_callers)
        self.write(b"\n")
        self.send("hello", "boot")
        with open(self.port, "rb", buffering=1 << 16) as port:
            while True:
                line = port.readline()
                try:
                    message = json.loads(line)
                except ValueError:
                    time.sleep(0.1)
                    continue
                if message["op"] == "exec":
                    spawn(self.execute, message)
                else:
                    self.answer_caller(message, line)


if __name__ == "__main__":
    Agent().serve()
