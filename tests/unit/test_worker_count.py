"""What `-n auto` comes to, within a container's limits."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from leased.client import resources
from leased.client.plugin.xdist.worker_count import WorkerCount
from leased.protocol import Card, LearnedSize, Welcome
from leased.units import GIB


@pytest.fixture
def groups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "GROUPS", tmp_path)
    monkeypatch.setattr(resources, "OWN_GROUPS", tmp_path / "own")

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def limits(*sizes, cards=1, ram_bytes=0):
    welcome = Welcome(order=["c"] * cards, context_bytes=GIB // 2, ram_bytes=ram_bytes)
    link = SimpleNamespace(welcome=welcome, converse=lambda exchange: list(sizes))
    tenant = SimpleNamespace(link=link, card=lambda uuid: Card(capacity_bytes=24 * GIB))
    return list(WorkerCount(tenant, [], print)._limits(cores=64).values())


def size(gib, count, seconds):
    return LearnedSize(name=str(gib), peak_bytes=[gib * GIB], counts=[count], seconds=seconds)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/runner/job",
            {
                "runner/cpu.max": "250000 100000",
                "runner/job/cpu.max": "max 100000",
                "runner/memory.max": "max",
                "runner/job/memory.max": GIB,
            },
        ),
        (  # a container is shown only its own group, under the host's name for it
            "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
            {
                "cpu/cpu.cfs_quota_us": 250000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": GIB,
            },
        ),
    ],
)
def test_a_containers_limits_count(groups, own, files):
    groups(own, files)
    assert limits(size(0, 0, 1), ram_bytes=GIB // 4) == [64, 3, 4]
    assert limits(size(0, 0, 1)) == [64, 3, 0.5]


def test_the_cards_hold_a_context_and_the_usual_test_for_each_worker(groups):
    groups("0::/", {})
    assert limits()[-1] == 12
    assert limits(size(20, 1, 1), size(0, 0, 9))[-1] == 10
    assert limits(size(20, 2, 1), cards=4)[-1] == 3


def test_cpu_legs_and_a_test_that_never_passed_still_count_as_gpu_tests(groups):
    groups("0::/", {})
    legs = LearnedSize(peak_bytes=[14 * GIB, 0, 0], counts=[1, 0, 0], seconds=1)
    assert limits(legs)[-1] == limits(size(14, 1, None))[-1] == 2


def test_a_child_does_not_double_the_ram_that_a_process_is_taken_to_need():
    code = "import subprocess; from leased.client.resources import peak_ram_bytes as peak\n"
    code += "held = b'x' * 2**27; before = peak(); subprocess.run('true'); print(peak() / before)"
    assert float(subprocess.check_output([sys.executable, "-c", code])) < 1.1
