"""How runs change a test's record, and two of the client's parsers."""

import operator

import pytest

from leased.client.plugin.judge import shortage
from leased.client.ranks import launch
from leased.core.figures import Measurement
from leased.core.lease import Lease
from leased.core.needs import Need
from leased.core.records import WEEK_SECONDS, Most, Record, record_after
from leased.daemon import wire
from leased.units import GIB

PASSED = Lease(
    id=1,
    sequence=1,
    name="t",
    index=None,
    need=Need(),
    cards=["card"],
    memory_bytes=0,
    exclusive=False,
    alone=False,
    port=0,
    granted_at=0,
    waited_seconds=0,
    before={},
    outcome="passed",
)


def run(gib, week):
    most = Most(gib * GIB, int(gib > 0))
    record = Record((most.peak_bytes,), (most.cards,), seconds=gib + 0.1, fixture_bytes=gib)
    return record._replace(is_counted=not gib, week=week, this_week=most)


def after(record, *runs):
    for gib, week in runs:
        record = record.followed_by(run(gib, week))
    return record


@pytest.mark.parametrize("first", [run(15, 100), Record((15 * GIB,), (1,), 15.1, 15)])
def test_no_number_of_small_legs_erases_a_recent_size(first):
    record = after(first, *[(0, 100), (2, 100)] * 50)
    assert 15 * GIB < record.need().bytes < 17 * GIB
    habits = operator.attrgetter("seconds", "fixture_bytes", "is_counted")
    assert habits(after(first, *[(0, 100)] * 50)) == habits(first)
    exported = record.as_message("p", "t")
    assert wire.learned_size(exported)[2].need().bytes == record.need().bytes


def counted(*runs):
    """A record of these runs, each its GiB and cards, that the meter has seen whole."""
    record = None
    for gib, cards in runs:
        total = (gib + 2) * GIB if cards else 0
        used = Measurement(gib * GIB, cards, is_counted=True, is_whole=True, total_bytes=total)
        record = record_after(record, PASSED, used, WEEK_SECONDS)
    return record


def gib_and_cards(need):
    return need.bytes // GIB, need.count


def test_a_lease_that_can_grow_follows_the_usual_run():
    record = counted((1, 1), (1, 1), (20, 4))
    assert gib_and_cards(record.need()) == (1, 1)
    assert record.need().total_bytes == 3 * GIB
    assert gib_and_cards(record.need(can_repeat=False)) == (22, 4)
    later = counted((1, 1), (20, 4), *[(1, 1)] * 5)
    assert gib_and_cards(later.need(can_repeat=False)) == (1, 1)
    assert gib_and_cards(later.need(is_metered=False)) == (22, 4)


def test_a_test_that_has_grown_for_good_gets_its_new_size():
    assert gib_and_cards(counted((1, 1), (5, 1)).need()) == (5, 1)
    assert gib_and_cards(counted(*[(1, 1)] * 5, *[(5, 2)] * 3).need()) == (5, 2)


@pytest.mark.parametrize("legs", [3, 9])
def test_legs_that_stay_on_the_cpu_do_not_lower_the_usual_run(legs):
    assert gib_and_cards(counted((5, 1), *[(0, 0)] * legs).need()) == (5, 1)


def test_legs_that_stay_on_the_cpu_change_neither_the_usual_run_nor_its_margin():
    runs = (1, 1), (1, 1), (1, 1), (20, 1)
    assert counted(*runs, *[(0, 0)] * 9).need().bytes == counted(*runs).need().bytes
    assert counted((10, 1), (0, 0), (10, 1)).need().bytes == counted((10, 1)).need().bytes


def test_a_test_that_has_left_the_gpu_for_two_weeks_needs_no_card():
    assert after(run(5, 100), (0, 101), (0, 101)).need().count == 1
    assert after(run(5, 100), (0, 101), *[(0, 102)] * 5).need().count == 0


def test_a_failed_run_on_more_cards_lowers_no_size():
    record = counted((10, 1))
    for cards in (2, 3):
        record = record.followed_by(Record((GIB,), (cards,), None, is_counted=True, week=1))
    assert record.need().bytes // GIB == 10


