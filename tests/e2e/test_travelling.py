"""Sizes that go from host to host: the repository's file, and exports."""

import json

import pytest
from harness import GIB

SUITE = """
    @pytest.mark.parametrize("gib", [1, 5], ids=["a = b", "# c"])
    def test_gpu(gib, gpu_lease):
        say("sizes", round(gpu_lease.memory_bytes / 2**30))
        use(gib * float(os.environ.get("SCALE", 1)))
"""
WIDER = (
    """
    def test_cpu(): pass

    @pytest.mark.parametrize("thing", [object()], ids=repr)
    def test_address(thing): use(2)
"""
    + SUITE
)
UPDATE = "--leased-sizes=gpu/sizes.txt", "--leased-sizes-update"


def entries(host):
    lines = (host.suite / "gpu/sizes.txt").read_text().splitlines()[1:]
    return [line.removeprefix("test_it.py::").split(", ")[0] for line in lines]


@pytest.mark.parametrize("workers", [[], ["-n2"]])
def test_a_file_that_one_host_wrote_starts_another_and_stays_as_it_is(make_host, workers):
    first, second = make_host(), make_host()
    first.write(test_it=SUITE)
    assert "2 sizes changed" in first.pytest(*UPDATE, *workers).has(passed=2).output
    assert entries(first) == ["test_gpu[# c] = 5GiB", "test_gpu[a = b] = 1GiB"]
    saved = "\ufeff" + (first.suite / "gpu/sizes.txt").read_text().replace("\n", " \r\n\r\n")
    ini = "[pytest]\nleased_sizes = gpu/sizes.txt"
    second.write(test_it=SUITE, **{"pytest.ini": ini, "gpu/sizes.txt": ""})
    (second.suite / "gpu/sizes.txt").write_bytes(saved.encode())
    second.holding("neighbour", "10GiB")  # a test never seen would wait for the whole card
    arguments = "--leased-project=fork", "--leased-timeout=10s", *workers
    second.pytest(*arguments, "..", cwd=second.suite / "gpu").has(passed=2)
    assert sorted(second.said("sizes")) == ["1", "5"]
    output = second.pytest(*arguments, UPDATE[1], env={"SCALE": 1.003}).has(passed=2).output
    assert "0 sizes changed" in output
    assert (second.suite / "gpu/sizes.txt").read_bytes() == saved.encode()


def test_an_update_changes_what_ran_and_keeps_the_rest_with_its_comments(host):
    lines = "#\ntest_it.py::test_gpu[# c] = 20 gb\n# by hand\ntest_it.py::gone = 3GiB\n"
    host.write(test_it=WIDER, **{"gpu/sizes.txt": lines + "test_it.py::test_cpu = 2GiB"})
    host.pytest(*UPDATE, "-k", "c").has(passed=3, deselected=1)
    assert host.said("sizes") == ["20"]
    assert entries(host) == [
        "# by hand", "gone = 3GiB", "test_address[<object object at 0x>]#0 = 2GiB",
        "test_cpu = 2GiB", "#", "test_gpu[# c] = 5GiB",
    ]  # fmt: skip
    assert max(host.sizes()["test_it.py::test_gpu[# c]"]["peak_bytes"]) == 5 * GIB


def test_a_job_has_its_own_file_and_writes_its_own_runs(host):
    host.write(
        test_it="""
        def test_it(gpu_lease):
            say("sizes", gpu_lease.memory_bytes >> 30)
            "CPU" in os.environ or use(14)

        def test_waits(): say("in"); hear("go")
        """,
        **{"gpu/sizes.txt": "test_it.py::test_it = 20GiB"},
    )
    job = host.pytest(*UPDATE)
    host.hears("in")
    host.pytest("-k", "not waits", env={"CPU": 1}).has(passed=1, deselected=1)
    host.say("go")
    job.has(passed=2)
    assert host.said("sizes") == ["20", "14"]
    assert entries(host) == ["test_it = 14GiB", "test_waits = no GPU"]


