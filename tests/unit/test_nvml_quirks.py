"""What the driver's module makes of NVML's answers."""

import contextlib
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
from fake_clock import FakeClock, taking

from leased.driver import nvidia
from leased.units import GIB, MIB


@pytest.fixture
def library(monkeypatch):
    """NVML's bindings, for one healthy card."""
    library = mock.Mock(NVMLError=OSError)
    library.nvmlDeviceGetUUID.return_value = "GPU-0"
    library.nvmlDeviceGetMigMode.return_value = None
    library.nvmlDeviceGetCudaComputeCapability.return_value = 8, 0
    library.nvmlDeviceGetMemoryInfo.return_value = SimpleNamespace(total=GIB, reserved=0, free=GIB)
    library.nvmlDeviceGetFieldValues.return_value = None
    library.nvmlDeviceGetRemappedRows.return_value = 0, 0, False, False
    monkeypatch.setattr(nvidia.bindings, "load", lambda: library)
    return library


@pytest.mark.parametrize(
    ("major", "workspace_mib", "context_mib"), [(8, 0, 0), (9, 96, 950), (11, 96, 950), (12, 96, 0)]
)
def test_newer_cards_are_charged_for_libraries(library, major, workspace_mib, context_mib):
    library.nvmlDeviceGetCudaComputeCapability.return_value = major, 0
    [card] = nvidia.Nvml().describe(0)
    assert card.workspace_bytes == workspace_mib * MIB
    assert card.least_context_bytes == context_mib * MIB


@pytest.mark.parametrize(("used_mib", "pids"), [(116, [1]), (117, [1, 2])])
def test_graphics_are_listed_only_if_over_16_mib_is_unexplained(library, used_mib, pids):
    nvml = nvidia.Nvml()
    nvml._list = lambda handle, kind: {1: 100 * MIB} if kind == "Compute" else {2: MIB}
    assert list(nvml.processes(nvml.describe(0)[0], used_mib * MIB)) == pids


def test_a_cards_sickness_is_asked_for_twice_a_second(library, monkeypatch):
    clock, nvml = FakeClock(monkeypatch, nvidia), nvidia.Nvml()
    [card] = nvml.describe(0)
    assert not nvml.health(card).sickness
    library.nvmlDeviceGetRemappedRows.return_value = 0, 1, True, False
    for clock.now, is_sick in ((0.4, False), (0.6, True)):
        assert bool(nvml.health(card).sickness) == is_sick


def test_a_pid_that_mpss_server_once_had_is_not_taken_for_it(library, monkeypatch):
    nvml, commands = nvidia.Nvml(), {}
    [card] = nvml.describe(0)
    library.nvmlDeviceGetComputeMode.return_value = library.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    monkeypatch.setattr(nvidia, "read_process", lambda pid: SimpleNamespace(command=commands[pid]))
    nvml._list = lambda handle, kind: dict.fromkeys(commands, MIB) if kind == "Compute" else {}
    for listed, is_shared in (({7: "nvidia-cuda-mps"}, True), ({}, False), ({7: "python"}, False)):
        commands.clear()
        commands.update(listed)
        nvml.processes(card, 0)
        assert nvml.health(card).takes_one_process != is_shared


@pytest.mark.parametrize(("seconds", "works"), [(59, True), (61, False)])
def test_a_trial_context_has_a_minute(library, monkeypatch, seconds, works):
    done, late = SimpleNamespace(returncode=0), subprocess.TimeoutExpired("", 0)
    monkeypatch.setattr(subprocess, "run", taking(seconds, done, late))
    nvml = nvidia.Nvml()
    assert nvml.try_context(nvml.describe(0)[0]) == works


@pytest.mark.parametrize(("count", "fits"), [(4096, True), (4097, False)])
def test_one_call_has_room_to_list_4096_processes(library, count, fits):
    nvml = nvidia.Nvml()
    nvml._library = mock.Mock(
        nvmlDeviceGetComputeRunningProcesses_v3=lambda card, room, found: 7 * (len(found) < count)
    )
    with contextlib.nullcontext() if fits else pytest.raises(OSError):
        nvml._list(None, "Compute")


def test_cards_with_nvlink_are_closer_than_any_without(library):
    nvml = nvidia.Nvml()
    [card] = nvml.describe(0)
    library.nvmlDeviceGetTopologyCommonAncestor.side_effect = 50, 0  # the furthest, and the closest
    library.nvmlDeviceGetP2PStatus.side_effect = 0, 1
    assert nvml.distance(card, card) < nvml.distance(card, card)
