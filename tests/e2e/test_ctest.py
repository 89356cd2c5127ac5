"""The recipe in examples/leased.cmake, with real CMake. Each test keeps plain ctest's verdict."""

import json
import re
import sys
import textwrap

import pytest
from harness import GIB, REPOSITORY, needs, until

pytestmark = needs("cmake")
RECIPE = f"-DCMAKE_PROJECT_INCLUDE={REPOSITORY}/examples/leased.cmake"
# `py(NAME CODE)` adds a test that runs some Python, in which `|` separates statements.
HEAD = f"""
cmake_minimum_required(VERSION 3.19)
project(solver NONE)
include(CTest)
function(py name code)
  add_test(NAME "${{name}}" COMMAND {sys.executable} ${{CMAKE_SOURCE_DIR}}/work.py "${{code}}")
endfunction()
"""
WORK = """
    import os, select, sys, time, rawcuda
    from suitekit import *
    def run_helper():  # it leaves its parent. A helper that outlived the test would keep the meter
        line = f"{sys.executable} {sys.argv[0]} 'use(2)|print(os.getpid())' &"
        with contextlib.suppress(ProcessLookupError):
            select.select([os.pidfd_open(int(os.popen(line).read()))], [], [])
    exec(sys.argv[1].replace("|", "\\n"))
"""


def configure(host, tests, folder="build", *options):
    host.write(**{"CMakeLists.txt": HEAD + textwrap.dedent(tests), "work.py": WORK})
    host.start("cmake", "-B", folder, *(options or [RECIPE])).ends()


def ctest(host, *options, folder="build", **others):
    return host.start("ctest", "--test-dir", folder, "--output-on-failure", *options, **others)


def verdicts(job):
    lines = re.findall(r"Test +#\d+: (.+?) \.\.+[ *]*([A-Za-z ]*[a-z])", job.ends(None).output)
    return dict(lines)


MIXED = r"""
    add_test(NAME quoting COMMAND sh -c [[test "$1,$2,$3" = 'a;b,,${x}']] sh "a;b" "" "\${x}")
    py("open[" "use(1)")
    py(pattern "use(1)|print('OK')")
    py(fails "use(1)|sys.exit(3)")
    py(will_fail "use(1)|sys.exit(3)")
    py(two_cards "rawcuda.device_count() == 2 or sys.exit(77)|keep(14, 0)|keep(14, 1)")
    py(two_more "rawcuda.device_count() == 2 or sys.exit(77)|keep(14, 1)|keep(14, 0)")
    py(hides "assert rawcuda.device_count() == 0")
    py(own_path "use(3)")
    py(hangs "time.sleep(600)")
    py(hangs_on_card "use(1)|time.sleep(600)")
    add_test(NAME unbuilt COMMAND ${CMAKE_BINARY_DIR}/missing)
    add_test(NAME hangs_quietly COMMAND sh -c "exec sleep 600 >/dev/null 2>&1")
    add_test(NAME hangs_bare COMMAND env -i /bin/sleep 600)
    py(helper "keep(1)|run_helper()")
    set_tests_properties(pattern PROPERTIES PASS_REGULAR_EXPRESSION "^OK\n$")
    set_tests_properties(will_fail unbuilt PROPERTIES WILL_FAIL ON)
    set_tests_properties(two_cards two_more PROPERTIES SKIP_RETURN_CODE 77)
    set_tests_properties(hides PROPERTIES ENVIRONMENT "A=b;CUDA_VISIBLE_DEVICES=")
    set_tests_properties(own_path PROPERTIES ENVIRONMENT "LD_LIBRARY_PATH=$ENV{LD_LIBRARY_PATH}")
    set_tests_properties(hangs hangs_on_card hangs_quietly hangs_bare PROPERTIES TIMEOUT 1 WILL_FAIL ON)
"""


