"""A stand-in for the `time` module, for tests of timings that must not sleep."""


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
