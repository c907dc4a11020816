"""Reading a config file into the model, with every error at once.

msgspec stops at the first error, so it is given one value at a time.
"""

from __future__ import annotations

import dataclasses
import json
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from store.annotations import field_types
from store.config import rules, values
from store.config.model import Config
from store.errors import ConfigError

Rules = Callable[[Config], Iterable[rules.Problem]]

SIZE_LIMIT = 1 << 20
WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in double quotes",
    dict[str, Any]: 'a table, such as {name = "value"}',
}
# What word processors and web pages put in place of quotes and spaces.
LOOKALIKES = "\u00a0\u2018\u2019\u201c\u201d"


def load(path: Path, more_rules: Rules | None = None) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except FileNotFoundError:
        raise ConfigError([f"{path}: no such file. Write one with: inhw init > {path}"]) from None
    except OSError as error:
        raise ConfigError([f"{path}: {error.strerror}. Give --config a file that this user can read."]) from error
    if len(data) > SIZE_LIMIT:
        raise ConfigError([f"{path}: over 1 MiB, so not a config. `inhw init` prints one."])
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError([f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8."]) from None
    return parse(text, str(path), more_rules)


def parse(text: str, source: str = "config", more_rules: Rules | None = None) -> Config:
    """`more_rules` checks what only a higher layer knows."""
    try:
        document = msgspec.toml.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        hint = (
            "Retype the curly quotes and non-breaking spaces in it."
            if any(char in text for char in LOOKALIKES)
            else 'Each line is key = value, with text in double quotes, or a heading such as "[[nic]]".'
        )
        raise ConfigError([f"{source}: not valid TOML: {error}. {hint}"]) from None
    problems: list[rules.Problem] = []
    config: Config = _table(Config, document, "", problems)
    # A value that failed is None by now. What the rules say of it would only repeat its own error.
    failed = {where for where, _ in problems}
    found = (*rules.check(config), *(more_rules(config) if more_rules else ()))
    problems += [problem for problem in found if problem[0] not in failed]
    if problems:
        raise ConfigError([f"{source}: {where}: {text}" for where, text in problems])
    return dataclasses.replace(config, source=source)


def accepts(model: Any, key: str, value: object) -> bool:
    """Whether a table of this kind may hold this value, and keeps it as it is spelled."""
    kind = field_types(model)[key]
    problems: list[rules.Problem] = []
    return _value(kind, list(value) if isinstance(value, tuple) else value, key, problems) == value and not problems


def _table(model: Any, table: object, where: str, problems: list[rules.Problem]) -> Any:
    if not isinstance(table, dict):
        heading = where.partition("[")[0]
        form = f"[[{heading}]]" if "[" in where else f"[{heading}]"
        problems.append((where, f"found {table!r}, wanted a table. Put its keys under a {form} heading."))
        return None
    fields = {key: field for field in dataclasses.fields(model) if (key := field.metadata.get("key", field.name))}
    prefix = f"{where}." if where else ""
    for key in table:
        if key not in fields:
            hint = values.suggest(key, fields, f"The keys here are {', '.join(fields)}.")
            problems.append((prefix + (key if key.isprintable() else repr(key)), f"unknown key. {hint}"))
    read = {}
    for key, field in fields.items():
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if waiver := field.metadata.get("required_unless"):
            required = not _value(bool, table.get(waiver, False), waiver, [])
        value = _value(field_types(model)[field.name], table[key], prefix + key, problems) if key in table else None
        if key not in table and required:
            problems.append((prefix + key, f"missing. Add a line {key} = … to this table."))
        if value is not None or required:
            read[field.name] = value
    return model(**read)


def _value(kind: Any, value: object, where: str, problems: list[rules.Problem]) -> Any:
    if get_origin(kind) in (Union, getattr(types, "UnionType", Union)) and type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if dataclasses.is_dataclass(kind):
        return _table(kind, value, where, problems)
    if get_origin(kind) is tuple:
        # One value stands for a list of one: [nic] for [[nic]], or vm_pool = 3.
        items = enumerate(value if isinstance(value, list) else [value])
        read = [_value(get_args(kind)[0], item, f"{where}[{index}]", problems) for index, item in items]
        return None if None in read else tuple(read)
    base, *checks = get_args(kind) if get_origin(kind) is Annotated else (kind,)
    try:
        if isinstance(value, int) and value.bit_length() > 64:  # TOML's limit. An older msgspec fails on more.
            raise ValueError("the number is too large.")
        # Not strict for numbers and truth values: "4" is 4.
        value = msgspec.convert(value, base, strict=base not in (int, float, bool))
        for check in checks:
            value = check(value)
    except msgspec.ValidationError as error:
        wanted = f"Write {WANTED[base]}." if base in WANTED else f"{error}."
        problems.append((where, f"found {value!r}. {wanted}"))
        return None
    except ValueError as error:
        problems.append((where, str(error)))
        return None
    return value
