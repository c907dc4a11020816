"""Checks of the card: they need nothing from Open vSwitch."""

from collections.abc import Callable, Iterable

from offload_checks.causes import host_rules
from offload_checks.causes.table import Clue
from offload_checks.doctor.facts import CannotCheck, Facts, Problem, Problems, problems
from switchdev.drivers import driver_of
from switchdev.model import Nic
from switchdev.representors import find_functions


def missing(facts: Facts) -> Problems:
    for device in facts.configured:
        if facts.inventory.find_nic(device) is None:
            yield Problem(
                device,
                "the config names it, but no PCI Ethernet PF has that address or name",
                "Compare the config with `inhw status`. If the card should be there, look for its driver in `dmesg`.",
            )


def no_eswitch(facts: Facts) -> Problems:
    fix = "Run `inhw status` to see the NICs. Turn SR-IOV on in the card's firmware, and use a driver with switchdev."
    for nic in facts.nics:
        if not nic.may_have_eswitch and not nic.eswitch_error:
            yield Problem(nic.pci, f"its driver, {nic.driver or 'none bound'}, offers no eswitch", fix)
    for nic in facts.inventory.nics:
        if nic.eswitch_error:
            raise CannotCheck(nic.eswitch_error)
    if not facts.nics:
        yield Problem("host", f"none of its {len(facts.inventory.nics)} PCI Ethernet PFs has an eswitch", fix)


def iommu_off(facts: Facts) -> Problems:
    for nic in facts.nics:
        # A DPU's VFs are the host's, and so is their IOMMU.
        if nic.iommu_group is None and (nic.vfs or not any(function.remote for function in nic.functions)):
            yield Problem(
                nic.pci,
                "it is in no IOMMU group, so its VFs can't be passed to a VM",
                "Turn VT-d or AMD-Vi on in the firmware setup, and boot with `intel_iommu=on iommu=pt` "
                "(on AMD, `iommu=pt`).",
            )


def sriov_off(facts: Facts) -> Problems:
    for nic in facts.nics:
        if not nic.total_vfs and not _has_functions(facts, nic):
            yield Problem(nic.pci, "sriov_totalvfs is 0 or absent, so it can have no VFs", driver_of(nic).sriov_fix)


def no_vfs(facts: Facts) -> Problems:
    # One port of a bonded pair often has none.
    if not any(_has_functions(facts, nic) for nic in facts.nics):
        fix = "Set `vfs` in the config. Run `inhw plan`, then `inhw apply`."
        for nic in facts.nics:
            if nic.total_vfs:
                yield Problem(nic.pci, f"sriov_numvfs is 0, of {nic.total_vfs} possible", fix)


def _has_functions(facts: Facts, nic: Nic) -> bool:
    """A bundle of 0.1.0 has the links of the other functions, but no list of them."""
    return bool(nic.vfs or nic.functions or find_functions(nic, facts.inventory.links))


def on_each(rule: Callable[[Nic], Iterable[Clue]]) -> Callable[[Facts], Problems]:
    """The check that applies a rule to each NIC that is meant to offload."""
    return lambda facts: (problem for nic in facts.nics for problem in problems(nic.pci, *rule(nic)))


def encap_off(facts: Facts) -> Problems:
    if facts.may_tunnel:
        yield from on_each(host_rules.encap_off)(facts)


def tc_offload_off(facts: Facts) -> Problems:
    for name in facts.switchdev_ports:
        yield from problems(name, *host_rules.tc_offload_off(facts.inventory, name))


def driver_without_offload(facts: Facts) -> Problems:
    for nic in facts.nics:
        yield from problems(nic.pci, *host_rules.driver_without_offload(facts.host, nic))
    if any(map(facts.host.kernel.built, facts.nics)):
        facts.kernel_options()


def driver_without_conntrack(facts: Facts) -> Problems:
    for nic in filter(facts.host.kernel.built, facts.nics):
        driver = driver_of(nic)
        if driver.offload_option in facts.kernel_options() and facts.host.kernel.lacks(nic, driver.conntrack_option):
            evidence = f"{nic.driver} was built without CONFIG_{driver.conntrack_option}, so ct and NAT stay on the CPU"
            yield from problems(nic.pci, Clue("ct-unavailable", evidence))
