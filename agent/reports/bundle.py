"""What `inhw explain` prints for a bundle: the reports of `check` and `doctor`, from the samples in it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import datetime, timezone

from agent.console.exits import Exit, Failure
from agent.console.layout import plain
from agent.console.terminal import show, show_json
from agent.reports import check, doctor
from offload_checks.analysis.assessment import Report, assess
from offload_checks.analysis.selection import Narrowed, Selection, narrow
from offload_checks.bundle import BundleError
from offload_checks.bundle.archive import damaged
from offload_checks.bundle.contents import Bundle, read
from offload_checks.bundle.memory import bounded_for
from offload_checks.doctor import Examination, examine


def judge(bundle: Bundle) -> tuple[Report, Examination]:
    before, after = bundle.samples.before, bundle.samples.after
    return assess(before, after), examine(before, after, bundle.manifest.configured)


def bundle_lines(bundle: Bundle, report: Report, examination: Examination) -> list[str]:
    manifest = bundle.manifest
    return [
        f"{'Redacted bundle' if manifest.redacted else 'Bundle'} of {manifest.host}, "
        f"taken {taken(bundle)} by inhw {manifest.inhw}",
        *(f"  could not collect {source}: {reason}" for source, reason in manifest.failures.items()),
        *("", "== inhw check ==", ""),
        *check.report_lines(report, show_all=False),
        *("", "== inhw doctor ==", ""),
        *doctor.examination_lines(examination),
    ]


def with_report(bundle: Bundle) -> Bundle:
    """Add the report as this release words it, for a reader who has no inhw."""
    report = "".join(f"{plain(line)}\n" for line in bundle_lines(bundle, *judge(bundle)))
    return replace(bundle, texts={"report.txt": report} | bundle.texts)


@contextmanager
def reading(data: bytes, name: str) -> Iterator[Bundle]:
    """Judge the bundle inside this block, which bounds the memory and blames a fault on the file."""
    try:
        with bounded_for(data):
            yield read(data)
    except BundleError as error:
        raise Failure(Exit.USAGE, plain(f"{name}: {error}")) from error
    except OverflowError as error:
        raise Failure(Exit.USAGE, plain(f"{name}: {damaged(f'a number is out of range: {error}')}")) from error


def explain_bundle(data: bytes, name: str, as_json: bool, selection: Selection | None = None) -> Exit:
    with reading(data, name) as bundle:
        return _explain(bundle, as_json, selection)


def _explain(bundle: Bundle, as_json: bool, selection: Selection | None) -> Exit:
    whole, examination = judge(bundle)
    report = narrow(whole, selection)
    if isinstance(report, Narrowed):
        findings = tuple(each for each in examination.findings if each.subject not in report.unrelated)
        examination = replace(examination, findings=findings)
    if as_json:
        show_json(
            check.report_json(report, show_all=True)
            | {"doctor": doctor.examination_json(examination)}
            | {"bundle": asdict(bundle.manifest) | {"taken": taken(bundle)}}
        )
    else:
        show(bundle_lines(bundle, report, examination))
    return max(check.exit_status(report), doctor.exit_status(examination))


def taken(bundle: Bundle) -> str:
    try:
        return f"{datetime.fromtimestamp(bundle.samples.after.time, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
    except (ValueError, OSError) as error:
        raise damaged(f"its time is out of range: {error}") from error
