"""Sizes that nobody declared."""

import json
import shutil
import subprocess
import xml.etree.ElementTree as ElementTree

import pytest
from harness import GIB, MIB, TESTS


def test_pytorch_tests_are_measured_exactly_whatever_their_habits(host):
    host.write(
        test_habits="""
        import torch

        def test_spike():
            tensor(3)
            torch.cuda.empty_cache()

        def test_resets_the_peak():
            tensor(4)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            if hasattr(torch, "accelerator"): torch.accelerator.reset_peak_memory_stats()
            assert torch.cuda.max_memory_allocated() == 0
            tensor(1)

        @pytest.fixture(scope="module")
        def model():
            say("built")
            return tensor(5)

        def test_builds_the_fixture(model): tensor(1)
        def test_finds_the_fixture(model): tensor(2)
        def test_asks_by_name(request): request.getfixturevalue("model")
        def test_beside_the_fixture(): tensor(0.5)
        def test_no_gpu(): pass

        def test_own_cap():
            torch.cuda.set_per_process_memory_fraction(0.3)
            with pytest.raises(torch.OutOfMemoryError):
                tensor(4)
            if hasattr(torch.cuda, "get_per_process_memory_fraction"):
                assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.3)
            torch.cuda.set_per_process_memory_fraction(1.0)
            tensor(6)
    """
    )
    expected = {
        "test_spike": 3, "test_resets_the_peak": 4, "test_builds_the_fixture": 6,
        "test_finds_the_fixture": 7, "test_asks_by_name": 5, "test_beside_the_fixture": 0.5,
        "test_no_gpu": 0, "test_own_cap": 6,
    }  # fmt: skip
    for _ in range(2):  # new, and then learned
        assert "warning" not in host.pytest().has(passed=8).output
        assert host.peaks() == pytest.approx(expected, abs=0.01)
    assert len(host.said("built")) == 2
    assert host.sizes()["test_habits.py::test_no_gpu"]["counts"] == [0, 0]


@pytest.mark.parametrize("pids", ["exact", "threads"])
def test_child_processes_count(make_host, pids):
    host = make_host("2x24GiB", "--pids", pids)
    host.write(
        test_children="""
        import signal

        def child(code, **options):
            return subprocess.Popen([sys.executable, "-c", "from suitekit import *\\n" + code], **options)

        def test_ranks():
            ranks = [child(f"with raw(3, {rank}): meet('ranks', 2)") for rank in range(2)]
            assert [rank.wait() for rank in ranks] == [0, 0]

        def test_forks_and_kills_its_group():
            pid = os.fork()
            if not pid:
                os.setpgrp()
                with raw(5):
                    os.killpg(0, signal.SIGKILL)
            os.waitpid(pid, 0)

        def test_detached_server():
            child("import os\\nos.fork() and os._exit(0)\\nwith raw(2): meet('detached', 2)\\nsay('done')").wait()
            meet("detached", 2)
            hear("done")
            until(lambda: not any(card["used_bytes"] for card in status()["cards"]))

        @pytest.fixture(scope="module")
        def server():
            process = child("with raw(6): say('serving'); hear('never')")
            hear("serving")
            yield
            process.kill()
            process.wait()

        def test_starts_the_server(server): pass
        def test_finds_the_server(server): use(1)
    """
    )
    host.pytest().has(passed=5)
    context = 600 / 1024  # as the meter estimates it
    assert host.peaks() == pytest.approx(
        {
            "test_ranks": 3 + context,
            "test_forks_and_kills_its_group": 5 + context,
            "test_detached_server": 2 + context,
            "test_starts_the_server": 6 + context,
            "test_finds_the_server": 7 + context,
        },
        abs=0.01,
    )
    assert host.sizes()["test_children.py::test_ranks"]["counts"] == [2]


def test_a_child_that_cannot_be_traced_is_still_counted(host):
    """As under the service, which may not read another user's environment."""
    host.write(
        server="""
        hear("orphaned")
        use(2)
        say("served")
    """,
        test_it="""
        def test_starts_a_server():
            subprocess.run(f"env -u LEASED_TENANT {sys.executable} server.py &", shell=True)
            say("orphaned")
            hear("served")
            until(lambda: not status()["cards"][0]["used_bytes"])

        def test_starts_a_tool(): subprocess.run("true")
    """,
    )
    host.pytest().has(passed=2)
    assert host.peaks() == {"test_starts_a_server": 2 + 600 / 1024, "test_starts_a_tool": 0}


