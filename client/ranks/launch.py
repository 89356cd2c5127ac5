"""This process's place among its ranks, from a launcher's variables and from the process tree."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from leased.client.cards import VISIBLE
from leased.processes import all_pids, environment_of, lineage


class _Launcher(NamedTuple):
    """The names of a launcher's variables."""

    rank: str  # on this host
    size: str  # on this host. Without this variable, all ranks are here
    world: str
    run: tuple[str, ...] = ()  # these tell one run from another. Without them, the tree does


_TORCH_RUN = "TORCHELASTIC_RUN_ID", "MASTER_PORT"
_MPI_RUN = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"
_SLURM = _Launcher(
    rank="SLURM_LOCALID",
    size="SLURM_STEP_TASKS_PER_NODE",
    world="SLURM_STEP_NUM_TASKS",
    run=("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_LAUNCHERS = (
    _Launcher("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", _TORCH_RUN),  # torchrun, accelerate
    _Launcher("LOCAL_RANK", "LOCAL_SIZE", "WORLD_SIZE", _TORCH_RUN),  # DeepSpeed
    _Launcher(
        "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE", _MPI_RUN
    ),
    _Launcher("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_SIZE"),  # MPICH, Intel MPI
    _Launcher("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    _SLURM,
    _Launcher("LOCAL_RANK", "", "WORLD_SIZE", _TORCH_RUN),  # a script's own loop
    _Launcher("RANK", "", "WORLD_SIZE", _TORCH_RUN),
)
_NEVER_COPIED = "TORCHELASTIC_RUN_ID", "LOCAL_SIZE"  # so torchrun or DeepSpeed has really run
_THIS_HOST = ("127.0.0.1", "localhost", "::1", "")
_MAX_DIGITS = 7  # no launcher has more ranks, and `int` refuses a very long number


class Launch(NamedTuple):
    """One rank's place among the ranks that a launcher has started on this host."""

    rank: int  # on this host
    size: int
    spans_hosts: bool
    name: str  # the same for all its ranks, and for no other run's
    variables: _Launcher
    is_patient: bool = True  # it waits for ranks that start one by one, or are out of sight

    def may_have_others(self) -> bool:
        """Whether other ranks may yet come: not once the launcher's other processes here have ended.

        A shell in a Slurm step has a rank's variables, though the step's other tasks are over.
        """
        names = self.variables
        starts_together = names.size and names.run != _TORCH_RUN and _find_launcher(names).pid
        if self.is_patient and not starts_together:
            return True
        rank = os.environ[names.rank]
        return any(
            found.get(names.rank, rank) != rank
            and all(found.get(name) == os.environ.get(name) for name in (names.size, *names.run))
            for found in map(environment_of, all_pids())
        )


def find(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """Find this process's place. None if it is the only rank on its host, or inside a lease.

    Launchers may run inside each other. The one that is nearest in the process tree counts.
    """
    if "LEASED_TENANT" in environment or "LEASED_CTEST" in environment:
        return None
    launchers = [names for names in _LAUNCHERS if _number(environment, names.rank) is not None]
    launchers = [names for names in launchers if not _is_copy(names, launchers, environment)]
    launchers.sort(key=lambda names: _find_launcher(names, environment).distance)
    # If a nearer launcher has only this rank here, a bare WORLD_SIZE counts other hosts' ranks.
    is_alone_here = False
    for names in launchers:
        rank, size = _place(names, environment)
        if size > 1 and rank < size and (names.size or not is_alone_here):
            run = "/".join(environment.get(name, "") for name in names.run)
            name = run if run.strip("/") else f"under {_find_launcher(names, environment).pid}"
            world = _number(environment, names.world) or size
            return Launch(rank, size, spans_hosts=world > size, name=name, variables=names)
        if size == 1:
            is_alone_here = True
    return None


def _is_copy(names: _Launcher, launchers: list[_Launcher], environment: Mapping[str, str]) -> bool:
    """Whether these are PyTorch's variables, and a wrapper has only copied MPI's or Slurm's to them."""
    if names.run != _TORCH_RUN or any(name in environment for name in _NEVER_COPIED):
        return False

    def figures(of: _Launcher) -> tuple[int | None, int | None]:
        return _number(environment, of.rank), _number(environment, of.world)

    return any(other.run != _TORCH_RUN and figures(other) == figures(names) for other in launchers)


def _place(names: _Launcher, environment: Mapping[str, str]) -> tuple[int, int]:
    """The rank on this host, and how many are here. The second is 0 if that is unknown."""
    rank = _number(environment, names.rank) or 0
    size = _number(environment, names.size or names.world) or 0
    address = environment.get("MASTER_ADDR", "").strip().lower()
    if names.rank == "RANK" and address not in (*_THIS_HOST, os.uname().nodename.lower()):
        return rank, 0  # the others may all be elsewhere
    has_one_card = "," not in environment.get(VISIBLE, ",")
    overall = _number(environment, "RANK")
    if names.size == "LOCAL_WORLD_SIZE" and has_one_card and size and overall is not None:
        return overall % size, size  # under --virtual-local-rank, every LOCAL_RANK is 0
    return rank, size


class _Ancestor(NamedTuple):
    distance: int
    pid: int  # 0 if it is out of sight, as from a container


def _find_launcher(names: _Launcher, environment: Mapping[str, str] = os.environ) -> _Ancestor:
    """The nearest ancestor without this rank's variables. Those in between are wrappers."""
    distance = 0
    for distance, process in enumerate(lineage(os.getppid())):
        found = environment_of(process.pid)
        if any(found.get(name) != environment.get(name) for name in (names.rank, names.size)):
            return _Ancestor(distance, process.pid)
    return _Ancestor(distance + 1, 0)


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    if name == _SLURM.size:
        text = _tasks_here(text, _number(environment, "SLURM_NODEID") or 0)
    return int(text) if text.isdecimal() and len(text) <= _MAX_DIGITS else None


def _tasks_here(text: str, node: int) -> str:
    """Pick this node's count from Slurm's list, in which `4(x2),2` means 4,4,2."""
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d{1,7})\))?", text):
        node -= int(nodes or 1)
        if node < 0:
            return str(tasks)
    return ""