def test_every_test_has_the_verdict_of_plain_ctest(make_host):
    host = make_host("2x24GiB")
    configure(host, MIXED, "plain", "-DNO_RECIPE=1")
    configure(host, MIXED)
    alone = verdicts(ctest(host, folder="plain"))
    assert {name: verdict for name, verdict in alone.items() if verdict != "Passed"} == {
        "fails": "Failed", "hangs": "Timeout", "hangs_on_card": "Timeout", "unbuilt": "Not Run",
        "hangs_quietly": "Timeout", "hangs_bare": "Timeout",
    }  # fmt: skip
    alone["hangs_quietly"] = "Subprocess killed"  # no line of leased's could reach ctest
    for _ in ("first", "learned"):
        assert verdicts(ctest(host, "-j8")) == alone
    sizes = host.sizes()
    assert {size["project"] for size in sizes.values()} == {"solver"}
    assert sizes["two_cards"]["counts"][-1] == 2 and sizes["own_path"]["peak_bytes"][-1] >= 3 * GIB
    assert "open[" in sizes and not {"quoting", "hides"} & set(sizes)
    assert not host.refused()
    until(lambda: not list(host.root.glob("leased-meter-*/*")), "its files going")


def test_a_wait_is_not_timed_a_size_carries_over_and_cpu_tests_never_wait(host):
    tests = """
        py(cpu "pass")
        py(only_looks "rawcuda.device_count()")
        add_subdirectory(large)
    """
    large = """
        py(one "use(14)")
        py(two "use(14)")
        py(grows "use(14 if said('more') else 1)")
        set_tests_properties(one grows PROPERTIES TIMEOUT 4)
    """
    host.write(**{"large/CMakeLists.txt": large})
    for folder in ("build", "other"):
        configure(host, tests, folder)
    ctest(host).ends()
    host.say("more")
    host.holding("neighbour", "15GiB")
    job = ctest(host, "-j4", "--timeout", "4", folder="other/large")
    until(lambda: [w["waited_seconds"] > 4.5 for w in host.status()["waiting"]] == [True] * 3)
    assert 14 * GIB <= host.waits("one")["memory_bytes"] < 16 * GIB
    ctest(host, "-R", "cpu|only_looks").ends()
    host.release("neighbour")
    assert list(verdicts(job).values()) == ["Passed"] * 3
    assert not host.refused()


def test_a_test_that_is_refused_fails_whatever_its_properties(host):
    tests = f"""
        py(direct "use(1)")
        py(grows "try: use(14 if said('more') else 1)|except MemoryError: sys.exit(77)")
        add_test(NAME script COMMAND sh -c "{sys.executable} ${{CMAKE_SOURCE_DIR}}/work.py 'use(1)' || exit 1")
        set_tests_properties(direct script PROPERTIES WILL_FAIL ON)
        set_tests_properties(grows PROPERTIES SKIP_RETURN_CODE 77)
    """
    configure(host, tests, "build", RECIPE, "-DLEASED_WAIT_SECONDS=1")
    ctest(host, "-R", "grows").ends()
    host.say("more")
    host.holding("neighbour", "15GiB")
    job = ctest(host, "-j2", "-E", "grows")
    assert list(verdicts(job).values()) == ["Subprocess killed"] * 2 and "neighbour" in job.output
    job = ctest(host, "-R", "grows")  # by itself, or the others' turns could keep it from starting
    assert (
        verdicts(job) == {"grows": "Subprocess killed"} and "was refused GPU memory" in job.output
    )


@pytest.mark.parametrize(
    "picks", ["keep(14, card)", "os.environ['CUDA_VISIBLE_DEVICES'] = str(card)|keep(14)"]
)
def test_resource_groups_are_leased_on_the_cards_that_ctest_gives(make_host, picks):
    host = make_host("2x24GiB")
    code = f"card = int(os.environ['CTEST_RESOURCE_GROUP_0_GPUS'][3])|{picks}|say('in')|hear('go')"
    configure(host, f'py(a "{code}")\nset_tests_properties(a PROPERTIES RESOURCE_GROUPS "gpus:1")')
    spec = {"version": {"major": 1, "minor": 0}, "local": [{"gpus": [{"id": "1"}]}]}
    host.write(**{"cards.json": json.dumps(spec)})
    job = ctest(host, "--resource-spec-file", host.suite / "cards.json")
    host.hears("in")
    assert [len(card["holders"]) for card in host.status()["cards"]] == [0, 1]
    assert [card["contexts"] for card in host.counters()] == [0, 1]
    host.say("go")
    job.ends()


LOOKS = "say('in', n.nvmlDeviceGetMemoryInfo(n.nvmlDeviceGetHandleByIndex(0)).used >> 30)"


