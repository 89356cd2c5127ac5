"""What a real driver has been seen to do. Each test runs on the rig too, which holds it to that."""

import signal

import pytest
from harness import GIB, MIB, until


@pytest.mark.parametrize(("visible", "error"), [("", 100), ("7,0", 100), ("0,0", 101)])
def test_after_a_failed_start_cuda_answers_as_if_it_had_never_started(card, visible, error):
    code = """
        import ctypes
        cuda = ctypes.CDLL("libcuda.so.1")
        print(cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
    """
    output = card.python(code, env={"CUDA_VISIBLE_DEVICES": visible}).ends().output
    assert output.split() == [str(error), "3"]


def test_a_new_projects_lease_covers_what_cublas_adds_to_its_context(card):
    card.write(
        test_it="""
        import torch

        @pytest.mark.gpu(memory="1GiB")
        def test_trains():
            say("promised", status()["cards"][0]["holders"][0]["charged_bytes"])
            weights, batch = tensor(1), torch.ones(64, 64, device="cuda", requires_grad=True)
            (batch @ batch).sum().backward()
            free, total = torch.cuda.mem_get_info()
            say("used", total - free)
    """
    )
    card.pytest().has(passed=1)
    [promised], [used] = map(int, card.said("promised")), map(int, card.said("used"))
    assert 1.75 * GIB < used <= promised


def test_the_few_mib_of_each_context_that_no_list_shows_are_not_granted(card):
    for number in range(4):
        card.holding(f"small{number}", "1GiB", holds=1)
    [shown] = card.status()["cards"]
    assert 20 * MIB < shown["outside_bytes"] < 40 * MIB
    assert shown["names_processes"] and not shown["outside"]


def test_a_new_test_waits_for_a_dead_process_that_its_forked_child_keeps_listed(card):
    size = round(card.gib * 0.6)
    victim = card.python(
        f"""
        import leased.client
        with leased.client.lease("{size}GiB"), raw({size}):
            if not os.fork():  # as a data loader's worker, which is slow to notice
                say("forked"); hear("child may go"); os._exit(0)
            hear("never")
        """
    )
    card.hears("forked")
    card.write(test_new=f"def test_new(): use({size})")
    job = card.pytest()
    card.waits("test_new")
    victim.signal(signal.SIGKILL)
    victim.ends(None)
    until(lambda: all(holder["pid"] != victim.pid for holder in card.holders()))
    card.say("child may go")
    assert "run again" not in job.has(passed=1).output
    assert not card.refused()


def test_quick_tests_under_one_lease_are_not_learned_to_leave_their_memory_behind(card):
    card.write(
        test_it="""
        @pytest.mark.parametrize("n", range(40))
        def test_it(n):
            weights = tensor(2)
    """
    )
    for _ in range(2):
        card.pytest().has(passed=40)
    assert not any(size.get("leaves_bytes") for size in card.sizes().values())