def test_torchrun_is_learned_through_its_workers(host):
    host.write(
        worker="import torch\nweights = tensor(3)\nstatus()",
        test_torchrun="""
            def test_torchrun(gpu_lease):
                port = f"--master-port={gpu_lease.port}"
                subprocess.run(["torchrun", "--master-addr=127.0.0.1", port, "worker.py"], check=True)
        """,
    )
    host.pytest().has(passed=1)
    assert host.peaks()["test_torchrun"] == pytest.approx(3 + 600 / 1024, abs=0.01)


@pytest.mark.parametrize("pids", ["hidden", "unsized"])
def test_where_the_driver_gives_no_sizes_only_the_meter_knows(make_host, pids):
    host = make_host("24GiB", "--pids", pids)
    host.write(
        test_blind="""
        def test_cpu(): pass
        def test_child():
            subprocess.run([sys.executable, "-c", "from suitekit import *; use(3)"], check=True)
        def test_own(): use(3)
    """
    )
    host.pytest("--junitxml=junit.xml", env={"LEASED_METER": "off"}).has(passed=3)
    assert host.peaks() == {"test_cpu": 0}
    assert (host.suite / "junit.xml").read_text().count('value="unknown"') == 2
    host.pytest().has(passed=3)
    assert host.peaks() == {"test_cpu": 0, "test_child": 3 + 600 / 1024, "test_own": 3}


def test_a_test_that_used_no_gpu_stops_waiting(host):
    host.write(test_cpu="def test_cpu(): pass")
    host.pytest().has(passed=1)
    host.holding("all", None, exclusive=True)
    host.pytest().has(passed=1)


def test_a_failed_or_skipped_run_never_lowers_a_size(host):
    host.write(
        test_moody="""
        def test_moody():
            use(float(os.environ["GIB"]))
            eval(os.environ["THEN"])
    """
    )
    host.pytest(env={"GIB": 4, "THEN": "0"}).has(passed=1)
    host.pytest(env={"GIB": 1, "THEN": "1/0"}).has(failed=1)
    host.pytest(env={"GIB": 1, "THEN": "pytest.skip()"}).has(skipped=1)
    assert host.sizes()["test_moody.py::test_moody"]["peak_bytes"] == [4 * GIB]


def test_new_tests_share_the_card_on_their_first_run(host):
    host.write(
        test_ops="""
        @pytest.mark.parametrize("n", range(6))
        def test_op(n, gpu_lease):
            use(1)
            say("leased", gpu_lease.memory_bytes >> 30)
            meet("pair", 2)
    """
    )
    host.pytest("-n2").has(passed=6)
    assert host.said("leased") == ["1"] * 6


@pytest.mark.variants
@pytest.mark.parametrize(("meter", "again"), [("on", False), ("off", True)])
def test_tests_that_outgrow_their_sizes_pass_and_are_reported_once(make_host, meter, again):
    host = make_host("2x24GiB")
    host.env["LEASED_METER"] = meter
    host.write(
        test_grows="""
        import unittest
        GROWN = int(os.environ["GROWN"])

        def test_body(record_property):
            record_property("mine", 1)
            say("body")
            tensor(1 + 4 * GROWN)

        def test_was_cpu():
            if GROWN: tensor(2)

        def test_second_card():
            weights = tensor(1), GROWN and tensor(1, device=1)

        class TestFixture:
            @pytest.fixture(scope="class")
            @staticmethod
            def model(): return tensor(1 + 4 * GROWN)

            def test_fixture(self, model): pass

        class TestCase(unittest.TestCase):
            def test_unittest(self):
                assert not hasattr(self, "weights")
                self.weights = None
                tensor(1 + 4 * GROWN)

        def test_never_fits():
            say("never")
            tensor(1 + 400 * GROWN)
    """
    )
    host.pytest(env={"GROWN": 0}).has(passed=6)
    job = host.pytest("-v", "-n1", "--junitxml=junit.xml", env={"GROWN": 1})
    output = job.has(passed=5, failed=1).output
    assert ("run again" in output) == again
    assert output.count("PASSED") == 5
    cases = ElementTree.parse(host.suite / "junit.xml").findall(".//testcase")
    assert len(cases) == 6
    assert [len(case.findall(".//property[@name='mine']")) for case in cases].count(1) == 1
    assert len(host.said("body")) == (3 if again else 2)
    assert again or len(host.said("never")) == 2
    assert host.sizes()["test_grows.py::test_second_card"]["counts"][-1] == 2
    assert host.peaks()["test_body"] == pytest.approx(5, abs=0.01)


