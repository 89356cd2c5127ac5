"""The main job, with the CUDA build of PyTorch: on the rig, and on a real card if there is one."""

from harness import GIB, until


def two_of_three_fit(card):
    size = round(card.gib * 0.38, 1)
    card.write(
        test_train=f"""
        @pytest.mark.gpu(memory="{size}GiB")
        def test_train():
            try:
                weights = tensor({size})
            finally:
                say("tried")
            hear("finish")
    """
    )


def test_three_jobs_run_out_of_memory_without_the_plugin(card):
    two_of_three_fit(card)
    jobs = [card.pytest(plugin=False) for _ in range(3)]
    card.hears("tried", 3)
    card.say("finish")
    assert sorted(job.ends(None).status for job in jobs) == [0, 0, 1]
    assert any("OutOfMemoryError" in job.output for job in jobs)
    assert card.refused() and card.said("refused")


def test_three_jobs_share_a_card_and_all_pass(card):
    two_of_three_fit(card)
    jobs = [card.pytest(env={"LEASED_JOB_NAME": f"job-{n}"}) for n in range(3)]
    card.hears("tried", 2)
    card.waits("test_train")
    holders, shown = card.holders(), card.ctl("status")
    assert sum((holder["used_bytes"] or 0) > card.gib * 0.37 * GIB for holder in holders) == 2
    assert all(f"job-{n}" in shown for n in range(3))
    assert shown.count("test_train.py::test_train") == 3
    assert "waiting: 1 request" in shown
    card.say("finish")
    for job in jobs:
        assert "spent waiting" in job.has(passed=1).output
    assert not card.refused()
    until(lambda: not card.holders())


def test_memory_comes_back_between_tests_even_after_a_failure(card):
    size = round(card.gib * 0.7, 1)
    card.write(
        test_fails=f"""
        @pytest.fixture
        def model():
            return tensor({size / 2})

        @pytest.mark.gpu(memory="{size}GiB")
        def test_fails(model):
            activations = tensor({size / 2})
            assert False

        @pytest.mark.no_gpu
        def test_lingers():
            say("between")
            hear("finish")
    """
    )
    job = card.pytest()
    card.hears("between")
    card.holding("neighbour", f"{size}GiB", holds=size)
    card.say("finish")
    job.has(failed=1, passed=1)
    assert not card.refused()


def test_an_unmarked_suite_starts_small_and_has_its_size_once_learned(card):
    size = round(card.gib * 0.3, 1)
    card.write(
        test_plain=f"""
        def test_plain(gpu_lease):
            keep({size})
            say("leased", gpu_lease.memory_bytes)
            if os.environ.get("TOGETHER"):
                meet("both", 2)
    """
    )
    card.pytest().has(passed=1)
    for job in [card.pytest(env={"TOGETHER": 1}) for _ in range(2)]:
        job.has(passed=1)
    first, *later = (int(size) / GIB for size in card.said("leased"))
    assert first < card.gib * 0.1
    assert all(size <= lease <= size * 1.02 for lease in later)
    assert not card.refused()


def test_without_the_meter_a_pytorch_test_that_overruns_hurts_only_itself(card):
    card.env["LEASED_METER"] = "off"
    half = round(card.gib * 0.55)
    card.write(
        test_neighbour=f"""
            @pytest.mark.gpu(memory="{half}GiB")
            def test_neighbour():
                say("leased")
                hear("overran")
                tensor({half})
        """,
        test_greedy=f"""
            @pytest.mark.gpu(memory="1GiB")
            def test_greedy():
                try:
                    weights = tensor({half})
                finally:
                    say("overran")
                hear("neighbour done")
        """,
    )
    neighbour = card.pytest("test_neighbour.py")
    card.hears("leased")
    greedy = card.pytest("test_greedy.py", "-v", "--junitxml=junit.xml", "-W", "error")
    neighbour.has(passed=1)
    card.say("neighbour done")
    output = greedy.has(passed=1).output
    assert output.count("test_greedy PASSED") == 1
    assert "FAILED" not in output
    assert f'was run again. Declare @pytest.mark.gpu(memory="{half:g}GiB")' in output
    assert "test_greedy" in card.ctl("report").partition("Overruns")[2]
    assert (card.suite / "junit.xml").read_text().count("<testcase") == 1
    assert not card.refused()


def test_without_the_plugin_the_neighbour_of_an_overrun_fails(card):
    half = round(card.gib * 0.55, 1)
    card.write(test_neighbour=f"def test_neighbour(): tensor({half})")
    card.python(f"with raw({half}): say('overran'); hear('never')")
    card.hears("overran")
    assert "OutOfMemoryError" in card.pytest(plugin=False).has(failed=1).output
