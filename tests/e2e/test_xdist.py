"""Dispatch under xdist's default distribution, and leaving the others alone."""

from harness import until

MANY = """
    @pytest.mark.parametrize("n", range(40))
    @pytest.mark.gpu(memory="7GiB")
    def test_it(n):
        use(7)
        say("ran", n)
"""


def test_each_test_runs_once_and_the_card_is_never_oversubscribed(host):
    host.write(test_many=MANY)
    assert "40 leases" in host.pytest("-n4").has(passed=40).output
    assert sorted(map(int, host.said("ran"))) == list(range(40))
    assert host.refused() == 0


def test_a_free_worker_takes_what_fits_now_large_first(host):
    host.holding("hog", "12GiB")
    host.write(
        test_choice="\n".join(
            f'@pytest.mark.gpu(memory="{gib}GiB")\ndef test_{gib}(): say("ran", {gib})'
            for gib in (16, 1, 8, 4)
        )
    )
    job = host.pytest("-n1")
    assert host.hears("ran", 3) == ["8", "4", "1"]
    host.waits("test_16")
    host.release("hog")
    job.has(passed=4)


def test_costly_fixtures_are_not_rebuilt_over_and_over(host):
    module = """
        @pytest.fixture(scope="module")
        def model():
            say(__name__, os.getpid())
            with raw(2):
                yield
            say("ended")

        @pytest.mark.parametrize("gib", [
            pytest.param(gib, marks=pytest.mark.gpu(memory=f"{gib + 2}GiB")) for gib in (1, 6, 2, 5, 3, 4)
        ])
        def test_it(model, gib): use(gib)
    """
    host.write(**{f"test_{n}": module for n in range(4)})
    host.pytest("-n2").has(passed=24)
    builders = [host.said(f"test_{n}") for n in range(4)]
    assert all(len(pids) == len(set(pids)) for pids in builders)
    assert sum(map(len, builders)) == len(host.said("ended")) <= 6
    assert host.refused() == 0


def test_an_error_in_a_fixture_that_ends_between_tests_is_reported(host):
    host.write(
        test_late="""
        @pytest.fixture(scope="module")
        def broken():
            yield
            raise ValueError("at teardown")

        @pytest.mark.parametrize("n", range(2))
        @pytest.mark.gpu(memory="15GiB")
        def test_it(broken, n): pass
    """
    )
    host.holding("hog", "20GiB")
    job = host.pytest("-n2")
    until(
        lambda: sum("test_it" in waiter.get("name", "") for waiter in host.status()["waiting"]) == 2
    )
    host.release("hog")
    assert "at teardown" in job.has(passed=2, error=2).output


def test_groups_and_order_plugins_are_respected(host):
    host.write(
        test_order="\n".join(
            f'@pytest.mark.xdist_group("g")\n@pytest.mark.gpu(memory="{gib}GiB")\n'
            f'def test_{gib}(): say("ran", {gib}); say("pid", os.getpid())'
            for gib in (2, 8, 1, 4)
        )
    )
    host.pytest("-n2", "--dist=loadgroup").has(passed=4)
    assert len(set(host.said("pid"))) == 1
    host.write(conftest="def pytest_collection_modifyitems(items): items.reverse()")
    host.pytest("-n1").has(passed=4)
    assert host.said("ran") == ["2", "8", "1", "4", "4", "1", "8", "2"]


def test_a_worker_with_nothing_left_exits_and_frees_its_context(host):
    host.write(
        test_tail="""
        pytestmark = pytest.mark.gpu(memory="1GiB")

        def test_short():
            use(1)
            meet("both", 2)

        def test_long():
            test_short()
            until(lambda: status()["cards"][0]["used_bytes"] == 450 << 20)
    """
    )
    host.pytest("-n2").has(passed=2)


def test_a_killed_worker_costs_one_test_and_frees_its_memory(host):
    host.write(
        test_many=MANY
        + """
    @pytest.mark.gpu(memory="20GiB")
    def test_dies():
        with raw(20):
            os.kill(os.getpid(), 9)
    """
    )
    assert (
        "crashed while running 'test_many.py::test_dies'"
        in host.pytest("-n2").has(passed=40, failed=1).output
    )
    assert host.refused() == 0


def test_exitfirst_stops_workers_that_wait(host):
    host.holding("hog", "20GiB")
    host.write(
        test_many=MANY
        + """
    @pytest.mark.gpu(memory="1GiB")
    def test_fails(): assert False
    """
    )
    host.pytest("-n2", "-x").has(failed=1)


def test_workers_whose_conftest_hides_the_cards_still_get_their_tests(host):
    host.holding("all", None, exclusive=True)
    host.write(
        conftest="os.environ['CUDA_VISIBLE_DEVICES'] = ''",
        test_it="@pytest.mark.parametrize('n', range(9))\ndef test_it(n): pass",
    )
    for workers in ("-n0", "-n2"):
        host.pytest(workers).has(passed=9)


def test_long_cpu_tests_start_together(host):
    host.write(
        test_cpu="""
        @pytest.mark.parametrize("n", range(4))
        def test_it(n): meet(os.environ["RUN"], 4)
    """
    )
    for run in ("first", "learned"):
        host.pytest("-n4", env={"RUN": run}).has(passed=4)


def test_auto_counts_the_cards_memory_too_unless_the_suite_has_its_own_number(host):
    def header(*options, **env):
        """It stops before xdist starts any worker."""
        return host.pytest("-n", "auto", *options, env=env).ends(0).output

    stops = """
        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionstart(session):
            config = session.config
            if config.getoption("numprocesses", None):
                print(config.hook.pytest_report_header(config=config, start_path=config.rootpath))
                print(f"{len(config.option.tx)} in all")
                pytest.exit("counted", 0)

        @pytest.hookimpl(optionalhook=True)
        def pytest_xdist_auto_num_workers(): return int(os.environ.get("OWN", 0)) or None
    """
    host.write(conftest=stops, test_it="def test_it(): use(14)", **{"sizes.txt": "t = 60GiB"})
    host.write(psutil="def cpu_count(logical): return 64")
    assert "is 1 worker, for 23.6 GiB of GPU memory" in header("--leased-sizes=sizes.txt")
    host.pytest().has(passed=1)
    assert "is 2 workers, for 23.6 GiB of GPU memory at 14.4 GiB each" in (output := header())
    assert "2 in all" in output
    assert "5 in all" in header(PYTEST_XDIST_AUTO_NUM_WORKERS=5)
    assert "7 in all" in header(OWN=7)
    with host.connect() as line:
        assert 2**24 < line.ask(hello={"project": "suite"})["welcome"]["ram_bytes"] < 2**30