def test_a_new_test_waits_to_grow_for_other_jobs_residents_if_it_must(host):
    host.write(
        test_holder="""
            @pytest.fixture(scope="module")
            def model():
                with raw(10): yield

            @pytest.mark.gpu(memory="10GiB")
            def test_builds(model): pass

            @pytest.mark.no_gpu
            def test_keeps(): say("kept"); hear("finish")
        """,
        test_new="def test_new(): say('tried'); use(20)",
    )
    holder = host.pytest("test_holder.py")
    host.hears("kept")
    job = host.pytest("test_new.py")
    host.hears("tried")
    host.waits("test_new")
    host.say("finish")
    holder.has(passed=2)
    job.has(passed=1)
    assert len(host.said("tried")) == 1


def test_limit_report_strict_and_junit_use_pytorchs_own_figure(host):
    host.write(
        test_sizes="""
        import torch

        def test_small(): tensor(0.59)

        def test_large():
            tensor(0.25)
            tensor(0.7)  # so more is reserved than was ever allocated at once
            say("peak", torch.cuda.max_memory_allocated())

        @pytest.mark.gpu(memory="2GiB")
        def test_declared(): tensor(2)

        @pytest.mark.gpu(memory="1GiB")
        def test_overruns(): say("overruns"); tensor(3)
    """
    )
    options = [
        "--leased-limit=0.6GB",
        "--leased-report=0.6GB",
        "--leased-strict",
        "--junitxml=junit.xml",
    ]
    output = host.pytest(*options).has(passed=2, failed=2).output
    assert "peaked at 0.70 GiB, over --leased-limit 614 MiB" in output
    assert 'Add @pytest.mark.gpu(memory="1GiB")' in output
    assert "the test met the cap of its lease, 1 GiB (declared)" in output
    assert len(host.said("overruns")) == 1
    listed = output.split("2 tests over 614 MiB")[1].splitlines()[1:3]
    assert [line.split()[0] for line in listed] == ["2.00", "0.70"]
    assert 'test_declared  @pytest.mark.gpu(memory="2GiB")' in listed[0]
    case = ElementTree.parse(host.suite / "junit.xml").find(".//testcase[@name='test_large']")
    properties = {entry.get("name"): entry.get("value") for entry in case.iter("property")}
    assert properties["leased_peak_bytes"] == host.said("peak")[0]
    assert properties.keys() == {"leased_size_bytes", "leased_peak_bytes", "leased_wait_seconds"}


def test_without_the_meter_an_overrun_is_seen_charged_and_reported(unmetered):
    host = unmetered
    host.write(
        test_raw="""
        @pytest.mark.gpu(memory="2GiB")
        def test_raw():
            with raw(15):
                say("overran")
                hear("finish")
    """
    )
    job = host.pytest()
    host.hears("overran")
    assert "test_raw.py::test_raw (OVER ITS LEASE)" in host.ctl("status")
    neighbour = host.queued("neighbour", "15GiB", holds=15)
    host.say("finish")
    host.release("neighbour")
    neighbour.ends()
    assert "the test used 15 GiB under a lease of 2 GiB" in job.has(passed=1).output
    assert "overrun: " in host.daemon.output
    (host.signals / "finish").unlink()
    job = host.pytest("--leased-strict")
    host.hears("overran", 2)
    assert "OVER ITS LEASE" in host.ctl("status")
    host.say("finish")
    assert "--leased-strict" in job.has(failed=1).output
    assert host.refused() == 0


def test_sizes_survive_a_restart_and_a_new_checkout(host):
    host.write(
        test_it="def test_it(gpu_lease): use(2); say('leased', gpu_lease.memory_bytes >> 30)"
    )
    other = shutil.copytree(host.suite, host.root / "another-name")
    for folder, url in (
        (host.suite, "git@example.org:Team/lib.git"),
        (other, "https://x:secret@example.org/team/lib"),
    ):
        subprocess.run(
            f"git init -q && git remote add origin {url}", shell=True, cwd=folder, check=True
        )
    assert "project example.org/team/lib\n" in host.pytest().has(passed=1).output
    host.kill_daemon()
    host.start_daemon()
    host.pytest(cwd=other).has(passed=1)
    assert host.said("leased") == ["1", "2"]


