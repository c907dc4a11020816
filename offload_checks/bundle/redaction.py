"""Takes secrets out of every bundle, and on request all that is not known to be safe."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import msgspec

from offload_checks.analysis.assessment import assess
from offload_checks.bundle.archive import BundleError
from offload_checks.bundle.contents import Bundle, Samples
from offload_checks.bundle.fields import Fields
from offload_checks.bundle.members import MEMBERS, MENTION, relevant_lines
from offload_checks.bundle.walk import Place, walk
from offload_checks.doctor import examine
from offload_checks.model.sample import Sample
from store.config import Config
from switchdev.model import Inventory

CONFIG = "config.toml"

_SECRET = re.compile(r'\b(psk|password|passphrase|secret)=(?:"(?:[^"\\]|\\.)*"|[^\s,}]+)')
_SECRET_KEY = re.compile(r"(?:.*[_-])?(?:psk|password|passphrase|secret)")
_REMOVED = "removed"


def without_secrets(bundle: Bundle) -> Bundle:
    """An IPsec tunnel's key is one of its options."""

    def remove(text: str, place: Place) -> str:
        return _REMOVED if _SECRET_KEY.fullmatch(place.key or "") else text

    def clean(sample: Sample) -> Sample:
        return replace(sample, host=replace(sample.host, switch=walk(sample.host.switch, remove)))

    texts = {name: _SECRET.sub(rf"\1={_REMOVED}", text) for name, text in bundle.texts.items()}
    return replace(_with_each_sample(bundle, clean), texts=texts)


def redact(bundle: Bundle, config: Config | None, key: bytes) -> Bundle:
    """`key` decides the addresses' stand-ins. Whoever has it can undo them, so it is random and never stored."""
    verdicts, bundle = _verdicts(bundle), _with_each_sample(bundle, _without_rules)
    fields = _fields_of(bundle, config, key)
    nics = [nic.pci for nic in (bundle.samples.after.host.inventory or Inventory()).nics if nic.may_have_eswitch]
    samples, texts = walk(bundle.samples, fields.rewrite), {}
    for name, text in bundle.texts.items():
        if member := MEMBERS.get(name):
            kept = re.compile(member.kept, re.M)
            texts[name] = fields.text(member.words).redact_around(kept, relevant_lines(member, text, nics))
    if config is not None:
        texts["config.json"] = msgspec.json.format(msgspec.json.encode(walk(config, fields.rewrite))).decode()
    left_out = tuple(name for name in bundle.texts if name not in MEMBERS)
    manifest = replace(walk(bundle.manifest, fields.rewrite), redacted=True, left_out=left_out)
    redacted = Bundle(manifest, samples, texts)
    if _verdicts(redacted) != verdicts:
        raise BundleError(
            "redacting would change the verdicts, probably because a port is named after a word that flows use. "
            "Nothing was written. Take the bundle without --redact."
        )
    return redacted


def _with_each_sample(bundle: Bundle, change: Callable[[Sample], Sample]) -> Bundle:
    before, after = bundle.samples.before, bundle.samples.after
    return replace(bundle, samples=Samples(before and change(before), change(after)))


def _without_rules(sample: Sample) -> Sample:
    origins, survey = (each and each.without_text() for each in (sample.origins, sample.survey))
    return replace(sample, origins=origins, survey=survey)


def _fields_of(bundle: Bundle, config: Config | None, key: bytes) -> Fields:
    samples = [sample for sample in (bundle.samples.before, bundle.samples.after) if sample]
    logs = (text for name, text in bundle.texts.items() if name in MEMBERS and MEMBERS[name].lines)
    names = [
        *bundle.manifest.host.split(".", 1),
        *(flow.in_port for sample in samples for flow in sample.flows),
        *(name for text in logs for groups in MENTION.findall(text) for name in groups),
    ]
    return Fields(
        key, (bundle.manifest, [replace(sample, flows=[]) for sample in samples], config), filter(None, names)
    )


def _verdicts(bundle: Bundle) -> object:
    before, after = bundle.samples.before, bundle.samples.after
    report, examination = assess(before, after), examine(before, after, bundle.manifest.configured)
    return (
        [(each.flow.place, each.cause and (each.cause.id, each.cause.expected)) for each in report.verdicts],
        [(each.origin.setting, each.causes, each.certain, each.flows) for each in report.culprits],
        sorted(each.id for each in report.notices),
        sorted(each.id for each in examination.findings),
        [each.check for each in examination.unchecked],
    )
