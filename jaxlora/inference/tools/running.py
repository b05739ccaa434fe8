"""Calling users' tools while other threads decode.

As in TRL, plain functions run one at a time on the caller's thread, so that they may use signals, SQLite connections
and global state. Async ones run side by side on the event loop that rewards use.
"""

import asyncio
import contextlib
import functools
import inspect
import queue
import signal
import threading
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax

from jaxlora.inference.functions import calling, started

_AGAIN_SECONDS = 0.1  # Between interruptions of a function that catches them.


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False


class _Late(BaseException):
    """Raised inside a function whose time is up. Its `except Exception` cannot catch this."""


class Runner:
    """For one set of episodes. With `threads`, that many plain functions run at once, each on a thread of its own.

    `beat` is told of each call that ends, since a long queue of slow ones is no hang.
    """

    def __init__(self, threads: int | None = None, beat: Callable[[], None] = lambda: None) -> None:
        self._threads, self._beat = asyncio.Semaphore(threads) if threads else None, beat
        self._inbox: queue.SimpleQueue[Callable[[], Iterable[Any]]] = queue.SimpleQueue()
        self._started: list[Future[Any]] = []
        self.is_closed = False

    def start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        """Start a coroutine that uses `call`. It is cancelled if the caller gives up."""
        self._started.append(future := started(work))
        if self.is_closed:
            future.cancel()
        return future

    def wait(self, awaited: Collection[Future[Any]]) -> None:
        """Until one is done. A caller that has left, as one may who reads a stream, will call no more functions."""
        while not futures.wait(awaited, 1, futures.FIRST_COMPLETED).done:
            if self.is_closed or not threading.main_thread().is_alive():
                raise futures.CancelledError

    async def call(self, subject: str, function: Callable[[], Any], seconds: float | None) -> Outcome:
        """What `function` gives within so many `seconds` of its start."""
        if inspect.iscoroutinefunction(function):
            outcome = attempt(function)
        elif self._threads:
            async with self._threads:
                with calling(subject):
                    outcome = await asyncio.wrap_future(_on_a_thread(function, seconds))
        else:
            done: Future[Outcome] = Future()
            self._inbox.put(functools.partial(_serve, subject, function, seconds, done))
            outcome = await asyncio.wrap_future(done)
        if inspect.isawaitable(outcome.value):
            with calling(subject):
                try:
                    async with asyncio.timeout(seconds) as limit:
                        outcome = Outcome(await outcome.value)
                except (Exception, SystemExit) as error:  # The user's function can raise anything.
                    outcome = Outcome(error=error, timed_out=limit.expired())
        self._beat()
        return outcome

    def beside(self, works: Sequence[Iterable[Any]]) -> Iterator[Any]:
        """The items of `works`, each of which runs on a thread of its own while this thread calls the functions."""
        device, precision, running = jax.config.jax_default_device, jax.config.jax_default_matmul_precision, len(works)  # type: ignore[attr-defined]

        def ended(error: BaseException | None) -> Iterable[Any]:
            nonlocal running
            running -= 1
            if error is not None:
                raise error
            return ()

        def run(work: Iterable[Any]) -> None:
            failure = None
            try:
                with jax.default_device(device), jax.default_matmul_precision(precision):
                    for item in work:
                        if self.is_closed:
                            return
                        self._inbox.put(functools.partial(list, [item]))
            except BaseException as error:
                failure = error
            self._inbox.put(functools.partial(ended, failure))

        for work in works:
            threading.Thread(target=run, args=[work], name="jaxlora-turns").start()
        try:
            while running:
                yield from self._inbox.get()()
        except BaseException:
            self.is_closed = True
            for future in self._started[:]:
                future.cancel()
            raise

    def finish(self, works: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
        """The results of coroutines that use `call`."""
        return list(self.beside([map(Future.result, list(map(self.start, works)))]))


def attempt(function: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(function())
    except (Exception, SystemExit) as error:  # The user's function can raise anything.
        return Outcome(error=error)


def _serve(subject: str, function: Callable[[], Any], seconds: float | None, done: Future[Outcome]) -> Iterable[Any]:
    if done.set_running_or_notify_cancel():
        with calling(subject):
            if seconds is None:
                outcome = attempt(function)
            elif threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill"):
                outcome = _interrupted(function, seconds)
            else:
                outcome = _on_a_thread(function, seconds).result()
        done.set_result(outcome)
    return ()


def _interrupted(function: Callable[[], Any], seconds: float) -> Outcome:
    """A signal ends both a wait and an endless loop. SIGALRM is left to the function itself."""
    ended, is_running, is_late = threading.Event(), False, False

    def interrupt(*_: object) -> None:
        nonlocal is_late
        if is_running:
            is_late = True
            raise _Late

    def watch(thread: int) -> None:
        wait = seconds
        while not ended.wait(wait):
            signal.pthread_kill(thread, signal.SIGURG)
            wait = _AGAIN_SECONDS

    previous, outcome = signal.signal(signal.SIGURG, interrupt), Outcome()
    try:
        with contextlib.suppress(_Late):
            is_running = True
            threading.Thread(target=watch, args=[threading.get_ident()], name="jaxlora-timeout", daemon=True).start()
            try:
                outcome = attempt(function)
            finally:
                is_running = False
    finally:
        ended.set()
        signal.signal(signal.SIGURG, signal.SIG_DFL if previous is None else previous)
    return Outcome(timed_out=True) if is_late else outcome


def _on_a_thread(function: Callable[[], Any], seconds: float | None) -> Future[Outcome]:
    """A thread cannot be ended, so one whose time is up is left to itself."""
    done: Future[Outcome] = Future()
    outcomes: list[Outcome] = []

    def supervise() -> None:
        thread = threading.Thread(target=lambda: outcomes.append(attempt(function)), name="jaxlora-tool", daemon=True)
        thread.start()
        thread.join(seconds)
        done.set_result(outcomes[0] if outcomes else Outcome(timed_out=True))

    done.set_running_or_notify_cancel()
    threading.Thread(target=supervise, name="jaxlora-timeout", daemon=True).start()
    return done
