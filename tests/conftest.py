import contextlib
import os
import shutil
import signal
import zlib

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness import GIB, Host, real_card_bytes  # noqa: E402

# One at a time, since each has a daemon of its own and expects the card to be empty.
ON_THE_REAL_CARD = pytest.mark.real_card, pytest.mark.xdist_group("real card")
STALL_SECONDS = 30  # far beyond any stall that a loaded runner has
HOSTS = pytest.StashKey[list]()
LIKE_AN_H200 = (
    "--capability=9.0", "--context-mib=518", "--library-mib=92", "--handle-mib=66",
    "--unlisted-mib=6", "--list-ms=0.3",
)  # fmt: skip

# Hundreds of jobs import PyTorch. This takes a third off each, and leaves the benchmarks as they are.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", KIT_GC_THRESHOLD="50000")

# A shell has its background jobs ignore Ctrl-C, and the jobs of these tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("variants"):
            if item.function in seen:
                item.add_marker("thorough")
            seen.add(item.function)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the hosts of a test that has failed, since a wait that ran out says nothing of why."""
    report = yield
    if report.failed and report.when == "call":
        report.sections += [("host", host.describe()) for host in item.stash.get(HOSTS, ())]
    return report


@pytest.fixture(scope="session")
def checked_meter(tmp_path_factory):
    """A cache folder in which the meter has passed its check, as on a runner that has had a job."""
    with Host(stall_seconds=STALL_SECONDS) as host:
        host.ctl("run", "true")
        return shutil.copytree(host.root / "cache", tmp_path_factory.mktemp("meter") / "cache")


@pytest.fixture
def make_host(request, checked_meter):
    """Half of the tests' jobs write JUnit XML. `TEST_JUNIT=other` makes that the other half.

    A test of a driver or a daemon that falls silent passes `stall_seconds=0`, for the real limits.
    """
    is_odd = zlib.crc32(request.node.name.encode()) % 2 == 1
    usual = {"cache": checked_meter, "junit": is_odd != (os.environ.get("TEST_JUNIT") == "other")}
    usual["stall_seconds"] = STALL_SECONDS
    hosts = request.node.stash[HOSTS] = []
    with contextlib.ExitStack() as stack:

        def make(*arguments, **options):
            hosts.append(stack.enter_context(Host(*arguments, **usual | options)))
            return hosts[-1]

        yield make


@pytest.fixture(params=[False, True], ids=["plain", "junit"])
def either_host(request, make_host):
    """As `host`, once with JUnit XML and once without, for what that could change."""
    return make_host(junit=request.param)


@pytest.fixture
def host(make_host):
    """One emulated 24 GiB card, and a daemon."""
    return make_host()


@pytest.fixture
def unmetered(host):
    """As `host`, for the fallback: PyTorch has a cap, and all else is only sampled."""
    host.env["LEASED_METER"] = "off"
    return host


@pytest.fixture(params=["rig", pytest.param("real", marks=ON_THE_REAL_CARD)])
def card(request, make_host):
    """A host with one card, whose size in GiB is `card.gib`."""
    if request.param == "rig":
        host = make_host("24GiB", *LIKE_AN_H200)
        host.gib = 23.6
    elif size := real_card_bytes():
        host = make_host(None, config="cards = [0]")
        host.env["CUDA_VISIBLE_DEVICES"] = "0"
        host.gib = size / GIB
    else:
        pytest.skip("this machine has no GPU")
    return host