def test_run_learns_a_cuda_binary_under_a_wrapper_by_name(host):
    subprocess.run(
        ["cc", TESTS / "kit" / "kernel.c", "-ldl", "-o", host.suite / "kernel"], check=True
    )
    profiler = ["sh", "-c", "./kernel 3 leasectl status --json; exit $?"]
    leases = [json.loads(host.ctl("run", "--name", "bench", "--", *profiler)) for _ in range(2)]
    first, second = (status["cards"][0]["holders"][0] for status in leases)
    assert first["exclusive"]
    assert second["memory_bytes"] == pytest.approx((3 * GIB + 600 * MIB) * 1.01)
    assert [process["command"] for process in second["processes"]] == ["kernel"]


def test_sizes_are_listed_exported_forgotten_and_imported(make_host):
    host, other = make_host(), make_host()
    host.write(
        test_it="@pytest.mark.parametrize('n', [1, 2])\ndef test_it(n): use(n)\ndef test_other(): use(3)"
    )
    host.pytest().has(passed=3)
    assert host.ctl("sizes").splitlines()[2].split()[:3] == ["3", "GiB", "1"]
    assert host.ctl("sizes", "--project", "another") == "No sizes have been learned.\n"
    host.ctl("sizes", "export", host.root / "sizes.json")
    assert "Imported 3 sizes" in other.ctl("sizes", "import", host.root / "sizes.json")
    assert other.sizes() == host.sizes()
    assert "Forgot 1 size." in host.ctl("sizes", "forget", "test_it.py::test_it[1]")
    assert "Forgot 2 sizes." in other.ctl("sizes", "forget", "*::test_it")
    assert list(other.sizes()) == ["test_it.py::test_other"]
    assert "say what to forget" in host.ctl("sizes", "forget", status=2)


def test_a_damaged_or_foreign_file_changes_nothing(host):
    good = {"project": "p", "name": "t", "peak_bytes": [5], "counts": [1]}

    def export(*sizes, version=1):
        return json.dumps({"format": "leased-sizes", "version": version, "sizes": sizes})

    for content, complaint in (
        (export(good)[:-9], "line 1, column"),
        ('{"name": "package"}', "not written by `leasectl sizes export`"),
        (export(good, version=2), "upgrade leased"),
        (export(good, {**good, "peak_bytes": [-1]}), "entry 2: peak_bytes cannot be [-1]"),
        (export(*[good] * 500, {**good, "counts": []}), "entry 501: peak_bytes and counts"),
        (export(good, {**good, "name": "x" * 5_000_000}), "entry 2 is too long: a name has"),
        (export(good, version=0.5), 'write "version": 1'),
        (export({**good, "name": "\ud800"}), "entry 1: name cannot be"),
        (export(good).replace("[5]", f"[{'5' * 5000}]"), "a number or a nesting beyond reason"),
        (export(good, 7), "entry 2 is not an object"),
    ):
        (host.suite / "sizes.json").write_text(content)
        assert complaint in host.ctl("sizes", "import", "sizes.json", status=2)
    assert host.sizes() == {}
    (host.suite / "sizes.json").write_text(
        export({**good, "\ud800": 1}, version=1.0).replace(", ", ",\r\n"), encoding="utf-16"
    )
    assert "Imported 1 size." in host.ctl("sizes", "import", "sizes.json")


def test_every_page_of_a_large_import_reaches_running_and_later_jobs(host):
    sizes = [
        {"project": "p", "name": f"t{n:05}", "peak_bytes": [GIB], "counts": [1], "seconds": 1}
        for n in range(20_000)
    ]
    export = {"format": "leased-sizes", "version": 1, "sizes": sizes}
    (host.suite / "sizes.json").write_text(json.dumps(export))

    def source(line):
        grant = line.ask(acquire={"name": "t19999"})["grant"]
        line.ask(release={"outcome": "unused"})
        return grant["source"]

    with host.connect() as running:
        running.ask(hello={"project": "p"})
        assert source(running) == "default"
        host.ctl("sizes", "import", "sizes.json")
        assert source(running) == "learned"
    host.status()  # after the hang-up, at which the daemon drops a project that nobody uses
    with host.connect() as later:
        later.ask(hello={"project": "p"})
        assert source(later) == "learned"
        host.ctl("sizes", "forget", "t19999")
        assert source(later) == "default"


