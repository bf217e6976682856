"""Waiting for a call of the native module, in a thread or on an event loop."""

import asyncio
import functools
import itertools
import select
import sys
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from popq._native import Call, Handle, Inbox

# Python runs signal handlers only between its own steps, so a long wait is made of short ones.
_SLICE_MS = 100


def wait(
    handle: Handle, method: str, arguments: Mapping[str, object], meanwhile: Callable[[], None] | None = None
) -> Any:
    inbox = Inbox() if _has_greenlets() else None
    call = handle.start(method, arguments, inbox)
    wait_a_while = functools.partial(_poll, call, inbox) if inbox else call.wait
    try:
        while (answer := wait_a_while(_SLICE_MS)) is None:
            if meanwhile:
                meanwhile()
    except BaseException:
        call.cancel()
        raise
    return answer[0]


def _has_greenlets() -> bool:
    """Under gevent a wait in native code would stop the whole program, so gevent's `poll` does it."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("select"))


def _poll(call: Call, inbox: Inbox, milliseconds: int) -> tuple[Any] | None:
    poll = select.poll()
    poll.register(inbox.fileno(), select.POLLIN)
    poll.poll(milliseconds)
    return call.wait(0)


class _Bell:
    """Wakes the tasks of one event loop whose calls have ended."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.inbox = Inbox()
        self.numbers = itertools.count()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.inbox.fileno(), self._wake)

    def _wake(self) -> None:
        for number in self.inbox.take():
            if (future := self.waiting.get(number)) and not future.done():
                future.set_result(None)


_bells: WeakKeyDictionary[asyncio.AbstractEventLoop, _Bell] = WeakKeyDictionary()


async def let_signals_in() -> None:
    """Keeps waking the event loop, which a signal does not if the kernel gives it to another thread."""
    while True:
        await asyncio.sleep(_SLICE_MS / 1000)


async def wait_async(handle: Handle, method: str, arguments: Mapping[str, object]) -> Any:
    loop = asyncio.get_running_loop()
    bell = _bells.get(loop) or _bells.setdefault(loop, _Bell(loop))
    number = next(bell.numbers) % 2**32
    call = handle.start(method, arguments, bell.inbox, number)
    ended = bell.waiting[number] = loop.create_future()
    try:
        await ended
    except BaseException:
        call.cancel()
        raise
    finally:
        del bell.waiting[number]
    answer = call.wait(0)
    assert answer is not None, "a call is posted only after its end"
    return answer[0]
