"""The virtual machine: its hardware, its process and its monitor."""

import functools
import json
import os
import re
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import firmware, kernels
from .cache import LabError, digest, stage, tail, tied
from .root import CURRENT, OLD, program, root

MEMORY = "4G"
PORTS = (0, 1)
DEFAULT_VFS = 8
PROBE_SECONDS = 20
NO_APPARMOR = "apparmor=0 audit=0"
# The watchdogs are off because a starved emulator trips them.
# QEMU 10.0 can misdirect one CPU's write to a device while another CPU changes the memory map, as sizing a PCI device
# does. A lost end of interrupt hangs the guest. So the kernel starts on one CPU, and lab-cpu.service adds the other.
KERNEL_ARGUMENTS = (
    "root=/dev/vda rw console=ttyS0 loglevel=5 systemd.show_status=error mitigations=off intel_iommu=on iommu=pt "
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1 no_timer_check tsc=reliable cryptomgr.notests "
    f"init_on_alloc=0 {NO_APPARMOR} maxcpus=1 norandmaps"
)
KERNEL_FAULT = re.compile(
    r"\bBUG:|kernel BUG|WARNING: CPU|\bOops\b|Kernel panic|general protection fault,|unregister_netdevice: waiting"
)


@dataclass(frozen=True)
class Hardware:
    """What a saved guest and its restored copies must share."""

    number: int
    kernel: str
    vfs: int = DEFAULT_VFS  # the most that each port can have
    debian: int = CURRENT

    def options(self) -> list[str]:
        # The guest that stands in for Ubuntu runs AppArmor, as that does.
        arguments = KERNEL_ARGUMENTS.replace(NO_APPARMOR, "") if self.debian == OLD else KERNEL_ARGUMENTS
        boot = kernels.kernel(self.kernel)
        devices = [
            "intel-iommu,intremap=on,caching-mode=on",
            "pcie-root-port,id=card,slot=1,addr=0x1",
            "virtio-blk-pci,drive=disk,addr=0x2",
            "virtio-serial-pci,addr=0x3,max_ports=2",
            "virtserialport,chardev=agent,name=agent",
            "virtio-blk-pci,drive=boot,addr=0x4",
        ]
        for port in PORTS:
            mac = f"52:54:00:{self.number:02}:00:{port:02}"
            devices.append(f"cx5,bus=card,addr=0.{port},id=port{port},netdev=cable{port},mac={mac},vfs={self.vfs}")
        return [
            *_machine(accelerator()),
            *("-m", MEMORY, "-M", "memory-backend=ram", "-uuid", f"1ab00000-0000-4000-8000-{self.number:012}"),
            *("-kernel", str(boot.image), "-initrd", str(boot.initrd)),
            *("-append", f"{arguments} systemd.hostname=hv{self.number}"),
            *("-drive", f"id=boot,if=none,format=raw,readonly=on,file={boot.disk}"),
            *(word for device in devices for word in ("-device", device)),
        ]


def _machine(accel: str) -> list[str]:
    share = root() / "usr/share"
    # QEMU emulates AMD's virtualization, so that a hypervisor can run a guest under its own KVM.
    cpu = "Nehalem" if accel == "kvm" else "Nehalem,vendor=AuthenticAMD,+svm,+npt"
    return [
        *f"-accel {accel} -cpu {cpu} -smp 2 -nodefaults -no-user-config -display none".split(),
        *("-M", "q35,kernel-irqchip=split,sata=off,smbus=off,i8042=off"),
        *("-L", str(share / "qemu"), "-L", str(share / "seabios")),
    ]


@functools.cache
def accelerator() -> str:
    """KVM where a kernel really boots under it: some machines have a /dev/kvm that runs only special guests."""
    choice = os.environ.get("INHW_LAB_ACCEL")
    if choice not in (None, "kvm", "tcg"):
        raise LabError(f"INHW_LAB_ACCEL is {choice!r}. Set it to kvm or tcg, or unset it.")
    if not choice and os.path.exists("/dev/kvm") and re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        choice = (stage("kvm-probe", digest(boot), _probe_kvm) / "choice").read_text()
    return "kvm" if choice == "kvm" else "tcg,thread=multi"


