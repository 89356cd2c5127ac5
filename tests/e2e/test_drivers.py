"""What real drivers do: they lock, hang, come late, and list processes in their own ways."""

import shutil
import signal
import time

import pytest
from harness import GIB, until

CHURN = """
    import itertools, rawcuda, time
    for n in itertools.count():
        with rawcuda.hold(1 + n % 3, {device}):
            time.sleep(0.02)
        if n == 0:
            say("churning")
"""


def churn(host, devices):
    """Processes outside leased, whose memory never stays the same."""
    for device in devices:
        host.python(CHURN.format(device=device))
    host.hears("churning", len(devices))


def test_listings_keep_to_their_budget_and_sizes_are_still_exact(make_host):
    host = make_host("8x24GiB", "--list-ms", "4.5")
    churn(host, range(1, 8))
    host.write(
        test_it="""
        import rawcuda, time

        @pytest.mark.parametrize("gib", range(1, 9))
        def test_unannounced(gib):
            with rawcuda.hold(0.5):
                with rawcuda.hold(gib): time.sleep(0.7)
    """
    )

    def locked_seconds():
        return sum(card["listing_ms"] for card in host.counters()) / 1000

    began_at, before = time.monotonic(), locked_seconds()
    host.pytest(env={"CUDA_VISIBLE_DEVICES": "0"}).has(passed=8)
    locked = locked_seconds() - before
    assert 0 < locked < 0.05 * (time.monotonic() - began_at) + 0.1
    learned = host.peaks()
    assert len(learned) >= 4  # on a busy machine, a late look leaves a run unlearned
    assert learned == {name: int(name[-2]) + 0.5 for name in learned}


def test_a_card_that_hangs_holds_up_no_other(make_host):
    host = make_host("2x24GiB", stall_seconds=0)
    host.rig("stall", 1000, "--card", 0)
    until(lambda: [card["state"] for card in host.status()["cards"]] == ["silent", "ok"])
    host.write(
        test_it="import rawcuda\ndef test_it(gpu_lease):\n with rawcuda.hold(2): assert gpu_lease.cards == (1,)"
    )
    host.pytest().has(passed=1)
    host.holding("first", "15GiB")
    large = host.queued("large", "20GiB")
    until(lambda: host.waits("large")["reason"] == "waits for running leases to end")
    host.queued("small", "5GiB")  # it fits, but the large one has reserved the card that works
    host.rig("heal", 0)
    assert host.hears("large") == ["(0,)"]
    host.release("large")
    large.ends()


@pytest.mark.parametrize("ailment", [("fail", 1), ("stall", 1000, "--card", 1)], ids=lambda a: a[0])
def test_a_card_that_is_unwell_at_the_start_joins_when_it_is_well(make_host, ailment):
    host = make_host("2x24GiB", daemon=False, config='cards = [0, "GPU-a15eed00"]', stall_seconds=0)
    host.rig(*ailment)
    host.start_daemon()
    assert "Card 1: it has not answered yet" in host.ctl("status")
    host.holding("first", "20GiB", holds=20)
    host.rig("heal", 1)
    until(lambda: [card["state"] for card in host.status()["cards"]] == ["ok", "ok"])
    host.holding("second", "20GiB", holds=20)
    assert host.said("second") == ["(1,)"]


@pytest.mark.parametrize(("ailment", "cure"), [(["unload"], []), (["fail", 0], [0])])
def test_the_daemon_waits_for_a_late_driver_or_its_only_card(make_host, ailment, cure):
    host = make_host(daemon=False, stall_seconds=0)
    host.rig(*ailment)
    host.daemon = host.start("leased", "--state-dir", host.state)
    host.daemon.prints("waiting for ")
    host.rig("heal", *cure)
    host.daemon.prints("serves 1 card")
    host.holding("first", "20GiB", holds=20)


def test_a_living_child_that_never_touches_a_gpu_is_learned_on_a_busy_host(make_host):
    host = make_host("2x24GiB", "--list-ms", "4.5")
    churn(host, [0, 1])
    host.write(
        test_it="""
        def held(): return [card["used_bytes"] for card in status()["cards"]]
        helper = subprocess.Popen(["sleep", "600"])

        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            before = held()
            until(lambda: all(now > was for now, was in zip(held(), before)) or max(before) > 2**31)
    """
    )
    host.pytest().has(passed=3)
    assert [size["counts"] for size in host.sizes().values()] == [[0]] * 3


def test_a_listed_thread_that_has_ended_is_still_its_processs(make_host):
    host = make_host("24GiB", "--pids", "caller")
    host.write(
        test_it="""
        import threading

        def test_it():
            thread = threading.Thread(target=use, args=[1])
            thread.start(), thread.join()
            until(lambda: not os.path.exists(f"/proc/{thread.native_id}"))
            use(5)
    """
    )
    host.pytest().has(passed=1)
    assert host.peaks() == {"test_it": 5}


def test_graphics_work_is_learned_and_leased(host):
    host.write(
        test_it="""
        import graphics

        def test_renders():
            with graphics.hold(9): status()
        def test_cpu(): pass
    """
    )
    host.pytest().has(passed=2)
    assert host.peaks() == {"test_renders": 9, "test_cpu": 0}
    host.holding("neighbour", "20GiB", holds=20)
    job = host.pytest()
    assert host.waits("test_renders")["memory_bytes"] >= 9 * GIB
    host.release("neighbour")
    job.has(passed=2)


def test_graphics_memory_is_no_context_and_a_hang_does_not_hide_it(make_host):
    host = make_host(stall_seconds=0)
    host.write(
        test_it="""
        import graphics, time
        KEPT = graphics.hold(0.75)

        def test_unseen():
            say("started"); hear("hung")
            with graphics.hold(8): time.sleep(0.8)

        def test_keeps(): KEPT.__enter__(); status()
    """
    )
    job = host.pytest()
    host.hears("started")
    host.rig("stall", 1000)
    host.say("hung")
    host.waits("test_keeps")
    host.rig("heal")
    job.has(passed=2)
    assert host.peaks() == {"test_keeps": 0.75}


def test_a_card_is_what_the_driver_says_now_however_late_it_answers(make_host):
    before, host = make_host("24GiB", "--mig"), make_host("16GiB", daemon=False, stall_seconds=0)
    before.daemon.signal(signal.SIGTERM)
    before.daemon.ends()
    shutil.copytree(before.state, host.state)
    host.rig("stall", 1000)
    host.start_daemon()
    host.rig("heal")
    until(lambda: host.status()["cards"][0]["state"] == "ok")
    assert host.status()["cards"][0]["capacity_bytes"] >> 30 == 15


def test_another_package_called_pynvml_does_not_hide_nvidias(make_host):
    host = make_host(daemon=False)
    host.write(**{"site/pynvml/__init__.py": "def nvmlInit(): pass"})
    host.env["PYTHONPATH"] += f":{host.suite / 'site'}"
    host.start_daemon()
    assert "Driver 580" in host.ctl("doctor")
