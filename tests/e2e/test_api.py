"""`leased.client.lease()`, from a plain Python program."""

import pytest


def test_it_raises_and_restores_the_environment(host):
    host.python("""
        import leased.client
        before = dict(os.environ)
        for _ in range(2):  # the second time, its own context is on the card
            with leased.client.lease(memory="22.5GiB") as lease:
                assert (lease.cards, lease.memory_bytes) == ((0,), 22.5 * 2**30)
                use(22.5)
        assert dict(os.environ) == before and "pytest" not in sys.modules
        try:
            leased.client.lease(memory="80GiB").__enter__()
        except leased.client.LeasedError as error:
            print(error)
    """).ends().prints("needs 1 card with 80 GiB")


@pytest.mark.parametrize("inherited", [None, "0,1", "1,0"])
def test_children_use_the_leased_card_after_cuda_has_started(make_host, inherited):
    host = make_host("2x24GiB")
    host.python(
        """
        from leased.client import lease
        with lease("1GiB"):
            use(0.5)
        with lease("10GiB") as later:
            say("card", later.cards[0])
            subprocess.run([sys.executable, "-c", "import suitekit; suitekit.use(8)"], check=True)
        """,
        env={"CUDA_VISIBLE_DEVICES": inherited},
    ).ends()
    used = [str(number) for number, card in enumerate(host.counters()) if card["peak"]]
    assert used == host.said("card")


def test_only_a_block_inside_another_shares_its_lease(host):
    host.python("""
        import asyncio
        from leased.client import LeasedError, lease

        async def beside(holding, done):
            await holding.wait()
            try:
                with lease("10GiB"):
                    say("beside", "unguarded")
            except LeasedError as error:
                say("beside", error)
            done.set()

        async def inside():
            with lease("1GiB") as shared:
                say("inside", shared.memory_bytes >> 30)

        async def main():
            holding, done = asyncio.Event(), asyncio.Event()
            other = asyncio.create_task(beside(holding, done))
            with lease("10GiB"):
                await asyncio.create_task(inside())
                holding.set()
                await done.wait()
            await other
            await asyncio.create_task(inside())

        asyncio.run(main())
    """).ends()
    assert host.said("inside") == ["10", "1"]
    assert "another task" in host.said("beside")[0]


def test_an_overrun_is_told(host):
    host.python("""
        import leased.client
        with leased.client.lease("1GiB", name=5):
            use(3)
    """).ends().prints("leased: 5 used 3 GiB under a lease of 1 GiB")


def test_a_block_that_ends_while_the_daemon_is_down_stays_ended(host):
    program = host.python(
        """
        from leased.client import lease
        with lease("20GiB", name="first"):
            say("in")
            hear("down")
        say("out")
        hear("again")
        with lease("2GiB") as second:
            assert second.memory_bytes == 2 << 30
        """,
        env={"LEASED_RESTART_WAIT": "100ms"},
    )
    host.hears("in")
    host.kill_daemon()
    host.say("down")
    host.hears("out")
    host.start_daemon()
    assert host.holders() == []
    host.holding("other", "20GiB")
    host.say("again")
    program.ends()


def test_a_thread_that_waits_for_the_processs_lease_keeps_to_its_time_limit(host):
    job = host.python("""
        import leased.client
        from concurrent.futures import ThreadPoolExecutor

        def work():
            with leased.client.lease("1GiB", timeout="0.1s"): pass

        with ThreadPoolExecutor() as pool, leased.client.lease("4GiB"):
            pool.submit(work).result()
    """)
    assert "LeasedError: waited 0.1s for another thread" in job.ends(1).output
