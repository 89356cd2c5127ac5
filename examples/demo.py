"""`make demo`: three jobs on one emulated card, without leased and then with it.

None uses PyTorch, and one takes eight times the memory that it declares.
"""

import re

from harness import Host, until

WORK = """
    import time, rawcuda

    def work(gib, seconds):
        with rawcuda.hold(gib):
            time.sleep(seconds)
"""
HONEST = """
    @pytest.mark.gpu(memory="9GiB")
    def test_train():
        say("training")
        work(9, 3)

    @pytest.mark.gpu(memory="18GiB")
    def test_large_model(): work(18, 1)
"""
GREEDY = """
    @pytest.mark.gpu(memory="2GiB")
    def test_outgrows():
        say("started")
        until(lambda: len(said("training")) == 2)
        work(16, 2)
"""


def run_jobs(host: Host, plugin: bool) -> bool:
    host.write(test_model=WORK + HONEST, test_kernel=WORK + GREEDY)
    options = " -p leased.client" if plugin else ""
    print(f"$ pytest{options}    (three jobs at once)", flush=True)

    def start(name: str, suite: str):
        return host.pytest("-q", suite, plugin=plugin, env={"LEASED_JOB_NAME": name})

    jobs = {"nightly": start("nightly", "test_kernel.py")}
    host.hears("started")
    jobs |= {name: start(name, "test_model.py") for name in ("pr-101", "pr-102")}
    if plugin:
        until(lambda: sum(bool(holder["used_bytes"]) for holder in host.holders()) >= 2)
        host.waits("test_outgrows")
        print(f"$ leasectl status\n\n{host.ctl('status')}", flush=True)
    for name, job in jobs.items():
        outcome = ", ".join(f"{count} {word}" for word, count in job.outcomes().items())
        cause = re.search(
            r"CUDA error: out of memory|leased: .*?(?=\. Declare|$)", job.output, re.M
        )
        print(f"  {name:<8} {outcome:<20} {cause[0] if cause else ''}".rstrip())
    [card] = host.counters()
    peak = f"{card['peak'] / 2**30:.1f} GiB at most"
    print(f"  The card's own count: {card['refused']} allocations refused, {peak}.\n")
    return all(job.status == 0 for job in jobs.values())


print("This demo needs no GPU. It runs on the rig (tests/gpurig), which emulates a 24 GiB card")
print("that really runs out of memory. The daemon and the pytest jobs are real. They call the")
print("driver without PyTorch, and the nightly job takes 16 GiB where it has declared 2.\n")
print("1. Without leased")
with Host(daemon=False) as unguarded:
    run_jobs(unguarded, plugin=False)
print("2. With leased")
with Host() as guarded:
    raise SystemExit(not run_jobs(guarded, plugin=True))