def test_a_new_daemon_is_given_the_files_sizes_again(host):
    host.write(
        test_it="""
        def test_first(): say("in"); hear("restarted")
        def test_second(gpu_lease): assert gpu_lease.memory_bytes >> 30 == 7
        """,
        **{"sizes.txt": "test_it.py::test_second = 7GiB"},
    )
    job = host.pytest("-n1", "--dist=loadfile", "--leased-sizes=sizes.txt")
    host.hears("in")
    host.kill_daemon()
    host.start_daemon()
    host.say("restarted")
    job.has(passed=2)


def test_a_missing_or_malformed_file_stops_the_run_and_is_left_alone(host):
    host.write(test_it=SUITE, **{"gpu/sizes.txt": "\na = 1GiB\nb = 2\n"})
    assert "none.txt does not exist" in host.pytest("--leased-sizes=none.txt").ends(4).output
    assert "needs a file" in host.pytest(UPDATE[1]).ends(4).output
    assert "sizes.txt, line 3: '2' is not a size" in host.pytest(*UPDATE).ends(4).output
    assert (host.suite / "gpu/sizes.txt").read_text() == "\na = 1GiB\nb = 2\n"


def test_an_import_lowers_no_size_unless_it_is_told_to_replace(host):
    host.write(test_it=WIDER)
    host.pytest().has(passed=4)
    host.ctl("sizes", "export", "old.json")
    host.ctl("sizes", "forget", "*")
    host.pytest("-k", "gpu", env={"SCALE": 2}).has(passed=2, deselected=2)

    def peaks():
        sizes = json.loads(host.ctl("sizes", "export"))["sizes"]
        return sorted(max(size["peak_bytes"]) / GIB for size in sizes)

    host.ctl("sizes", "import", "old.json")
    assert peaks() == [0, 2, 2, 10]
    host.ctl("sizes", "export", "merged.json")
    host.ctl("sizes", "import", "--replace", "old.json")
    assert peaks() == [0, 1, 2, 5]
    host.ctl("sizes", "import", "merged.json")
    assert peaks() == [0, 2, 2, 10]


def test_a_size_from_a_larger_card_gets_this_one_until_the_host_knows_better(host):
    test = "def test_it(gpu_lease): say('sizes', gpu_lease.memory_bytes >> 30); use(5)"
    host.write(test_it=test, **{"sizes.txt": "test_it.py::test_it = 60GiB"})
    for _ in range(2):
        host.pytest("--leased-sizes=sizes.txt", UPDATE[1]).has(passed=1)
    assert host.said("sizes") == ["22", "5"]
    assert "test_it = 60GiB" in (host.suite / "sizes.txt").read_text()


def test_an_update_that_cannot_learn_says_so(host):
    host.write(test_it="def test_it(): pass")
    output = host.pytest("-q", "--leased-mode=off", *UPDATE).has(passed=1).output
    assert "the sizes were not written" in output


def test_an_import_that_has_a_test_twice_keeps_the_larger(host):
    size = {"project": "suite", "name": "t", "counts": [1], "seconds": 1}
    with host.connect() as line:
        line.ask(import_sizes={"sizes": [{**size, "peak_bytes": [n * GIB]} for n in (9, 1)]})
    assert max(host.sizes()["t"]["peak_bytes"]) == 9 * GIB


def test_a_job_that_ran_on_a_hosts_small_slice_lowers_no_size(make_host):
    host = make_host("80GiB", daemon=False)
    host.rig("split", 0, "40GiB,20GiB")
    host.start_daemon()
    host.write(test_it="def test_it(): use(int(os.environ['GIB']))")
    update = "--leased-sizes=sizes", "--leased-sizes-update"
    host.pytest(*update, env={"GIB": 8}).has(passed=1)
    before = (host.suite / "sizes").read_text()
    host.holding("neighbour", "36GiB", holds=35)
    host.pytest(*update, env={"GIB": 4}).has(passed=1)
    assert (host.suite / "sizes").read_text() == before