@pytest.mark.parametrize("inherited", [None, "0,1"])
def test_a_test_goes_to_the_free_card_and_cancel_ends_it(make_host, inherited):
    host = make_host("2x24GiB")
    configure(host, f"""py(a "keep(14)|import pynvml as n|n.nvmlInit()|{LOOKS}|hear('never')")""")
    host.holding("neighbour", "20GiB", holds=20, env={"CUDA_VISIBLE_DEVICES": "0"})
    job = ctest(host, env={"CUDA_VISIBLE_DEVICES": inherited})
    assert host.hears("in") == ["14"]  # the neighbour's memory is hidden
    [holder] = host.status()["cards"][1]["holders"]
    assert holder["used_bytes"] > 14 * GIB
    host.ctl("cancel", holder["id"])
    assert verdicts(job)["a"].startswith("Subprocess") and not host.refused()


def test_a_child_that_keeps_ctest_waiting_is_timed_and_an_empty_path_keeps_the_meter(host):
    tests = """
        add_test(NAME child COMMAND sh -c "sleep 600 & exit 0")
        add_test(NAME path COMMAND sh -c [[test -e "$LD_LIBRARY_PATH/libcuda.so.1"]])
        set_tests_properties(child PROPERTIES TIMEOUT 1)
        set_tests_properties(path PROPERTIES ENVIRONMENT "LD_LIBRARY_PATH=;LD_PRELOAD=")
    """
    configure(host, tests)
    configure(host, tests, "plain", "-DNO_RECIPE=1")
    assert verdicts(ctest(host)) == verdicts(ctest(host, folder="plain")) | {"path": "Passed"}


def test_a_run_is_one_job_to_a_drain_and_its_fixtures_server_is_no_leftover(host):
    server = (
        "os.fork() and (hear('up'), os._exit(0))|os.closerange(0, 3)|keep(10)|say('up')|hear('end')"
    )
    configure(
        host,
        f"""py(server "{server}")\npy(cpu "say('in')|hear('drained')")\npy(last "use(1)|say('end')")""",
    )
    job = ctest(host)
    try:
        host.hears("in")
        assert "1 job still running" in host.ctl("drain", "0")
        until(lambda: [holder["state"] for holder in host.holders()] == ["resident"])
        host.say("drained")
        job.ends()
    finally:
        host.say("end")
    host.ctl("drain", "0", "--wait")


def test_a_fixtures_server_stays_metered_and_pytest_shares_its_tests_lease(host):
    host.write(test_it="def test_it(): use(2)")
    server = "os.fork() and sys.exit()|os.closerange(0, 3)|hear('start')|keep(1)|say('up')"
    server += "|hear('grow')|use(14)|say('grown')"
    tests = f"""
        py(server "{server}")
        py(client "say('start')|hear('up')|use(2)")
        add_test(NAME suite COMMAND {sys.executable} -m pytest -p leased.client ${{CMAKE_SOURCE_DIR}}/test_it.py)
        set_tests_properties(suite PROPERTIES PASS_REGULAR_EXPRESSION "sharing lease.*1 passed")
    """
    configure(host, tests)
    ctest(host).ends()
    host.holding("neighbour", "15GiB", holds=15)
    host.say("grow")
    assert host.waits("between tests")["grows"]
    host.release("neighbour")
    host.hears("grown")
    assert not host.refused()


@needs("valgrind")
def test_memcheck_checks_the_test_itself(host):
    program = "#include <stdlib.h>\nint main(void) { volatile char *p = malloc(4); p[4] = 1; }"
    host.write(**{"unit.c": program})
    host.start("cc", "unit.c", "-o", "unit").ends()
    configure(host, "add_test(NAME unit COMMAND ${CMAKE_SOURCE_DIR}/unit)")
    job = host.start("ctest", "-T", "memcheck", cwd=host.suite / "build", env={"LD_PRELOAD": None})
    assert "IPW - 1" in job.ends().output or "Invalid" in job.output, job.output


def test_without_a_meter_the_run_has_the_cards_to_itself(unmetered):
    configure(unmetered, 'py(one "use(14)")\npy(two "use(14)")')
    unmetered.holding("neighbour", "15GiB", holds=15)
    job = ctest(unmetered, "-j2")
    unmetered.waits("(ctest)")
    ctest(unmetered, "-N").ends()
    unmetered.release("neighbour")
    assert list(verdicts(job).values()) == ["Passed"] * 2, job.output
    assert not unmetered.refused()
    until(lambda: not unmetered.holders())


