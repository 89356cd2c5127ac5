"""A stand-in for the `time` module, for tests of timings that must not sleep."""

import asyncio
import contextlib
import selectors


class FakeClock:
    def __init__(self, monkeypatch, *modules):
        self.now = 0.0
        for module in modules:
            monkeypatch.setattr(module, "time", self)

    def monotonic(self):
        return self.now

    def time(self):
        return 1_800_000_000 + self.now

    def sleep(self, seconds):
        assert self.now < 10_000, "it waits for ever"
        self.now += max(seconds, 0.0001)

    def run(self, coroutine):
        """As `asyncio.run`, on a loop that moves this clock where it would wait."""
        selector = selectors.DefaultSelector()
        selector.select = lambda seconds: self.sleep(seconds) or []
        with contextlib.closing(asyncio.SelectorEventLoop(selector)) as loop:
            loop.time = self.monotonic
            try:
                return loop.run_until_complete(coroutine)
            finally:
                loop.run_until_complete(asyncio.sleep(0))  # in which cancelled tasks end


def taking(seconds, result=None, error=None):
    """Stand in for a call that blocks so long. If its `timeout` is shorter, it raises `error`."""

    def call(*arguments, timeout=None, **options):
        if timeout is not None and timeout < seconds:
            raise error
        return result

    return call
