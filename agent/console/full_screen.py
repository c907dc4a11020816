"""The full-screen terminal of `inhw top`."""

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

Draw = Callable[[int, int], Sequence[str]]  # gives the lines for a height and a width


@contextlib.contextmanager
def full_screen() -> Iterator[Callable[[Draw, float], bool]]:
    """Gives a function that shows a frame for some seconds, and returns False if the user asked to quit."""
    console = Console()
    keys = [sys.stdin.fileno()] if sys.stdin is not None and sys.stdin.isatty() else []
    with contextlib.ExitStack() as stack:
        # Leave through the stack, or the terminal stays without echo and cursor.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        for descriptor in keys:
            stack.callback(termios.tcsetattr, descriptor, termios.TCSAFLUSH, termios.tcgetattr(descriptor))
            tty.setcbreak(descriptor)
        view = stack.enter_context(console.screen())

        def present(draw: Draw, seconds: float) -> bool:
            deadline, size = time.monotonic() + seconds, None
            while True:
                if console.size != size:
                    size = console.size
                    view.update(_styled(draw(size.height, size.width)))
                left = deadline - time.monotonic()
                if select.select(keys, [], [], min(max(left, 0), 0.25))[0]:
                    typed = os.read(keys[0], 64)
                    if not typed or b"q" in typed.lower():
                        return False
                if left <= 0:
                    return True

        yield present


def _styled(lines: Sequence[str]) -> Text:
    text = Text(no_wrap=True, overflow="ellipsis")
    for above, line in zip([None, *lines], lines):
        style = "bold" if above is None else "reverse" if above == "" else ""
        text.append(line + "\n", style)
    return text
