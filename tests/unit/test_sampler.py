import queue

from leased.daemon.driver import Simulated
from leased.daemon.owners import Owners
from leased.daemon.sampler import Sampler


class FailsOnce(Simulated):
    def __init__(self):
        super().__init__("24GiB")
        self.faults = [IndexError("a surprise")]

    def used_bytes(self, uuid):
        if self.faults:
            raise self.faults.pop()
        return 7


def test_sampling_goes_on_after_an_error_that_nobody_foresaw():
    sampler, samples = Sampler(FailsOnce(), Owners()), queue.Queue()
    sampler.watch(["card"], samples.put)
    assert samples.get(timeout=60).cause == "IndexError('a surprise')"
    sampler.request(["card"])
    assert samples.get(timeout=60).used_bytes == 7
    sampler.watch([], samples.put)
