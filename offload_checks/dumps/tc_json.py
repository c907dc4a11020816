"""The flower filters and policers in what `tc -j` printed.

A JSON parser would lose them all at the first flaw, and flaws are the rule: several iproute2 releases print
some actions as plain text inside the JSON, and people cut the output short. So this reads the keys and the
brackets, and passes over whatever lies between.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Union

from offload_checks.dumps import limits
from offload_checks.dumps.flower import CLASSIFIERS, Record

_TOKEN = re.compile(r'"(\w{1,40})"\s*:\s*(?:"([^"]{0,256})"|([-\w.]{1,40})|([{\[]))?|([{}\[\]])')
_OPENING = re.compile(r'\[?\s*\{\s*(?:"|$)|\[$')
_INSIDE = re.compile(r'\[\s*\{\s*"(?:protocol|pref|parent|kind|chain|dev|block)"')
_PUNCTUATION = re.compile(r'["{}\[\]]')
_LITERALS = {"true": True, "false": False, "null": None}

_Stack = list[Union[Record, list[object]]]


def json_start(line: str) -> int | None:
    if _OPENING.match(line):
        return 0
    found = _INSIDE.search(line)
    return found.start() if found else None


def may_be_json(line: str) -> bool:
    return " " not in line or bool(_PUNCTUATION.search(line))


def _filters(containers: _Stack) -> list[Record]:
    return [each for each in containers if isinstance(each, dict) and each.get("kind") in CLASSIFIERS]


def _open(stack: _Stack, key: str | None, bracket: str) -> None:
    child: Record | list[object] = {} if bracket == "{" else []
    parent = stack[-1] if stack else None
    if isinstance(parent, list):
        parent.append(child)
    elif parent is not None and key:
        # police prints both of its verdicts under one key.
        parent["conform_action" if key == "control_action" and key in parent else key] = child
    stack.append(child)
    if len(stack) > limits.MAX_DEPTH:
        raise limits.too_deep()


def parse_filters(text: str) -> Iterator[Record]:
    stack: _Stack = []
    for token in _TOKEN.finditer(text):
        key, string, literal, value_bracket, bracket = token.groups()
        if value_bracket or bracket in ("{", "["):
            # The outermost list is not kept, or it would hold every filter until the end.
            if stack or (value_bracket or bracket) == "{":
                _open(stack, key, value_bracket or bracket)
        elif bracket:
            if stack and isinstance(stack[-1], dict) == (bracket == "}"):
                yield from _filters([stack.pop()])
        elif stack and isinstance(record := stack[-1], dict):
            if key == "kind" and string in CLASSIFIERS and (cut_short := _filters(stack)):
                yield from cut_short
                record = {} if record.get("kind") else record
                stack[:] = [record]
            record[key] = string if literal is None else _LITERALS.get(literal, literal)
    yield from _filters(stack)
