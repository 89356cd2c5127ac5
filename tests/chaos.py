"""Kill real jobs and the real daemon at random, on the rig: `make chaos`."""

import argparse
import contextlib
import os
import signal
import time
from collections import Counter
from random import Random

from harness import Host, until

SUITE = """
    import contextlib, time

    @pytest.fixture(scope="class")
    def model():
        with raw(4): yield

    def sized(gib, count=1):
        return pytest.param(gib, count, marks=pytest.mark.gpu(memory=f"{gib}GiB", count=count))

    @pytest.mark.parametrize("gib, count", [sized(g) for g in (1, 2, 3, 5, 8, 13, 21)] + [sized(9, 2)])
    def test_declared(gib, count):
        with raw(gib), raw(gib, 1) if count > 1 else contextlib.nullcontext():
            time.sleep(gib / 100)

    def test_learned(): use(6)

    @pytest.mark.gpu(memory="7GiB")
    def test_child():
        subprocess.run([sys.executable, "-c", "from suitekit import *; use(6)"], check=True)

    @pytest.mark.gpu(memory="10GiB")
    class TestModel:
        @pytest.mark.parametrize("n", range(3))
        def test_it(self, model, n): use(6)
"""
TESTS_IN_SUITE = 13
JOBS_AT_ONCE = 4


def run_chaos(host, seconds, seed):
    random, tally, jobs, harmed = Random(seed), Counter(), [], set()
    host.write(test_chaos=SUITE)
    host.pytest().has(passed=TESTS_IN_SUITE)

    def judge(job):
        if job in harmed:
            job.ends(None).kill_all()
            assert "out of memory" not in job.output and "INTERNALERROR" not in job.output, (
                job.output
            )
        else:
            tally["tests passed"] += job.has(passed=TESTS_IN_SUITE).outcomes()["passed"]

    def kill_daemon():
        host.kill_daemon()
        time.sleep(random.random())
        host.start_daemon()
        tally["daemon kills"] += 1

    def kill_job():
        harmed.add(job := random.choice(jobs))
        job.kill_all()
        tally["job kills"] += 1

    def kill_holder():
        for holder in host.holders()[:1]:
            with contextlib.suppress(ProcessLookupError):
                owners = [job for job in jobs if job.pid == os.getpgid(holder["pid"])]
                if owners:  # only ever a process that this run started
                    harmed.update(owners)
                    os.kill(holder["pid"], signal.SIGKILL)
                    tally["test kills"] += 1

    end = time.monotonic() + seconds
    while time.monotonic() < end or not tally["daemon kills"]:
        for job in [job for job in jobs if job.popen.poll() is not None]:
            jobs.remove(job)
            judge(job)
        while len(jobs) < JOBS_AT_ONCE:
            jobs.append(host.pytest(random.choice(["-n0", "-n0", "-n2"])))
        time.sleep(random.uniform(0, 3))  # when a fault strikes is part of the input
        random.choices([kill_daemon, kill_job, kill_holder, list], [2, 1, 2, 3])[0]()
    jobs.append(host.pytest())
    for job in jobs:
        judge(job)
    until(lambda: not host.holders() and not host.status()["waiting"], "no lease left over")
    assert host.refused() == 0, "an allocation was refused"
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with Host("2x24GiB") as chaotic:
        counts = run_chaos(chaotic, options.seconds, options.seed)
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    print("No refused allocation, no hang, no lease left over.")