def _probe_kvm(directory: Path) -> None:
    boot = [
        "-kernel",
        str(kernels.kernel(kernels.DEFAULT).image),
        "-append",
        "console=ttyS0 quiet panic=-1",
        "-no-reboot",
    ]
    qemu = [*program("qemu-system-x86_64"), *_machine("kvm"), "-m", "512", "-serial", "stdio", *boot]
    command = ["timeout", "-sKILL", str(PROBE_SECONDS), *qemu]
    console = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    (directory / "choice").write_text("kvm" if b"Unable to mount root" in console else "tcg")


class Machine:
    """A running QEMU. Its cables are sockets in `directory`, to the other guest or, in a loop, to each other."""

    def __init__(self, hardware: Hardware, directory: Path, storage: list[str], *, loop: bool = False) -> None:
        number = hardware.number
        self.name = f"hv{number}"
        self.console = directory / f"{self.name}.console"
        self._log = directory / f"{self.name}.log"
        self._console_checked = 0
        self._asking = threading.Lock()
        self.agent, agent_end = socket.socketpair()
        self._monitor, monitor_end = socket.socketpair()
        command = [
            *program("qemu-system-x86_64", preload=firmware.library()),
            *hardware.options(),
            *storage,
            *("-serial", f"file:{self.console.name}", "-mon", "monitor,mode=control"),
            *("-chardev", f"socket,id=agent,fd={agent_end.fileno()}"),
            *("-chardev", f"socket,id=monitor,fd={monitor_end.fileno()}"),
        ]
        for port in PORTS:
            # Relative paths, because a socket's path has at most 107 bytes.
            far = f"{number}.{1 - port}" if loop else f"{3 - number}.{port}"
            ends = f"local.type=unix,local.path={number}.{port},remote.type=unix,remote.path={far}"
            command += ["-netdev", f"dgram,id=cable{port},{ends}"]
        self.console.touch()
        with agent_end, monitor_end, self._log.open("w") as log:
            self._process = subprocess.Popen(
                tied(command),
                cwd=directory,
                pass_fds=(agent_end.fileno(), monitor_end.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._monitor.settimeout(300)
        self._replies = self._monitor.makefile("rb")
        self.qmp("qmp_capabilities")

    def qmp(self, command: str, **arguments: object) -> Any:
        try:
            with self._asking:
                self._monitor.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
                for reply in map(json.loads, self._replies):
                    if "return" in reply:
                        return reply["return"]
                    if "error" in reply:
                        raise LabError(f"{self.name}: QEMU refused {command}: {reply['error']['desc']}")
        except OSError as error:
            raise self.failure(f"QEMU did not answer {command}: {error}") from None
        raise self.failure("QEMU has exited")

    def set_firmware(self, name: str, value: str) -> None:
        """Set one of the model's controls on both ports."""
        for port in PORTS:
            self.qmp("qom-set", path=f"port{port}", property=name, value=value)

    def migrate(self, command: str, file: Path) -> None:
        """Save or load the devices' state. Memory stays in its own file, which a restored guest maps privately."""
        self.qmp("migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}])
        self.qmp(command, uri=f"file:{file}")
        while (state := self.qmp("query-migrate")).get("status") != "completed":
            if state.get("status") == "failed":
                raise self.failure(f"{command} failed: {state}")
            time.sleep(0.05)

    def failure(self, what: str) -> LabError:
        return LabError(f"{self.name}: {what}\nQEMU: {tail(self._log, 10)}\nConsole:\n{tail(self.console, 80)}")

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise self.failure("QEMU has exited")
        if b"Kernel panic" in self.console.read_bytes():
            raise self.failure("the kernel panicked")

    def new_kernel_faults(self) -> str:
        """The console from the first fault that has not been reported yet, or nothing."""
        text = self.console.read_text(errors="replace")
        fault = KERNEL_FAULT.search(text, self._console_checked)
        if not fault:
            return ""
        self._console_checked = len(text)
        lines = text[text.rfind("\n", 0, fault.start()) + 1 :].splitlines()
        return "\n".join([f"{self.name}: the kernel reported a fault:", *lines[:150]])

    def quit(self) -> None:
        """Stop with the disk in order."""
        self.qmp("quit")
        self._process.wait()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        for connection in (self._replies, self._monitor, self.agent):
            connection.close()
