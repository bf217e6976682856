"""Running a worker or a resolver. Leases, retries and shutdowns are the native module's work."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from popq._handlers import Handlers, Method
from popq._native import Handle
from popq._signals import draining
from popq._waiting import let_signals_in, wait, wait_async

log = logging.getLogger("popq")

Event: TypeAlias = threading.Event | asyncio.Event


class Worker:
    def __init__(
        self, connection: Handle, handler: Callable[[Any], object], method: Method, **options: object
    ) -> None:
        self._heeds_signals = options.pop("signals", None) is not False
        keeps_results = bool(options.pop("results", False)) or method == "resolve"
        self._handlers = Handlers(handler, method, keeps_results, is_timed=options.get("timeout") is not None)
        self._open: Callable[[], Handle] = lambda: connection.call(method, options)
        self._topic = options["topic"]
        self._has_ended = False
        self._report: Any = None

    def run(self, stop: Event | None) -> Any:
        def heed_stop() -> None:
            if stop and stop.is_set():
                self._session.call("drain", {})

        def dispatch() -> None:
            while not self._has_ended:
                heed_stop()
                wait(self._session, "ready", {}, heed_stop)
                self._dispatch()

        with self._start():
            try:
                dispatch()
            except BaseException:
                self._session.call("hurry", {})
                with contextlib.suppress(Exception):
                    dispatch()
                raise
        return self._report

    async def run_async(self, stop: Event | None) -> Any:
        async def heed_stop(stop: Event) -> None:
            while not stop.is_set():
                await (stop.wait() if isinstance(stop, asyncio.Event) else asyncio.sleep(0.1))
            self._session.call("drain", {})

        async def dispatch() -> None:
            while not self._has_ended:
                await wait_async(self._session, "ready", {})
                self._dispatch()

        self._handlers.use_running_loop()
        with self._start() as clean_up:
            if self._heeds_signals:
                clean_up.callback(asyncio.create_task(let_signals_in()).cancel)
            if stop:
                clean_up.callback(asyncio.create_task(heed_stop(stop)).cancel)
            try:
                await dispatch()
            except (Exception, asyncio.CancelledError):
                self._session.call("hurry", {})
                with contextlib.suppress(Exception):
                    await dispatch()
                raise
        await self._handlers.let_tasks_end()
        return self._report

    def _start(self) -> contextlib.ExitStack:
        self._session: Handle = self._open()
        clean_up = contextlib.ExitStack()
        clean_up.callback(self._handlers.close)
        clean_up.callback(self._session.call, "hurry", {})
        if self._heeds_signals:
            clean_up.enter_context(draining(self._session))
        return clean_up

    def _dispatch(self) -> None:
        try:
            events = self._session.call("take", {})
        except Exception:
            self._has_ended = True
            raise
        for ticket, fields in events["started"]:
            self._handlers.begin(self._session, ticket, fields)
        for ticket, _ in events["cancelled"]:
            self._handlers.cancel(ticket)
        for warning in events["warnings"]:
            log.warning("%s: %s", self._topic, warning)
        self._has_ended, self._report = events["ended"], events["report"]
