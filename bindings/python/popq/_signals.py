"""SIGTERM and Ctrl-C while workers run: the first drains them all, and a second ends their grace."""

import itertools
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from popq._native import Handle

# Each worker, with what the next signals tell it. One handler can interrupt another, but not within `next`.
_workers: dict[Handle, Iterator[str]] = {}
_in_main_thread: set[Handle] = set()
_replaced: dict[int, Any] = {}


@contextmanager
def draining(worker: Handle) -> Iterator[None]:
    """Python lets only the main thread take signals, so a worker in another needs one that runs there."""
    _workers[worker] = itertools.chain(["drain"], itertools.repeat("hurry"))
    try:
        if threading.current_thread() is threading.main_thread():
            _in_main_thread.add(worker)
            _install()
        yield
    finally:
        _workers.pop(worker, None)
        if worker in _in_main_thread:
            _in_main_thread.remove(worker)
            if not _in_main_thread:
                _restore()


def _install() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        # `None` is a handler from outside Python, which could not be put back.
        if number not in _replaced and signal.getsignal(number) not in (None, signal.SIG_IGN):
            _replaced[number] = signal.signal(number, _on_signal)


def _restore() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        if signal.getsignal(number) is _on_signal:
            signal.signal(number, handler)


def _on_signal(number: int, frame: FrameType | None) -> None:
    for worker, orders in _workers.copy().items():
        worker.call(next(orders), {})
    # The program's own handler still runs. Those of Python and of asyncio.run would cut the drain short.
    replaced = _replaced.get(number)
    is_of_asyncio = getattr(getattr(replaced, "func", None), "__module__", None) == "asyncio.runners"
    if callable(replaced) and replaced is not signal.default_int_handler and not is_of_asyncio:
        replaced(number, frame)


def _forget_parent() -> None:
    """A process that a handler forks has no workers, and SIGTERM must end it."""
    _workers.clear()
    _in_main_thread.clear()
    _restore()


os.register_at_fork(after_in_child=_forget_parent)
