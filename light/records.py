"""`@dataclass(frozen=True)`, with methods that all classes share in place of six that are compiled for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda function: function


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """The result is a dataclass to `fields`, `replace`, `asdict` and msgspec. It calls no `__post_init__`."""
    made: Any = cls
    made.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would spell out the signature
    own = fields(dataclass(init=False, repr=False, eq=False)(made))
    key = attrgetter("__class__", *(each.name for each in own if each.compare))
    methods: dict[str, Callable[..., object]] = {
        "__init__": _initializer(cls.__name__, own),
        "__eq__": lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented,
        "__hash__": lambda self: hash(key(self)),
        "__repr__": _shown,
        "__setattr__": _refuse,
        "__delattr__": _refuse,
    }
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    return cls


def _initializer(title: str, own: tuple[Field[Any], ...]) -> Callable[..., None]:
    defaults = {each.name: each.default for each in own}
    factories = {each.name: each.default_factory for each in own if each.default is MISSING}

    def initialize(self: object, /, *listed: object, **named: object) -> None:
        given, state = dict(zip(defaults, listed), **named), vars(self)
        state.update(defaults, **given)
        if len(given) != len(listed) + len(named) or len(state) != len(defaults):
            raise TypeError(f"{title}() takes each of {', '.join(defaults)} at most once, and nothing else")
        for name, factory in factories.items():
            if name not in given:
                if factory is MISSING:
                    raise TypeError(f"{title}() needs {name}")
                state[name] = factory()

    return initialize


def _shown(self: Any) -> str:
    values = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(values)})"


def _refuse(_self: object, name: str, *_value: object) -> None:
    raise FrozenInstanceError(f"cannot change the field {name!r}")
