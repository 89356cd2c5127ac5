"""A generated suite has the same verdicts beside neighbours as with plain pytest alone.

`make verdicts` tries many more seeds.
"""

import os
from random import Random

import pytest

SEEDS = range(int(os.environ.get("TEST_SUITE_SEEDS", "2")))
CONFTEST = """
    def pytest_runtest_logreport(report):
        if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
            say(os.environ["RUN"], f"{report.nodeid} {report.outcome} {hasattr(report, 'wasxfail')}")
"""
HEAD = """
import ctypes, rawcuda
CALLS = []

@pytest.fixture(scope="module")
def notes():
    with raw(1): yield []

@pytest.fixture
def broken():
    use(0.5); raise KeyError

def child(gib): subprocess.run([sys.executable, "-c", f"from suitekit import *; use({gib})"], check=True)

def free_gib():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    use(0.01); rawcuda._cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return free.value / 2**30
"""
# Each is a test's arguments and its body. A flaky one fails only at its first call in a process.
KINDS = [
    ("", "pass"),
    ("", "use({gib})"),
    ("", "child({gib})"),
    ("", "use({gib}); assert False"),
    ("", "use({gib}); CALLS.append({n}); CALLS.count({n}) > 1 or len()"),
    ("", "child({gib}); CALLS.append({n}); assert CALLS.count({n}) > 1"),
    ("", "use({gib}); pytest.skip()"),
    ("", "use({gib}); pytest.xfail()"),
    ("", "free_gib() > 18 or pytest.skip(); use({gib})"),
    ("", "\n try: use({gib})\n except MemoryError: pytest.skip()"),
    ("", "\n with pytest.raises(MemoryError): use(30)"),
    ("", "use(30)"),
    ("broken", "pass"),
    ("notes", "use({gib})"),
]
IN_ORDER = [("notes", "notes.append({n}); use({gib}); assert len(notes) % 3")]
MARKS = [""] * 5 + [
    '@pytest.mark.gpu(memory="1GiB")',
    '@pytest.mark.gpu(memory="15GiB")',
    "@pytest.mark.no_gpu",
    "@pytest.mark.multi_gpu",
    "@pytest.mark.xfail",
    "@pytest.mark.xfail(strict=True)",
    "@pytest.mark.skip",
]
NEIGHBOUR = """
    import random, time, leased.client
    draw = random.Random({seed})
    while not said("over"):
        gib = draw.choice([1, 4, 9, 14])
        with leased.client.lease(f"{{gib}}GiB"), raw(gib):
            say("neighbours"); time.sleep(draw.random() / 10)
"""


def generate(random, is_serial):
    kinds = KINDS + IN_ORDER * 3 * is_serial
    tests = [random.choice(kinds) for _ in range(14)]
    if random.random() < 0.3:
        tests[random.randrange(7, 14)] = "", "use({gib}); os._exit(3)"
    if random.random() < 0.25:  # so that some runs exit with 0
        tests = [random.choice(KINDS[:3]) for _ in tests]
    return HEAD + "".join(
        f"\n{random.choice(MARKS)}\ndef test_{n}({arguments}): "
        + body.format(n=n, gib=random.choice([0.1, 2, 5, 9] + [17] * is_serial))
        for n, (arguments, body) in enumerate(tests)
    )


@pytest.mark.variants
@pytest.mark.parametrize("seed", SEEDS)
def test_each_test_and_the_run_end_as_they_do_alone(make_host, seed):
    random = Random(seed)
    host = make_host(random.choice(["24GiB", "24GiB", "2x24GiB"]))
    workers = "-n2" if seed % 2 else "-n0"
    host.write(conftest=CONFTEST, test_it=generate(random, is_serial=workers == "-n0"))
    # One worker, so that the run alone does not depend on which tests happen to meet.
    alone = host.pytest(workers.replace("2", "1"), plugin=False, env={"RUN": "alone"}).ends(None)
    neighbours = [host.python(NEIGHBOUR.format(seed=random.random())) for _ in range(2)]
    host.hears("neighbours")
    for run in ("first", "learned"):
        job = host.pytest(workers, env={"RUN": run}).ends(None)
        assert sorted(host.said(run)) == sorted(host.said("alone")) != [], job.output
        assert job.status == alone.status, job.output
    host.say("over")
    for neighbour in neighbours:
        neighbour.ends()
