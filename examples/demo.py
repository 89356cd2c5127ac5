"""`make demo`: three jobs on one emulated card, without leased and then with it."""

import re

from harness import Host, until

SUITE = """
    import time, rawcuda

    def work(gib, seconds):
        with rawcuda.hold(gib):
            time.sleep(seconds)

    @pytest.mark.gpu(memory="9GiB")
    def test_train(): work(9, 3)

    @pytest.mark.gpu(memory="2GiB")
    def test_forward(): work(2, 1)

    @pytest.mark.gpu(memory="18GiB")
    def test_large_model(): work(18, 2)
"""
JOBS = ("pr-101", "pr-102", "nightly")


def run_jobs(host: Host, plugin: bool) -> bool:
    host.write(test_model=SUITE)
    print(f"$ pytest{' -p leased.client' * plugin}    (three jobs at once)", flush=True)
    jobs = {name: host.pytest("-q", plugin=plugin, env={"LEASED_JOB_NAME": name}) for name in JOBS}
    if plugin:
        until(lambda: sum(bool(holder["used_bytes"]) for holder in host.holders()) == 2)
        host.waits("test_train")
        print(f"$ leasectl status\n\n{host.ctl('status')}", flush=True)
    for name, job in jobs.items():
        outcome = ", ".join(f"{count} {word}" for word, count in job.outcomes().items())
        cause = re.search(r"CUDA error: out of memory|leased: .*", job.output)
        print(f"  {name:<8} {outcome:<20} {cause[0] if cause else ''}".rstrip())
    [card] = host.counters()
    print(
        f"  The card's own count: {card['refused']} allocations refused, {card['peak'] / 2**30:.1f} GiB at most.\n"
    )
    return all(job.status == 0 for job in jobs.values())


print("This demo needs no GPU. It runs on the rig (tests/gpurig), which emulates a 24 GiB card")
print("that really runs out of memory. The daemon and the pytest jobs are real.\n")
print("1. Without leased")
with Host(daemon=False) as unguarded:
    run_jobs(unguarded, plugin=False)
print("2. With leased")
with Host() as guarded:
    raise SystemExit(not run_jobs(guarded, plugin=True))
