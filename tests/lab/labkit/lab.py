"""A lab: one or two hypervisors, each restored from a guest that was booted once and saved."""

import contextlib
import functools
import shutil
import time
from pathlib import Path
from tempfile import mkdtemp

from . import disk, firmware, kernels, openvswitch
from .cache import LabError, digest, in_parallel, say, stage, step
from .channel import Channel
from .host import UNPACK, CommandFailed, Host
from .qemu import DEFAULT_VFS, MEMORY, Hardware, Machine
from .root import CURRENT, program, stage_name

# Done once before the guest is saved, so that no lab pays for it.
WARM_UP = """
echo "127.0.1.1 $HOSTNAME" >> /etc/hosts
echo 0 > /sys/bus/pci/drivers_autoprobe; modprobe mlx5_core; echo 1 > /sys/bus/pci/drivers_autoprobe
modprobe -qa vxlan veth tun 8021q sch_ingress cls_{flower,matchall} \
    act_{gact,mirred,police,pedit,csum,vlan,skbedit,tunnel_key} vport-vxlan || true
udevadm settle --timeout=300
ovs-vsctl show
find /opt/inhw/venv /usr/lib/python3.* -name pip -prune -o -name '*.pyc' -exec cat {} + > /dev/null
cat $(which tc ip devlink ethtool ping jq tar ovs-{appctl,ofctl}) > /dev/null
sync
"""
INSTALL = f"""
{UNPACK} /
date -s "@$(($1 + SECONDS))" > /dev/null
touch /opt/lab/restored
systemctl start lab-card || {{ journalctl -o cat -u lab-card; dmesg | tail -20; exit 1; }}
sync
"""
REPLACE_OVS = f"systemctl stop openvswitch-switch; {UNPACK} /; systemctl start openvswitch-switch; sync"


def _storage(saved: Path, *, restoring: bool) -> list[str]:
    share, snapshot = ("off", "on") if restoring else ("on", "off")
    return [
        *("-object", f"memory-backend-file,id=ram,size={MEMORY},mem-path={saved}/memory,share={share}"),
        *("-drive", f"id=disk,if=none,format=qcow2,file={saved}/disk.qcow2,cache=unsafe,snapshot={snapshot}"),
        *(("-incoming", "defer") if restoring else ()),
    ]


def saved_guest(hardware: Hardware) -> Path:
    """The directory with a booted guest's memory, disk and device state. The driver is loaded and not yet bound."""
    image = disk.image(hardware.debian)

    def build(directory: Path) -> None:
        overlay = ["create", "-f", "qcow2", "-F", "raw", "-b", str(image), str(directory / "disk.qcow2")]
        step("making a disk", [*program("qemu-img"), *overlay], directory / "log")
        machine = Machine(hardware, directory, _storage(directory, restoring=False))
        try:
            host = Host(machine, Channel(machine, {}), [machine])
            host.wait_for_boot()
            host.sh(WARM_UP, timeout=600)
            if faults := machine.new_kernel_faults():
                raise LabError(faults)
            machine.qmp("stop")
            machine.migrate("migrate", directory / "devices")
            machine.quit()
        finally:
            machine.kill()

    # Of the card only its PCI registers are saved.
    inputs = digest(str(image), hardware.options(), firmware.SOURCE / "device/pci.c", WARM_UP)
    return stage(stage_name(f"saved-{hardware.kernel}-hv{hardware.number}", hardware.debian), inputs, build)


def prepare(kernel: str = kernels.DEFAULT, ovs: str = openvswitch.DEFAULT, debian: int = CURRENT) -> None:
    """Build all that takes no guest. Call it before queueing, so that nobody waits for a compiler."""
    kernel = kernels.ALIASES.get(kernel, kernel)
    parts = [functools.partial(disk.image, debian), firmware.library, functools.partial(kernels.kernel, kernel)]
    if ovs != openvswitch.DEFAULT:
        parts.append(functools.partial(openvswitch.programs, ovs))
    in_parallel(parts)


class Lab:
    """Start it during a turn (see turns.py), from the main thread: QEMU dies with the thread that started it."""

    def __init__(
        self,
        hosts: int = 1,
        kernel: str = kernels.DEFAULT,
        *,
        ovs: str = openvswitch.DEFAULT,
        loop: bool = False,
        vfs: int = DEFAULT_VFS,
        debian: int = CURRENT,
    ) -> None:
        """With `loop`, each host's two ports are cabled to each other."""
        hardware = [Hardware(number + 1, kernels.ALIASES.get(kernel, kernel), vfs, debian) for number in range(hosts)]
        saved = in_parallel([functools.partial(saved_guest, each) for each in hardware])
        started = time.monotonic()
        self.hosts: list[Host] = []
        self._machines: list[Machine] = []
        self._channels: dict[str, Channel] = {}
        self._directory = Path(mkdtemp(prefix="inhw-lab-"))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.stop)
            for each, directory in zip(hardware, saved, strict=True):
                self._restore(each, directory, loop)
            self._install(disk.working_tree(), ovs)
            on_failure.pop_all()
        say(f"{' and '.join(host.name for host in self.hosts)} up in {time.monotonic() - started:.0f} s")

    def _restore(self, hardware: Hardware, saved: Path, loop: bool) -> None:
        machine = Machine(hardware, self._directory, _storage(saved, restoring=True), loop=loop)
        self._machines.append(machine)
        machine.migrate("migrate-incoming", saved / "devices")
        machine.qmp("cont")
        self._channels[machine.name] = Channel(machine, self._channels)
        self.hosts.append(Host(machine, self._channels[machine.name], self._machines))

    def _install(self, archive: bytes, ovs: str) -> None:
        def install(host: Host) -> None:
            host.sh(f"set -- {time.time():.0f}{INSTALL}", stdin=archive, timeout=600)
            if ovs != openvswitch.DEFAULT:
                host.sh(REPLACE_OVS, stdin=openvswitch.programs(ovs).read_bytes(), timeout=600)

        try:
            in_parallel([functools.partial(install, host) for host in self.hosts])
        except CommandFailed as error:
            raise LabError(f"could not install the working tree and bind the driver.\n{error}") from None

    def new_kernel_faults(self) -> str:
        return "\n".join(filter(None, (machine.new_kernel_faults() for machine in self._machines)))

    def stop(self) -> None:
        while self._machines:
            self._machines.pop().kill()
        shutil.rmtree(self._directory, ignore_errors=True)
