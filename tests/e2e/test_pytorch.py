"""PyTorch's habits: faults, graphs, other allocators, workspaces and other cards."""

import pytest
from harness import GIB, MIB, until

ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


@pytest.mark.parametrize("workers", [(), ("-n1", "--dist=loadfile")], ids=["serial", "xdist"])
def test_a_kernel_that_faults_costs_only_what_it_does_in_plain_pytest(card, workers):
    card.write(
        test_it="""
        import rawcuda, torch

        def test_before(): tensor(1)

        def test_faults():
            weights = tensor(2)
            rawcuda.poison()

        def test_victim(): tensor(3)

        @pytest.mark.no_gpu
        def test_on_the_cpu(): say("after"); hear("finish")
    """
    )
    job = card.pytest(*workers)
    card.hears("after")
    until(lambda: [holder for holder in card.holders() if holder["charged_bytes"] > 2 * GIB])
    card.say("finish")
    output = job.has(passed=3, failed=1).output
    assert "test_it.py::test_faults broke its process with an illegal memory access" in output
    assert "a bug in" not in output and "run again" not in output
    assert list(card.sizes()) == ["test_it.py::test_before"]


def test_a_fault_in_another_thread_is_its_own_tests(host):
    host.write(
        test_it="""
        import rawcuda, threading

        def test_faults():
            thread = threading.Thread(target=rawcuda.poison)
            thread.start(), thread.join()

        def test_after(): pass
    """
    )
    assert "test_faults broke its process" in host.pytest().has(passed=2).output
    assert host.sizes() == {}


def test_a_graphs_pool_is_the_processs_and_not_the_next_tests(card):
    card.write(
        test_it="""
        import torch
        GRAPHS = []

        def capture(gib):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                torch.zeros(gib << 30, dtype=torch.uint8, device="cuda")
            return graph

        @pytest.mark.gpu(memory="9GiB")
        def test_captures(): GRAPHS.append(capture(8))

        @pytest.mark.gpu(memory="3GiB")
        def test_within_its_size():
            tensor(2)
            say("charged", status()["cards"][0]["holders"][0]["charged_bytes"])

        def test_unmarked(): tensor(1)
        def test_drops_it(): GRAPHS.clear()

        @pytest.fixture(scope="module")
        def graph(): return capture(4)

        def test_builds(graph): say("charged", status()["cards"][0]["holders"][0]["used_bytes"])
        def test_replays(graph): graph.replay(); tensor(1)
    """
    )
    assert "warning" not in card.pytest().has(passed=6).output
    with_pool, without = map(int, card.said("charged"))
    assert with_pool > 11 * GIB and without < 6 * GIB
    peaks = card.peaks()
    assert [peaks[name] for name in ("test_unmarked", "test_builds", "test_replays")] == (
        pytest.approx([1, 4, 5], abs=0.1)
    )


@pytest.mark.parametrize(("meter", "runs"), [("on", 1), ("off", 2)])
def test_the_async_allocator_is_held_with_contexts_on_leased_cards_only(make_host, meter, runs):
    host = make_host("4x24GiB")
    host.env["LEASED_METER"] = meter
    host.write(
        test_it="""
        import torch

        def test_new(): tensor(1)

        @pytest.mark.gpu(memory="1GiB")
        def test_outgrows(): say("tried"); tensor(3); say("had it")
    """
    )
    assert 'Declare @pytest.mark.gpu(memory="3GiB")' in host.pytest(env=ASYNC).has(passed=2).output
    assert (len(host.said("tried")), len(host.said("had it"))) == (runs, 1)
    assert [card["contexts"] for card in host.counters()] == [1, 0, 0, 0]
    assert host.peaks() == pytest.approx({"test_new": 1, "test_outgrows": 3}, abs=0.04)


def test_cublass_workspaces_are_a_cost_of_the_process(card):
    card.write(
        test_it="""
        import torch

        @pytest.mark.gpu(memory="1GiB")
        def test_trains():
            say("ran")
            weights, batch = tensor(1), torch.ones(64, 64, device="cuda", requires_grad=True)
            (batch @ batch).sum().backward()
            with torch.cuda.stream(torch.cuda.Stream()):
                batch @ batch
    """
    )
    assert "leased: the test" not in card.pytest("--leased-strict").has(passed=1).output
    assert len(card.said("ran")) == 1
    assert card.peaks()["test_trains"] == pytest.approx(1, abs=32 * MIB / GIB)


def test_a_new_test_that_takes_a_second_card_waits_for_it_and_for_no_third(make_host):
    host = make_host("3x24GiB")
    host.write(
        test_it="""
        def test_two_cards():
            say("tried", os.environ["CUDA_VISIBLE_DEVICES"])
            hear("neighbours")
            weights = tensor(1), tensor(10, device=1)
    """
    )
    job = host.pytest()
    _, second, third = host.hears("tried")[0].split(",")  # a card that answers late is not first
    neighbours = [
        host.python(
            f"""
            import leased.client
            with leased.client.lease("20GiB"):
                say("leased"); hear("go")
                with raw(20): say("in"); hear("release {name}")
            """,
            env={"CUDA_VISIBLE_DEVICES": card},
        )
        for name, card in (("second", second), ("third", third))
    ]
    host.hears("leased", 2)
    host.say("neighbours")
    assert host.waits("test_two_cards")["grows"]
    host.say("go")
    host.hears("in", 2)
    host.say("release second")
    job.has(passed=1)
    host.say("release third")
    for neighbour in neighbours:
        neighbour.ends()
    assert host.refused() == 0
    assert "run again" not in host.pytest().has(passed=1).output


def test_a_two_card_test_that_cannot_run_twice_passes_at_once(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it="""
        started = []

        def test_it():
            assert not started
            started.append(1)
            weights = tensor(1), tensor(1, device=1)
    """
    )
    host.pytest().has(passed=1)
    assert host.sizes()["test_it.py::test_it"]["counts"] == [2]


@pytest.mark.variants
@pytest.mark.parametrize("env", [{}, ASYNC], ids=["native", "async"])
@pytest.mark.parametrize("meter", ["on", "off"])
def test_the_current_device_is_left_alone(make_host, env, meter):
    host = make_host("3x24GiB")
    host.env["LEASED_METER"] = meter
    host.write(
        test_it="""
        import torch

        @pytest.mark.gpu(memory="1GiB", count=2)
        def test_starts_cuda():
            assert torch.ones(1, device="cuda").device.index == 0
            torch.ones(1, device="cuda:1")

        @pytest.mark.gpu(memory="2GiB")
        def test_next(): assert torch.cuda.current_device() == 0
    """
    )
    assert "warning" not in host.pytest(env=env).has(passed=2).output
    assert [card["contexts"] for card in host.counters()] == [1, 1, 0]
