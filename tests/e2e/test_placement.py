"""Which cards a job gets."""

import pytest
from harness import GIB, needs_pytorch

STARTS_CUDA = "import rawcuda\nCARDS = rawcuda.device_count()"
HOLD_TOGETHER = """
    @pytest.mark.gpu(memory="15GiB")
    def test_it(gpu_lease):
        import conftest
        assert conftest.CARDS == 2
        with raw(15):
            say("card", gpu_lease.cards[0])
            meet("both", 2)
"""


def test_jobs_spread_over_the_cards_even_when_a_conftest_starts_cuda(make_host):
    host = make_host("2x24GiB")
    host.write(conftest=STARTS_CUDA + "\nmeet('started', 2)", test_it=HOLD_TOGETHER)
    for job in [host.pytest(), host.pytest()]:
        job.has(passed=1)
    assert sorted(host.said("card")) == ["0", "1"]
    assert [card["peak"] // GIB for card in host.counters()] == [15, 15]
    assert host.refused() == 0


def test_without_the_plugin_both_jobs_take_the_first_card(make_host):
    host = make_host("2x24GiB")
    host.write(
        conftest=STARTS_CUDA,
        test_it="""
        def test_it():
            try:
                with raw(15):
                    meet("both", 2)
            finally:
                say("both")
    """,
    )
    jobs = [host.pytest(plugin=False) for _ in range(2)]
    assert sorted(job.ends(None).status for job in jobs) == [0, 1]
    assert host.refused() == 1


def test_inherited_visible_devices_limit_the_cards(make_host):
    host = make_host("3x24GiB")
    uuid = host.status()["cards"][2]["uuid"]
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="2GiB")
        def test_it(gpu_lease):
            import rawcuda
            use(2)
            say("got", (gpu_lease.cards, rawcuda.device_count()))
    """
    )
    for visible in ("2", uuid, uuid[:12], " 2, 7"):
        host.pytest(env={"CUDA_VISIBLE_DEVICES": visible}).has(passed=1)
    assert host.said("got") == ["((2,), 1)"] * 4
    assert [card["contexts"] for card in host.counters()] == [0, 0, 4]
    assert "names none of" in host.pytest(env={"CUDA_VISIBLE_DEVICES": "7"}).ends(4).output


def test_a_conftest_that_sets_the_visible_devices_wins(make_host):
    host = make_host("2x24GiB")
    host.write(
        conftest="def pytest_configure(): os.environ['CUDA_VISIBLE_DEVICES'] = '1,0'",
        test_it='@pytest.mark.gpu(memory="15GiB")\ndef test_it(): use(15)',
    )
    host.holding("hog", "15GiB", holds=15, env={"CUDA_VISIBLE_DEVICES": "1"})
    job = host.pytest()
    host.waits("test_it")
    host.release("hog")
    job.has(passed=1)
    assert [(card["contexts"], card["refused"]) for card in host.counters()] == [(0, 0), (2, 0)]


def test_a_context_made_during_collection_is_leased_once_it_is_known(host):
    host.write(conftest="use(0.1)", test_it="@pytest.mark.no_gpu\ndef test_it(): pass")
    host.pytest().has(passed=1)
    host.holding("hog", "23GiB", holds=23)
    job = host.pytest()
    host.waits("(collection)")
    host.release("hog")
    job.has(passed=1)
    assert host.refused() == 0


def test_cards_are_granted_together_with_a_port_and_the_hosts_environment(make_host):
    host = make_host("2x48GiB", config="[multi_gpu_environment]\nNCCL_P2P_DISABLE = 1")
    host.write(
        test_ddp="""
        import socket

        @pytest.mark.gpu(memory="20GiB", count=2)
        def test_ddp(gpu_lease):
            assert os.environ["NCCL_P2P_DISABLE"] == "1"
            assert int(os.environ["MASTER_PORT"]) == gpu_lease.port
            address = os.environ["MASTER_ADDR"], gpu_lease.port
            with raw(20, 0), raw(20, 1), socket.create_server(address):
                meet("both", 2)
    """
    )
    host.holding("hog", "40GiB", holds=40)
    jobs = [host.pytest(), host.pytest()]
    host.waits("test_ddp")
    assert [
        holder["name"] for holder in host.holders() if "test_ddp" in holder.get("name", "")
    ] == []
    host.release("hog")
    for job in jobs:
        job.has(passed=1)
    assert host.refused() == 0


def test_on_mixed_cards_a_job_starts_where_its_largest_test_fits(make_host):
    host = make_host("24GiB,80GiB")
    host.write(
        conftest=STARTS_CUDA,
        test_mixed="""
            def test_small(): use(1)
            def test_large(): use(60)
        """,
        test_light="""
            def test_light(gpu_lease):
                use(1)
                say("card", gpu_lease.cards)
        """,
    )
    for _ in range(2):
        host.pytest("test_mixed.py").has(passed=2)
        host.pytest("test_light.py", "--leased-project=light").has(passed=1)
    assert host.said("card") == ["(1,)", "(1,)"]  # as it would be alone
    for _ in range(2):
        host.ctl(
            "run", "--project=own", "--name=x", "python", "-c", "from suitekit import *; use(1)"
        )
    assert host.counters()[0]["contexts"] == 1  # a command may have any kind, once it is known
    assert host.refused() == 0


def test_the_config_chooses_the_cards(make_host):
    host = make_host("2x24GiB", config="cards = [1]")
    host.holding("one", "1GiB", holds=1)
    assert [card["contexts"] for card in host.counters()] == [0, 1]
    refused = host.ctl("run", "--", "true", env={"CUDA_VISIBLE_DEVICES": "0"}, status=2)
    assert "the daemon manages card 1" in refused


def test_memory_outside_any_lease_is_waited_for(host):
    outsider = host.python("with raw(15): say('outside'); hear('never')")
    host.hears("outside")
    waiter = host.queued("large", "15GiB", holds=15)
    assert "outside any lease" in host.waits("large")["reason"]
    assert f"pid {outsider.pid}" in host.ctl("status")
    host.holding("small", "2GiB", holds=2)  # it is not held up by a wait that nobody can foresee
    outsider.kill_all()
    host.release("large")
    waiter.ends()
    assert host.refused() == 0


def test_a_test_that_nearly_fills_a_card_with_a_display_keeps_running(host):
    host.python("with raw(0.05): say('display'); hear('never')")
    host.hears("display")
    host.write(
        test_it="""
        def test_learned(): use(22.4)

        @pytest.mark.gpu(memory="100%")
        def test_declared(): use(22.4)
    """
    )
    for _ in range(2):
        host.pytest().has(passed=2)
    assert host.refused() == 0


PICKS = {
    "narrows": 'os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[N]; N = 0',
    "numbers": "",
    "takes the first": "N = 0",
}


@pytest.mark.variants
@pytest.mark.parametrize("habit", PICKS)
def test_workers_spread_over_the_cards_however_they_pick_one(make_host, habit):
    host = make_host("4x24GiB")
    host.write(
        test_it=f"""
        import rawcuda
        N = int(os.environ["PYTEST_XDIST_WORKER"][2:])
        {PICKS[habit]}

        @pytest.mark.parametrize("n", range(4))
        def test_it(n, gpu_lease):
            with raw(15, N):
                own = lambda holder: holder["pid"] == os.getpid() and holder["used_bytes"]
                [card] = [card for card in status()["cards"] if any(map(own, card["holders"]))]
                say("guarded", gpu_lease.cards == (card["index"],))
                meet(os.environ["ROUND"], 4)
    """
    )
    host.pytest("-n4", env={"ROUND": "first"}).has(passed=4)
    assert {size["counts"][-1] for size in host.sizes().values()} == {1}
    assert "warning" not in host.pytest("-n4", env={"ROUND": "learned"}).has(passed=4).output
    assert host.said("guarded")[4:] == ["True"] * 4
    assert [(card["contexts"], card["refused"]) for card in host.counters()] == [(2, 0)] * 4


@pytest.mark.thorough
@needs_pytorch(2, 10)
def test_workers_that_are_known_to_take_the_first_card_get_whole_pairs(make_host):
    host = make_host("4x24GiB")
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="4GiB")
        @pytest.mark.parametrize("n", range(4))
        def test_it(n):
            with raw(1):
                say("order", os.environ["CUDA_VISIBLE_DEVICES"])
                meet(os.environ["ROUND"], 4)
    """
    )
    for round_ in ("first", "learned"):
        host.pytest("-n4", env={"ROUND": round_}).has(passed=4)
    pairs = sorted(sorted(order.split(",")[:2]) for order in host.said("order")[4:])
    assert pairs == [["0", "1"]] * 2 + [["2", "3"]] * 2


@pytest.mark.thorough
def test_a_worker_that_takes_its_card_is_capped_and_leased_there_on_two_cards_too(make_host):
    host = make_host("2x24GiB")
    host.write(
        test_it="""
        N = int(os.environ["PYTEST_XDIST_WORKER"][2:])

        @pytest.mark.gpu(memory="5GiB")
        @pytest.mark.parametrize("n", range(2))
        def test_it(n, gpu_lease):
            weights = tensor(4, N)
            say(os.environ["ROUND"], gpu_lease.cards)
    """,
        conftest="""
        def pytest_xdist_make_scheduler(config, log):
            from xdist.scheduler import LoadScopeScheduling

            class OneEach(LoadScopeScheduling):
                def _split_scope(self, nodeid): return nodeid
            return OneEach(config, log)
    """,
    )
    host.pytest("-n2", env={"ROUND": "first"}).has(passed=2)
    assert "warning" not in host.pytest("-n2", env={"ROUND": "learned"}).has(passed=2).output
    assert sorted(host.said("learned")) == ["(0,)", "(1,)"]
