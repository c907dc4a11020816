"""The script that libvirt runs, in front of a program that works and of one that is broken in each way."""

import subprocess
import sys
from pathlib import Path

import pytest

from agent.installation.contents import HOOK_PROGRAM
from libvirt_hooks import editing, hook
from libvirt_hooks.domain import NAMESPACE, VF_ALIAS, Teaming
from tests.unit.test_vm_pairs import MAC, domain, teamed

CHECKOUT = Path(__file__).parents[2]
SCRIPT = (CHECKOUT / "agent/installation/qemu-hook").read_text()
OPERATIONS = (*hook.OPERATIONS, "prepare", "started", "stopped", "reconnect", "attach", "a-later-one")
PAIRED = editing.enable(domain(), [MAC], Teaming.AGENT)
STRANGERS = [
    domain(),
    domain(devices="<hostdev type='pci'><alias name='ua-gpu'/></hostdev>"),
    domain().replace("<devices>", f"<description>like {NAMESPACE} and {VF_ALIAS}0</description><devices>"),
    "",
]
BROKEN = {
    "removed": (None, 0),
    "forbidden": ("#!/bin/sh\n", 0o644),
    "without-its-python": ("#!/nowhere/python3\n", 0o755),
    "failing": ("#!/bin/sh\necho '<domain'; exit 1\n", 0o755),
    "killed": ("#!/bin/sh\nkill -ALRM $$\n", 0o755),
}


@pytest.fixture
def call(tmp_path):
    program, script = tmp_path / "inhw-hook", tmp_path / "inhw"
    script.write_text(SCRIPT.replace(HOOK_PROGRAM, str(program)))
    script.chmod(0o755)

    def call(operation, xml, text, mode=0o755):
        if text:
            program.write_text(text)
            program.chmod(mode)
        command = [script, "a $vm", operation, "begin", "-"]
        done = subprocess.run(command, input=xml, text=True, capture_output=True, env={"PATH": "/nowhere"}, check=False)
        return done.returncode, done.stdout, done.stderr

    return call


def as_libvirt_quotes(xml):
    return xml.replace('"', "'")


@pytest.mark.parametrize("xml", STRANGERS, ids=["plain", "other-hostdev", "mentions-inhw", "empty"])
def test_nothing_is_run_for_a_domain_without_pairs(call, xml):
    for operation in OPERATIONS:
        assert call(operation, xml, "#!/bin/sh\necho ran >&2; exit 1\n") == (0, "", ""), operation


@pytest.mark.parametrize("quoted", [str, as_libvirt_quotes])
def test_the_program_is_run_only_where_it_has_work(call, quoted):
    def run_for(xml):
        return {each for each in OPERATIONS if call(each, quoted(xml), "#!/bin/sh\necho ran >&2\n") == (0, "", "ran\n")}

    assert run_for(PAIRED) == {"migrate", "restore", "release"}
    assert run_for(teamed()) == set(hook.OPERATIONS)


@pytest.mark.parametrize("program", BROKEN.values(), ids=BROKEN)
def test_a_broken_program_stops_only_a_domain_that_comes_with_a_vf(call, program):
    for operation in OPERATIONS:
        assert call(operation, PAIRED, *program)[:2] == (0, ""), operation
        status, _, errors = call(operation, teamed(), *program)
        stopped = operation in ("migrate", "restore", "start")
        assert (status != 0, "a $vm comes with a VF" in errors) == (stopped, stopped), operation


def test_arguments_and_xml_pass_unchanged_whatever_their_size(call):
    xml = teamed().replace("kept", "100% \\n $(x) `y` *\n  " * 20_000) + "\n"
    echo = '#!/bin/sh\nprintf "%s|" "$@"; command -p cat\n'
    assert call("migrate", xml, echo) == (0, f"a $vm|migrate|begin|-|{xml}", "")


@pytest.mark.parametrize(("xml", "status"), [(PAIRED, 0), (teamed(), 1)], ids=["on-virtio", "with-a-vf"])
def test_the_program_without_its_libraries_fails_only_for_a_vf(xml, status):
    program = "import sys; from libvirt_hooks.hook import main; sys.exit(main())"
    command = [sys.executable, "-S", "-c", program, "web", "migrate", "begin", "-"]
    done = subprocess.run(command, input=xml, text=True, capture_output=True, cwd=CHECKOUT, check=False)
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith("inhw: its installation is broken: No module named")
