"""A bug of leased's own, or a library that has changed, must cost a user as little as it can."""

import sys

import pytest
from simulation.replay import replay

from leased.core import ledger

SUITE = """
    @pytest.fixture(scope="module")
    def model():
        with raw(1): yield

    def held(): return any(holder["id"] for holder in status()["cards"][0]["holders"])

    @pytest.mark.parametrize("n", range(2))
    def test_passes(model, n): assert held()

    def test_fails(): assert not held()

    @pytest.mark.skip
    def test_skipped(): pass
"""
PLUGIN = "import leased.client.plugin.xdist.worker\nfrom leased.client import footprint, plugin\n"


@pytest.mark.variants
@pytest.mark.parametrize(
    ("place", "workers"),
    [
        ("plugin.declare.declarations._read_marks", "-n0"),
        ("plugin.queue.plan._chunks", "-n0"),
        ("plugin.run.fixtures._name", "-n0"),
        ("plugin.run.single_run.Run.note", "-n0"),
        ("plugin.run.single_run.Run.finish", "-n1"),
        ("plugin.judge.shortage.text_of", "-n0"),
        ("plugin.judge.attempts.Attempts.conclude", "-n0"),
        ("footprint.Footprint.begin", "-n1"),
    ],
)
def test_after_a_bug_in_the_plugin_tests_keep_their_leases_and_outcomes(host, place, workers):
    host.write(conftest=f"{PLUGIN}{place} = None", test_it=SUITE)
    output = host.pytest(workers).has(passed=2, failed=1, skipped=1).output
    assert output.count("leased: a bug in the plugin") == 1
    assert "INTERNALERROR" not in output


@pytest.mark.parametrize(
    "place", ["plugin.xdist.worker.Worker._nearest_free", "leased.client.compat.xdist.Taken"]
)
def test_a_bug_in_dispatch_stops_the_run_and_says_so(host, place):
    host.write(conftest=f"{PLUGIN}{place} = None", test_it=SUITE)
    job = host.pytest("-n2").ends(None)
    assert job.status in (1, 2)
    assert "leased: a bug in the plugin" in job.output and "INTERNALERROR" not in job.output


# The library itself still finds the name, as it would if it had only been renamed.
HIDE = """
from leased.client import compat

def as_if_renamed(owner, name):
    if name == {name!r}:
        raise AttributeError(name)
    return getattr(owner, name)

compat.getattr = as_if_renamed
"""


@pytest.mark.variants
@pytest.mark.parametrize(
    ("name", "effect"),
    [
        ("evaluate_skip_marks", "skipped tests wait"),
        ("_setupstate", "shared fixtures are not tracked"),
        ("_inner_hookexec", "no test runs again"),
        ("reorder_items", "xdist distributes"),
        ("send_runtest_some", "xdist distributes"),
        ("sendevent", "xdist distributes"),
    ],
)
def test_a_missing_private_name_turns_its_feature_off_in_one_line(host, name, effect):
    host.write(conftest=HIDE.format(name=name), test_it=SUITE)
    output = host.pytest("-n2").has(passed=2, failed=1, skipped=1).output
    [line] = [line for line in output.splitlines() if line.startswith("leased: this ")]
    assert name in line and effect in line


def test_without_one_of_pytorchs_private_names_it_is_measured_like_any_library(host):
    host.write(
        early="import torch\ndel torch._C._cuda_setMemoryFraction",
        test_it='@pytest.mark.gpu(memory="1GiB")\ndef test_it(): weights = tensor(2); status()',
    )
    output = host.pytest("-p", "early").has(passed=1).output
    assert "this PyTorch has no _cuda_setMemoryFraction" in output
    assert "the test used 2 GiB under a lease of 1 GiB" in output


FAULTY = """
from leased.core import ledger
from leased.daemon import main, recorder

def wanted_bytes(state, tenant, card, test, need, right=ledger.wanted_bytes):
    assert test.name != "fatal", "a planted bug"
    return right(state, tenant, card, test, need)

ledger.wanted_bytes = wanted_bytes
"""


@pytest.mark.parametrize("events_kept", [5000, 3])
def test_if_the_core_raises_the_daemon_leaves_a_file_that_replays_it(
    make_host, monkeypatch, events_kept
):
    host = make_host(daemon=False)
    code = f"{FAULTY}recorder.EVENTS_KEPT = {events_kept}\nmain.main()"
    faulty = host.start(sys.executable, "-c", code, "--state-dir", host.state)
    faulty.prints(" serves ")
    host.write(
        test_it="def test_one(): use(1)\n@pytest.mark.gpu(memory='15GiB')\ndef test_two(): say('in'); hear('go')"
    )
    job = host.pytest()
    host.hears("in")
    for _ in range(8):
        host.status()
    fatal = host.lease("fatal", "15GiB", holds=15)
    assert "last-events.jsonl" in faulty.ends(1).output
    host.start_daemon()
    assert [holder["name"] for holder in host.holders()] == ["test_it.py::test_two"]
    host.say("go")
    host.release("fatal")
    job.has(passed=2), fatal.ends()

    file = host.state / "last-events.jsonl"
    status = replay(file).view.cards(0, 0)[0]
    assert [holder.name for holder in status.holders] == ["test_it.py::test_two"]
    assert len(file.read_text().splitlines()) < 2 * events_kept + 10
    monkeypatch.setattr(ledger, "wanted_bytes", ledger.wanted_bytes)
    exec(FAULTY, {})
    with pytest.raises(AssertionError, match="a planted bug"):
        replay(file)
