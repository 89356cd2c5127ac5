"""What a launcher's variables say of this process's place among its ranks."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

# For each launcher: the rank on this host, how many are here, and how many there are in all.
_LAUNCHERS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"),  # torchrun, accelerate, deepspeed
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_SIZE"),  # MPICH, Intel MPI
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"),
    ("LOCAL_RANK", "", "WORLD_SIZE"),  # a script's own loop
    ("RANK", "", "WORLD_SIZE"),
)
_RUN_NAMES = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_STEP_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_THIS_HOST = ("127.0.0.1", "localhost", "::1", "")


class Launch(NamedTuple):
    rank: int  # on this host
    size: int
    spans_hosts: bool
    name: str  # the same for all its ranks, and for no other run's


def find(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """None for a process that is the only rank on its host."""

    def number(name: str) -> int | None:
        text = environment.get(name, "").strip()
        if name == "SLURM_STEP_TASKS_PER_NODE":
            text = _tasks_here(text, number("SLURM_NODEID") or 0)
        return int(text) if text.isdecimal() and len(text) < 8 else None

    for rank_name, size_name, world_name in _LAUNCHERS:
        rank, world = number(rank_name), number(world_name)
        size = number(size_name) if size_name else world
        address = environment.get("MASTER_ADDR", "").strip().lower()
        if rank_name == "RANK" and address not in (*_THIS_HOST, os.uname().nodename.lower()):
            continue  # the others may all be elsewhere
        if rank is not None and size:
            names = [environment.get(name, "") for name in (*_RUN_NAMES, *_STEP_NAMES)]
            is_named = any(names[: len(_RUN_NAMES)]) or rank_name == "SLURM_LOCALID"
            name = "/".join(names) if is_named else f"children of {os.getppid()}"
            return Launch(rank, size, (world or size) > size, name) if rank < size > 1 else None
    return None


def _tasks_here(text: str, node: int) -> str:
    """Slurm writes 4,4,2 as `4(x2),2`."""
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d{1,7})\))?", text):
        node -= int(nodes or 1)
        if node < 0:
            return str(tasks)
    return ""
