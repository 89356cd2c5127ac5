"""The recipe in examples/leased.cmake, with real CMake."""

from harness import GIB, REPOSITORY, needs, until

PROJECT = """
    cmake_minimum_required(VERSION 3.18)
    project(solver NONE)
    enable_testing()
    add_test(NAME quoting COMMAND python ${CMAKE_SOURCE_DIR}/work.py 1 "a\\;b" "" "\\${x} ]]")
    set_tests_properties(quoting PROPERTIES LABELS small)
    add_subdirectory(large)
"""
LARGE = """
    foreach(name one two)
      add_test(NAME ${name} COMMAND python ${CMAKE_SOURCE_DIR}/work.py 14)
    endforeach()
    add_test(NAME hangs COMMAND sleep 600)
    set_tests_properties(one two PROPERTIES TIMEOUT 8 LABELS large)
    set_tests_properties(hangs PROPERTIES TIMEOUT 0.5)
"""
WORK = """
    import sys
    from suitekit import *
    say("arguments", sys.argv[2:])
    use(float(sys.argv[1]))
"""


@needs("cmake")
def test_each_test_is_leased_its_wait_is_not_timed_and_its_size_carries_over(host):
    host.write(**{"CMakeLists.txt": PROJECT, "large/CMakeLists.txt": LARGE, "work.py": WORK})
    for folder in ("build", "other"):
        recipe = f"-DCMAKE_PROJECT_INCLUDE={REPOSITORY}/examples/leased.cmake"
        host.start("cmake", "-B", folder, recipe).ends()
    output = host.start("ctest", "--test-dir", "build", "-j4").ends(8).output
    assert "1 tests failed out of 4" in output and "hangs (Timeout)" in output
    assert str(["a\\;b", "", "${x} ]]"]) in host.said("arguments")
    assert {size["project"] for size in host.sizes().values()} == {"solver"}

    host.holding("neighbour", "15GiB")
    job = host.start("ctest", "--test-dir", "other", "-j4", "-L", "large")
    until(lambda: [w["waited_seconds"] > 9 for w in host.status()["waiting"]] == [True, True])
    assert 14 * GIB <= host.waits("one")["memory_bytes"] < 16 * GIB
    host.release("neighbour")
    assert "0 tests failed out of 2" in job.ends().output
    assert not host.refused()


@needs("cmake")
def test_a_subfolder_is_leased_by_itself_and_its_programs_are_found_as_ctest_finds_them(host):
    project = "cmake_minimum_required(VERSION 3.19)\nproject(solver NONE)\nenable_testing()\n"
    tests = """
        file(COPY unit DESTINATION . FILE_PERMISSIONS OWNER_READ OWNER_EXECUTE)
        add_test(plain unit)
        add_test(NAME "open[" COMMAND unit)
        add_test(NAME unbuilt COMMAND ${CMAKE_BINARY_DIR}/missing)
        set_tests_properties(unbuilt PROPERTIES WILL_FAIL ON)
    """
    files = {"CMakeLists.txt": project + "add_subdirectory(tests)", "tests/CMakeLists.txt": tests}
    host.write(**files)
    (host.suite / "tests/unit").write_text('#!/bin/sh\ntest -n "$LEASED_TENANT"\n')
    recipe = f"-DCMAKE_PROJECT_INCLUDE={REPOSITORY}/examples/leased.cmake"
    host.start("cmake", "-B", "build", recipe).ends()
    for folder in ("build/tests", "build"):
        output = host.start("ctest", "--test-dir", folder).ends(8).output
        assert "1 tests failed out of 3" in output and "unbuilt (Not Run)" in output
    assert set(host.sizes()) == {"plain", "open["}
