"""Writes docs/causes.md from the table: `python -m offload_checks.causes.manual > docs/causes.md`."""

from collections.abc import Iterator

from offload_checks.causes.table import CAUSES, SECTIONS, Section

_INTRODUCTION = """\
# Causes

<!-- Generated from offload_checks/causes/table/ by: python -m offload_checks.causes.manual > docs/causes.md -->

`inhw check` and `inhw explain` give one cause to each flow whose packets reach the CPU. An id never changes.
The evidence names the field, action, port or limit at fault; after `also` come further obstacles in the same flow.

| Confidence | Meaning |
|---|---|
| `certain` | The flow's text or the host's state is enough to keep it on the CPU. |
| `likely` | It rests on a port's name, an unknown version, a log line that names no flow, or another driver's rules. |
| `unknown` | Nothing shows the cause. The fix is the next command to run. |

The rules were read from the source of Open vSwitch 2.9 to 3.7 and of the mlx5 driver in Linux 6.12. None was tried
on a real card. `tests/lab/test_causes.py` and `tests/lab/test_conntrack.py` provoke causes with real OVS and the real
mlx5 driver, on a model of the firmware. With a driver other than mlx5, a refusal by the NIC is no more than `likely`,
unless the flow uses a port that is off the eswitch. A saved dump that names no driver is taken to be from mlx5.

NVIDIA publishes no list of its firmware's syndromes. Those below were read from the kernel patches, driver tests and
bug reports that quote them.
"""
_HEADINGS: dict[Section, str] = {
    "ovs": "Open vSwitch keeps the flow out of tc (`dp:ovs`)",
    "nic": "The NIC refuses the filter (`not_in_hw`)",
    "cpu": "In hardware, yet on the CPU",
    "host": "The host",
    "expected": "Expected traffic",
}


def _section(section: Section) -> Iterator[str]:
    entries = {name: entry for name, entry in CAUSES.items() if entry.section == section}
    yield f"## {_HEADINGS[section]}\n"
    if section == "expected":
        yield "This belongs on the CPU. It is shown with `expected: true`, and is never a finding.\n"
    for name, entry in entries.items():
        yield f"### {name}\n"
        yield f"**{entry.title}.** {entry.when}\n"
        if not entry.expected:
            cases = "".join(f"- Fix ({case}): {fix}\n" for case, fix in entry.fixes.items())
            known = [*entry.messages, *(f"syndrome ({code})" for code in entry.syndromes)]
            phrases = ", ".join(f"`{phrase.strip(': ')}`" for phrase in known)
            yield f"- Fix: {entry.fix}\n{cases}" + (f"- Known in pasted text by: {phrases}\n" if phrases else "")


def render() -> str:
    return "\n".join([_INTRODUCTION, *(part for section in SECTIONS for part in _section(section))])


if __name__ == "__main__":
    print(render(), end="")
