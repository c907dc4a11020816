"""`inhw install` and `inhw uninstall`, in a temporary root."""

import errno
import functools
import json
import os
import subprocess
from pathlib import Path

import msgspec
import pytest

from agent.cli import cli, run
from agent.installation import contents, installer, manifest, manual, tree
from agent.installation.contents import HOOK, File
from tests.unit.test_vm_pairs import teamed

CHECKOUT = Path(__file__).parents[2]
UNIT = "etc/systemd/system/inhw.service"
FIRST_HOOK = (Path(__file__).parent / "data/qemu-hook-0.1.0").read_bytes()
files_of = functools.cache(contents.system_files)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(installer, "system_files", files_of)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def install(root, *more, program="/opt/a/bin/inhw"):
    return run(["install", "--root", str(root), "--executable", str(program), *more])


def uninstall(root, *more):
    return run(["uninstall", "--root", str(root), *more])


def files(root):
    found = (path for path in root.rglob("*") if path.is_symlink() or path.is_file())
    return {name: tree.read(root, name) for name in (str(path.relative_to(root)) for path in found)}


def test_install_rewrites_paths_and_uninstall_takes_all_back(root, capsys):
    assert install(root) == 0
    installed = files(root)
    assert b"\nExecStart=/opt/a/bin/inhw run\n" in installed[UNIT].data
    assert b"=/opt/a/bin/inhw-hook\n" in installed[HOOK].data
    assert b'"/usr/local/lib/udev/inhw-rep' in installed["etc/udev/rules.d/79-inhw-representors.rules"].data
    assert installed[HOOK].mode == installed["usr/local/lib/udev/inhw-representor-name"].mode == 0o755
    assert json.loads(installed["usr/local/share/inhw/monitoring/dashboard.json"].data)
    capsys.readouterr()
    assert install(root) == 0
    assert (capsys.readouterr().out, files(root)) == ("Nothing to do.\n", installed)

    wants = root / "etc/systemd/system/multi-user.target.wants"
    wants.mkdir()
    for unit in ("inhw.service", "other.service"):
        (wants / unit).symlink_to(f"/etc/systemd/system/{unit}")
    assert uninstall(root) == uninstall(root) == 0
    assert list(files(root)) == ["etc/systemd/system/multi-user.target.wants/other.service"]


def test_dry_runs_name_the_files_and_change_nothing(root, capsys):
    assert install(root, "--dry-run") == 0
    assert f"create  {root / UNIT}\n" in capsys.readouterr().out
    assert not list(root.iterdir())
    install(root)
    before = files(root)
    assert uninstall(root, "--dry-run") == 0
    assert f"remove  {root / UNIT}\n" in capsys.readouterr().out
    assert files(root) == before