def test_it_steps_aside_without_a_gpu_and_never_runs_unguarded(make_host):
    host = make_host(daemon=False)
    configure(host, "add_test(NAME cpu COMMAND true)")
    ctest(host, env={"CUDA_VISIBLE_DEVICES": ""}).ends()
    job = ctest(host, env={"LEASED_RESTART_WAIT": "100ms"}).ends(None)
    assert job.status and "no daemon answers" in job.output and not verdicts(job)


@pytest.mark.parametrize("is_metered", [True, False])
def test_a_cancelled_test_does_not_pass_by_answering_sigterm_and_none_runs_unguarded(
    host, is_metered
):
    tests = """
    py(polite "import signal|signal.signal(15, lambda *_: os._exit(0))|keep(1)|say('in')|hear('never')")
    py(next "say('next')")
    """
    configure(host, tests)
    job = ctest(host, env={} if is_metered else {"LEASED_METER": "off"})
    host.hears("in")
    host.ctl("cancel", host.holders()[0]["id"])
    assert verdicts(job) == (
        {"polite": "Subprocess killed", "next": "Passed"} if is_metered else {}
    )
    assert job.status and bool(host.said("next")) == is_metered


def test_a_late_test_does_not_pass_where_ctest_misses_the_line_that_says_so(host):
    tests = """
    add_test(NAME late COMMAND bash -c "exec 2> >(grep -q TIMEOUT); wait $!")
    set_tests_properties(late PROPERTIES TIMEOUT 1)
    """
    configure(host, tests)
    assert verdicts(ctest(host))["late"] in ("Subprocess killed", "Timeout")


@pytest.mark.parametrize("options", ["--timeout 900 --timeout 1", "--overwrite TimeOut=1"])
def test_the_limit_that_ctest_would_take_holds(host, options):
    configure(host, "add_test(NAME late COMMAND sleep 600)")
    assert verdicts(ctest(host, *options.split())) == {"late": "Timeout"}


def test_a_tests_arguments_mean_nothing_to_the_recipe_and_a_word_hides_the_cards(host):
    tests = """
    add_test(NAME CACHE COMMAND sh -c [[test "$*" = "CACHE PARENT_SCOPE"]] sh CACHE PARENT_SCOPE)
    add_test(NAME modifies COMMAND ${CMAKE_COMMAND} -E env --modify LD_LIBRARY_PATH=path_list_append:/x
      sh -c "echo $LD_LIBRARY_PATH | grep -q 'leased-meter.*:/x$'")
    py(hides "assert rawcuda.device_count() == 0")
    set_tests_properties(hides CACHE PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=none)
    """
    configure(host, tests)
    host.holding("neighbour", "15GiB")
    assert verdicts(ctest(host)) == dict.fromkeys(["CACHE", "modifies", "hides"], "Passed")


def test_a_childs_card_1_is_not_its_parents_card_0_under_an_inherited_list(make_host):
    host = make_host("2x24GiB")
    child = f"CUDA_VISIBLE_DEVICES=1 {sys.executable} ${{CMAKE_SOURCE_DIR}}/work.py $CHILD"
    configure(host, f"""py(both "keep(14)|assert not os.system('{child}')")""")
    host.holding("neighbour", "2GiB", env={"CUDA_VISIBLE_DEVICES": 0})
    job = ctest(host, env={"CUDA_VISIBLE_DEVICES": "0,1", "CHILD": "use(14)"})
    assert verdicts(job) == {"both": "Passed"}


def test_a_refusal_fails_a_test_whose_own_process_has_gone(host):
    line = (
        f"(while kill -0 $$; do :; done; {sys.executable} ${{CMAKE_SOURCE_DIR}}/work.py 'use(1)') &"
    )
    tests = f'add_test(NAME left COMMAND sh -c "{line}")'
    configure(host, tests, "build", RECIPE, "-DLEASED_WAIT_SECONDS=1")
    host.holding("neighbour", "23GiB")
    assert "refused GPU memory" in ctest(host).ends(8).output