def test_a_size_that_is_imported_raises_the_usual_run_and_never_lowers_it():
    small, large = counted(*[(1, 1)] * 5), counted((5, 2))
    assert gib_and_cards(small.merged(large).need()) == (5, 2)
    assert gib_and_cards(large.merged(small).need()) == (5, 2)


def test_a_size_comes_down_once_two_weeks_of_runs_have_not_needed_it():
    record = after(run(15, 100), *[(2, 100)] * 5, (2, 130))
    assert record.most().peak_bytes == 15 * GIB
    assert after(record, (2, 131)).most().peak_bytes == 2 * GIB


def test_a_test_that_needed_a_card_to_itself_is_tried_again_in_time():
    record = run(1, 100)._replace(needs=1, needs_since=100)
    assert after(record, (1, 104)).needs
    assert not after(record, (1, 105)).needs


@pytest.mark.parametrize(
    "text",
    [
        "ValueError: Free memory on device (9.1/23.6 GiB) on startup is less than desired",
        "ValueError: No available memory for the cache blocks.",
        "ResourceExhaustedError: OOM when allocating tensor with shape[9,9]",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'",
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9",
        "RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED",
        # As an H200 has given them:
        "AcceleratorError: CUDA error: out of memory",
        "DistBackendError: NCCL error\nLast error:\nFailed to CUDA calloc async 24 bytes",
        "OutOfMemoryError: Out of memory allocating 512 bytes (allocated so far: 0 bytes).",
        "CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY",
        "JaxRuntimeError: RESOURCE_EXHAUSTED: Failed to get configs for: 2 out of 2 instructions. "
        "Example failure: \nOut of memory while trying to allocate 17.00MiB with allocator GPU_0_bfc",
    ],
)
def test_each_librarys_words_are_found_however_deep_they_lie(text):
    group, outer = Exception("tasks"), KeyError("its own")
    group.exceptions, outer.__context__ = (TypeError(), RuntimeError(text)), group
    found = shortage.text_of(outer, [])
    assert shortage.ran_out(found) or shortage.found_too_little(found)
    assert not (shortage.ran_out(str(outer)) or shortage.found_too_little(str(outer)))


SLURM = {"SLURM_LOCALID": "1", "SLURM_JOB_ID": "7"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": " 4 ", "WORLD_SIZE": "8"}, (1, 4, True)),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "8", "RANK": "3"}, None),
        ({"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2", "PMI_SIZE": "2"}, (0, 2, False)),
        ({**SLURM, "SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, (1, 2, False)),
        ({**SLURM, "SLURM_NTASKS": "4"}, None),  # a batch script, without srun
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "LocalHost"}, (1, 2, False)),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "another.invalid"}, None),
        (
            {**SLURM, "SLURM_STEP_TASKS_PER_NODE": "2", "LOCAL_RANK": "2", "LOCAL_SIZE": "3"},
            (2, 3, False),
        ),
        (
            {
                **SLURM,
                "SLURM_LOCALID": "0",
                "SLURM_STEP_TASKS_PER_NODE": "1",
                "LOCAL_RANK": "1",
                "LOCAL_WORLD_SIZE": "2",
            },
            (1, 2, False),
        ),
        (
            {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "RANK": "3", "CUDA_VISIBLE_DEVICES": "1"},
            (1, 2, False),
        ),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "RANK": "3"}, (0, 2, False)),
        ({"LOCAL_RANK": "-1", "WORLD_SIZE": "x"}, None),
    ],
)
def test_a_launchers_variables(variables, expected):
    found = launch.find(variables)
    assert (found and found[:3]) == expected


def test_samples_alone_never_let_a_size_come_down():
    record = run(7, 100)
    for week in range(100, 110):
        used = Measurement(GIB, cards=1, is_counted=False, is_whole=True)
        record = record_after(record, PASSED, used, week * WEEK_SECONDS)
    assert record.most().peak_bytes == 7 * GIB
