"""Waits in `asyncio`. One descriptor serves all the waits of a loop, and no thread serves any."""

import asyncio
import itertools
import weakref
from collections.abc import Generator
from typing import Any

from . import _native


class _Watcher:
    """Belongs to one loop, which holds it as a reader until the loop is closed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.bell = _native.Bell()
        self.tokens = itertools.count()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self.wake)

    def wake(self) -> None:
        tokens = self.bell.tokens()
        for token in tokens:
            future = self.waiting.get(token)
            if future is not None and not future.done():
                future.set_result(None)
        # Only now, so that after Ctrl-C the loop comes here again.
        self.bell.acknowledge(len(tokens))


# By the identity of their loops, which they keep from being reused.
_watchers: weakref.WeakValueDictionary[int, _Watcher] = weakref.WeakValueDictionary()


def finished(event: _native.Event) -> Generator[Any, None, None]:
    if event.poll():
        return
    loop = asyncio.get_running_loop()
    watcher = _watchers.get(id(loop))
    if watcher is None:
        watcher = _watchers[id(loop)] = _Watcher(loop)
    token = next(watcher.tokens)
    try:
        while _watch := watcher.bell.watch(event, token):
            future = watcher.waiting[token] = loop.create_future()
            yield from future
    finally:
        watcher.waiting.pop(token, None)