def test_runs_that_only_set_up_teach_nothing(host):
    host.write(test_it="def test_it(): use(18)")
    host.pytest("--setup-only").ends()
    assert host.sizes() == {}


FORKED = """
    from _pytest.runner import runtestprotocol
    import pickle

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(item):
        config, (reader, writer) = item.config, os.pipe()
        if not (pid := os.fork()):
            reports = runtestprotocol(item, log=False)
            data = [config.hook.pytest_report_to_serializable(config=config, report=r) for r in reports]
            with open(writer, "wb") as pipe: pickle.dump(data, pipe)
            os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe: reports = pickle.load(pipe)
        os.waitpid(pid, 0)
        for data in reports:
            report = config.hook.pytest_report_from_serializable(config=config, data=data)
            item.ihook.pytest_runtest_logreport(report=report)
        return True
"""


def test_tests_in_forked_children_are_learned_and_limited(host):
    host.write(
        conftest=FORKED,
        test_it="""
        import torch

        def test_small(): tensor(0.5)
        def test_large(): tensor(2)
        def test_raw(): use(3)
    """,
    )
    output = host.pytest("--leased-limit=0.6GB").has(passed=1, failed=2).output
    assert "peaked at 2.00 GiB" in output and "peaked at 3.00 GiB" in output
    small = host.sizes()["test_it.py::test_small"]
    assert small["seconds"] and 1 <= small["peak_bytes"][0] / GIB < 1.2


def test_a_new_test_in_a_forked_child_is_not_held_to_an_estimate(host):
    host.write(
        conftest=FORKED,
        test_it="""
        def test_small(): use(0.5)
        def test_large(): use(18)
    """,
    )
    host.holding("neighbour", "1GiB")
    host.pytest("-k", "small", "--leased-default=2GiB").has(passed=1, deselected=1)
    job = host.pytest()
    assert host.waits("test_large")["exclusive"]
    host.release("neighbour")
    job.has(passed=2)


def test_a_limit_that_cannot_be_checked_says_so(make_host):
    host = make_host("24GiB", "--pids", "hidden")
    host.write(test_it="def test_it(): use(3)")
    job = host.pytest("--leased-limit=1GiB", env={"LEASED_METER": "off"})
    assert "size was not checked" in job.has(passed=1).output
    assert "peaked at 3.00 GiB" in host.pytest("--leased-limit=1GiB").has(failed=1).output


def test_ids_that_hold_an_address_are_learned_apart(host):
    host.write(
        test_it="""
        class Model:
            def __init__(self, gib): self.gib = gib

        @pytest.mark.parametrize("model", [Model(1), Model(3)], ids=repr)
        def test_it(model, gpu_lease): use(model.gib); say("leased", gpu_lease.memory_bytes >> 30)
    """
    )
    for _ in range(2):
        host.pytest().has(passed=2)
    assert host.said("leased") == ["1", "1", "1", "3"]


def test_counts_are_read_from_multi_gpu_and_from_unittests_reasons(make_host):
    host = make_host("4x24GiB")
    host.write(
        test_it="""
        import unittest
        needs_three = unittest.skipUnless(True, "Requires at least 3 GPUs")

        def leased(): return sum(bool(card["holders"]) for card in status()["cards"])

        @pytest.mark.multi_gpu(4)
        def test_positional(): assert leased() == 4

        @pytest.mark.multi_gpu(gpu_num=3)
        def test_keyword(): assert leased() == 3

        class TestCase(unittest.TestCase):
            @needs_three
            def test_method(self): assert leased() == 3
            def test_plain(self): assert leased() == 1

        @unittest.skipIf(False, "needs 2 GPUs")
        class TestWhole(unittest.TestCase):
            def test_it(self): assert leased() == 2
    """
    )
    host.pytest().has(passed=5)


def test_a_nested_lease_that_asks_for_more_is_told_so(host):
    host.write(test_it='@pytest.mark.gpu(memory="9GiB")\ndef test_it(): pass')
    told = "asks for more than the lease inside which it runs, and has only that: 4 GiB on 1 card"
    outer = "run", "--memory=4GiB", "--"
    assert told in host.ctl(*outer, "leasectl", "run", "--memory=50%", "true")
    assert told in host.ctl(*outer, "pytest", "-p", "leased.client")
    assert host.ctl(*outer, "leasectl", "run", "--memory=4GiB", "true") == ""
