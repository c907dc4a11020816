"""`re.compile`, put off until the expression is first used."""

from __future__ import annotations

import re
from typing import Any, AnyStr, cast


class Deferred:
    def __init__(self, source: str | bytes, flags: int) -> None:
        self.pattern, self._flags = source, flags

    def __getattr__(self, name: str) -> Any:
        """Python asks only for what the instance lacks, so each method comes this way once."""
        found = vars(self)[name] = getattr(re.compile(self.pattern, self._flags), name)
        return found


def regex(source: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """It has a compiled expression's methods. The functions of `re` don't take it."""
    return cast("re.Pattern[AnyStr]", Deferred(source, flags))