def test_an_upgrade_replaces_our_files_and_drops_those_no_longer_shipped(root, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(installer, "system_files", lambda *_: {UNIT: File(b"old"), "etc/inhw-gone": File(b"old")})
        install(root)
    assert install(root) == 0
    assert b"inhw run" in files(root)[UNIT].data
    assert "etc/inhw-gone" not in files(root)


def test_an_edited_file_is_never_lost(root, capsys):
    install(root)
    (root / HOOK).write_text("mine")
    before = files(root)
    assert install(root) == 0
    assert f"keep    {root / HOOK} (edited" in capsys.readouterr().out
    assert install(root, program="/opt/b/inhw") == 1
    assert f"{root / HOOK}: edited" in capsys.readouterr().err
    assert files(root) == before

    assert install(root, "--force", program="/opt/b/inhw") == 0
    assert "yours is kept as inhw.~1~" in capsys.readouterr().out
    (root / HOOK).write_text("mine again")
    assert uninstall(root) == 0
    assert f"keep    {root / HOOK} (edited" in capsys.readouterr().out
    assert (root / HOOK).read_text() == "mine again"
    assert uninstall(root, "--force") == 0
    # Not executable, or libvirt would run them.
    assert files(root) == {f"{HOOK}.~1~": File(b"mine", 0o644), f"{HOOK}.~2~": File(b"mine again", 0o644)}


def test_a_masked_unit_stays_masked(root):
    (root / UNIT).parent.mkdir(parents=True)
    (root / UNIT).symlink_to("/dev/null")
    assert (install(root), uninstall(root)) == (1, 0)
    assert files(root) == {UNIT: tree.Symlink("/dev/null")}


def fail_at(monkeypatch, number, error):
    put, calls = tree._put, iter(range(1000))

    def failing(path, entry):
        if next(calls) == number:
            raise error
        put(path, entry)

    monkeypatch.setattr(tree, "_put", failing)


@pytest.mark.parametrize("number", [0, 1, 4])
@pytest.mark.parametrize("job", ["install", "upgrade", "uninstall"])
def test_a_failed_write_leaves_everything_as_it_was(root, monkeypatch, capsys, job, number):
    if job != "install":
        install(root, program="/opt/old/inhw")
    before = files(root), set(root.rglob("*"))
    fail_at(monkeypatch, number, OSError(errno.ENOSPC, "No space left on device"))
    assert (uninstall if job == "uninstall" else install)(root) == 1
    assert "No space left on device. Nothing was changed." in capsys.readouterr().err
    assert (files(root), set(root.rglob("*"))) == before


def test_a_crash_in_an_upgrade_leaves_no_file_looking_edited(root, monkeypatch):
    install(root, program="/opt/old/inhw")
    with monkeypatch.context() as crash:
        fail_at(crash, 3, KeyboardInterrupt())
        crash.setattr(tree, "_restore", lambda *_: None)
        assert install(root) == 130
    assert install(root, program="/opt/third/inhw") == uninstall(root) == 0
    assert not files(root)


@pytest.mark.parametrize(
    "text", ["{", '{"version": 2, "files": {}}', '{"version": 1, "files": {"../inhw": []}}', "[]", "\udcff"]
)
def test_a_damaged_record_stops_both_commands(root, capsys, text):
    install(root)
    (root / manifest.NAME).write_text(text, errors="surrogateescape")
    before = files(root)
    assert (install(root), uninstall(root), files(root)) == (2, 2, before)
    assert "installed.json: damaged" in capsys.readouterr().err


@pytest.mark.parametrize("program", ["inhw", "/opt/a\nb/inhw", '/opt/"/inhw', "/opt/$HOME/inhw"])
def test_a_path_that_systemd_cannot_run_is_refused(root, program):
    assert (install(root, program=program), files(root)) == (2, {})


def test_a_link_out_of_the_root_is_not_followed(root, tmp_path):
    (tmp_path / "outside").mkdir()
    (root / "etc").symlink_to(tmp_path / "outside")
    assert install(root) == 2
    assert not list((tmp_path / "outside").iterdir())


def test_the_system_package_is_left_alone(root, capsys):
    install(root)
    package = files_of(cli, contents.DEBIAN)
    tree.change(root, list(package.items()))
    assert (install(root), uninstall(root, "--force"), uninstall(root)) == (2, 0, 2)
    assert "apt remove inhw" in capsys.readouterr().err
    assert files(root) == package


def test_an_odd_path_reaches_the_unit_and_the_hook(root, tmp_path):
    program = tmp_path / "100% odd/inhw-hook"
    install(root, program=program.with_name("inhw"))
    assert f'ExecStart="{tmp_path}/100%% odd/inhw" run' in (root / UNIT).read_text()
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho ran\n")
    program.chmod(0o755)
    assert subprocess.check_output([root / HOOK, "a vm", "start"], input=teamed().encode()) == b"ran\n"


@pytest.mark.parametrize("program", ["/usr/bin/inhw-hook", "/opt/a/bin/inhw-hook", "'/opt/my tools/inhw-hook'"])
@pytest.mark.parametrize("recorded", [True, False], ids=["from-inhw-install", "left-by-the-deb"])
def test_the_hook_of_the_first_release_is_upgraded(root, monkeypatch, capsys, program, recorded):
    old = File(FIRST_HOOK.replace(b"/usr/bin/inhw-hook", program.encode()), 0o755)
    if recorded:
        with monkeypatch.context() as older:
            older.setattr(installer, "system_files", lambda *_: {HOOK: old})
            install(root)
    else:
        tree.change(root, [(HOOK, old)])
    assert install(root) == 0
    assert f"update  {root / HOOK}\n" in capsys.readouterr().out
    assert files(root)[HOOK] == files_of(cli, contents.LOCAL, "/opt/a/bin/inhw")[HOOK]
    assert [path.name for path in (root / HOOK).parent.iterdir()] == ["inhw"]


@pytest.mark.parametrize("edit", [b"\nlogger hook\nprogram=", b"\nprogram=x; logger hook; program="])
def test_an_edited_hook_of_the_first_release_is_not_overwritten(root, edit):
    edited = {HOOK: File(FIRST_HOOK.replace(b"\nprogram=", edit), 0o755)}
    tree.change(root, list(edited.items()))
    assert (install(root), files(root)) == (1, edited)


def test_the_man_page_has_every_command():
    page = manual.man_page(cli)
    assert all(f'.SS "inhw {name}"' in page for name in cli.list_commands(None))
    assert "\\fB\\-\\-root DIR\\fR" in page
    assert page.isascii()
    assert "\b" not in page


def test_the_wheel_lists_every_monitoring_file():
    wheel = msgspec.toml.decode((CHECKOUT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    shipped = {f"monitoring/{path.name}" for path in (CHECKOUT / "monitoring").iterdir() if path.is_file()}
    assert wheel["force-include"] == {name: f"inhw_data/{name}" for name in {"systemd", *shipped}}
