"""What a guest can ask of the harness.

on HOST COMMAND...    run a command on another hypervisor; a lone argument is a bash script
firmware NAME VALUE   set a control of this host's firmware model; "" resets it
"""

import binascii
import json
import os
import socket
import sys


def parse(words):
    match words:
        case ["on", host, *command] if command:
            argv = ["bash", "-c", *command] if len(command) == 1 else ["bash", "-c", '"$@"', "on", *command]
            data = binascii.b2a_base64(sys.stdin.buffer.read()).decode()
            return {"op": "on", "host": host, "argv": argv, "data": data}
        case ["firmware", name, value]:
            return {"op": "firmware", "name": name, "value": value}
    sys.exit(__doc__)


def main():
    request = {"id": f"guest-{os.urandom(8).hex()}", **parse(sys.argv[1:])}
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect("/run/lab-agent.sock")
        agent.sendall(json.dumps(request).encode() + b"\n")
        for message in map(json.loads, agent.makefile("rb")):
            if message["op"] == "exit":
                return message["rc"]
            stream = sys.stdout if message["op"] == "out" else sys.stderr
            stream.buffer.write(binascii.a2b_base64(message["data"]))
            stream.flush()
    return 255


if __name__ == "__main__":
    sys.exit(main())
