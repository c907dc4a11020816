"""The types of a class's fields, as values."""

import sys
from functools import cache
from typing import Any, get_type_hints

if sys.version_info < (3, 10):
    import eval_type_backport

    eval_type_backport.install_patch()  # or `X | None` could not be evaluated


@cache
def field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)
