"""Where the meter cannot be used, a job keeps its CUDA, is guarded as plainly as can be, and is told."""

import json
from pathlib import Path

import pytest

SUITE = "def test_it():\n with raw(2): say('in'); hear('seen')"


def plain(text):
    return " ".join(text.split())


def falls_back(host, why, **options):
    host.write(test_it=SUITE)
    job = host.pytest(**options)
    host.hears("in")
    [holder] = host.holders()
    assert holder["exclusive"] and not holder["metered"]
    assert why in plain(host.ctl("status")).partition("has no meter")[2]
    host.say("seen")
    assert why in job.has(passed=1).output.partition("there is no meter: ")[2]


@pytest.fixture
def unchecked(make_host):
    """A host on which no job has run, so the meter has yet to check itself."""
    return make_host(cache=None)


def test_a_driver_with_an_entry_that_the_meter_does_not_know(unchecked):
    host, why = unchecked, "does not know the driver's cuMemAlloc"
    host.env["GPURIG_NEXT_ALLOC"] = "1"
    falls_back(host, why)
    assert why in plain(host.ctl("doctor")).partition("Jobs here run without the meter")[2]
    [card] = json.loads(host.ctl("selftest", "--json"))["cards"]
    assert (card["checks"][0]["verdict"], why in card["checks"][0]["found"]) == ("differs", True)


def test_the_check_runs_once_for_a_driver_and_teaches_nothing(unchecked):
    host = unchecked
    host.write(test_it="def test_it(): use(1)")
    assert "no meter" not in host.pytest("-n2").has(passed=1).output
    first = host.counters()[0]["contexts"]
    host.pytest("-n2").has(passed=1)
    assert host.counters()[0]["contexts"] == first + 1 > 2
    assert list(host.sizes()) == ["test_it.py::test_it"]


def test_a_full_card_neither_holds_up_the_check_nor_fails_it(unchecked):
    host = unchecked
    host.holding("all", None, exclusive=True, env={"LEASED_METER": "off"})
    host.write(test_it="@pytest.mark.no_gpu\ndef test_it(): pass")
    assert "no meter" not in host.pytest().has(passed=1).output
    assert host.counters()[0]["contexts"] == 0


@pytest.mark.parametrize("word", ["off", " OFF\n"])
def test_it_can_be_turned_off(host, word):
    falls_back(host, "LEASED_METER is off", env={"LEASED_METER": word})


def test_any_other_word_is_an_error(host):
    host.write(test_it=SUITE)
    complaint, env = "LEASED_METER: 'maybe' is not one of on, off", {"LEASED_METER": "maybe"}
    assert complaint in host.pytest(env=env).ends(4).output
    assert complaint in host.ctl("run", "true", env=env, status=2)


def test_cuda_has_started_before_leased(host):
    host.write(early="import rawcuda; rawcuda.device_count()")
    env = {"PYTHONPATH": f".:{host.env['PYTHONPATH']}", "PYTEST_ADDOPTS": "-p early"}
    falls_back(host, "CUDA had started before leased did", env=env)


def test_a_child_that_loses_the_meter_keeps_its_cuda_and_is_sized_by_samples(host):
    host.write(
        child="with raw(5): say('in'); hear('seen')",
        test_it=f"""
        def test_it(gpu_lease):
            say("leased", gpu_lease.memory_bytes >> 30)
            env = {{**os.environ, "LD_LIBRARY_PATH": {host.env["LD_LIBRARY_PATH"]!r}}}
            subprocess.run([sys.executable, "child.py"], env=env, check=True)
    """,
    )
    job = host.pytest()
    host.hears("in")
    assert host.holders()[0]["charged_bytes"] > 5 << 30
    host.say("seen")
    job.has(passed=1)
    host.pytest().has(passed=1)
    assert host.said("leased") == ["1", "5"]


def test_a_job_leaves_none_of_the_meters_files(host):
    host.write(test_it="def test_it(): say('folder', os.environ['LD_LIBRARY_PATH'].split(':')[0])")
    host.pytest().has(passed=1)
    folder = Path(host.said("folder")[0])
    assert folder.name.startswith("leased-meter-") and not folder.exists()
    assert not Path("/dev/shm", folder.name).exists()
