"""The meter under each framework. What the rig cannot run is skipped without a real card."""

import importlib.util

import pytest
from harness import GIB

ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]


def on_a_real_card(card, package="torch"):
    if card.is_rig:
        pytest.skip("the rig cannot run this")
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


def grows_and_is_capped(card, body, gib=2, **env):
    """`body` holds so much at its peak. It grows to that, and is refused it under a hard cap."""
    card.write(test_it=f'@pytest.mark.gpu(memory="512MiB")\ndef test_it():\n say("ran"); {body}')
    output = card.pytest(env=env).has(passed=1).output
    assert "no meter" not in output and "under a lease of 512 MiB" in output
    [size] = card.sizes().values()
    assert size["allocator_only"], "the samples have shown memory that the meter did not count"
    assert gib <= size["peak_bytes"][0] / GIB < 2 * gib + 1 and len(card.said("ran")) == 1
    assert "met the cap" in card.pytest("--leased-strict", env=env).has(failed=1).output


@pytest.mark.variants
@pytest.mark.parametrize("settings", ALLOCATORS)
def test_pytorchs_allocators(card, settings):
    grows_and_is_capped(card, "tensor(2)", PYTORCH_CUDA_ALLOC_CONF=settings)


def test_a_lease_grows_while_a_graph_is_captured(card):
    body = """import torch; graph = torch.cuda.CUDAGraph()
 with torch.cuda.graph(graph): ones = tensor(2)
 graph.replay(); torch.cuda.synchronize()"""
    grows_and_is_capped(card, body)


def test_pytorchs_profiler_still_sees_kernels(card):
    on_a_real_card(card)
    body = """import torch
 with torch.profiler.profile() as run: tensor(2); torch.cuda.synchronize()
 assert any(event.device_type.name == "CUDA" for event in run.events())"""
    grows_and_is_capped(card, body)


def test_nccl(card):
    on_a_real_card(card)
    body = """import torch.distributed as dist
 dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
 ones = tensor(2); dist.all_reduce(ones); assert ones[-1].item() == 1; dist.destroy_process_group()"""
    grows_and_is_capped(card, body)


def test_cupy(card):
    on_a_real_card(card, "cupy")
    grows_and_is_capped(card, "import cupy; assert int(cupy.ones(2 << 30, 'uint8')[-1]) == 1")


def test_jax(card):
    on_a_real_card(card, "jax")
    body = "import jax.numpy as np; ones = np.ones(1 << 29); assert ones.device.platform == 'gpu'"
    grows_and_is_capped(card, f"{body}; assert ones[-1] == 1")
