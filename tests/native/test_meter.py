"""The meter's C source, with a fake driver, under sanitizers. cases.c has the tests."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import PATIENCE_SECONDS, REPOSITORY

HERE = Path(__file__).parent
CASES = re.findall(r"^    CASE\((\w+)\),$", (HERE / "cases.c").read_text(), re.M)
pytestmark = pytest.mark.xdist_group("native")


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def program(request, tmp_path_factory):
    path, native = tmp_path_factory.mktemp("native") / "cases", REPOSITORY / "native"
    options = "-g", "-O1", "-Wall", "-Werror", "-fno-sanitize-recover=all", "-no-pie", f"-I{native}"
    sources = *native.glob("*.c"), *HERE.glob("*.c")
    linking = "-Wl,--wrap=poll,--wrap=clock_gettime", "-ldl"
    command = ["cc", f"-fsanitize={request.param}", *options, *sources, *linking, "-o", path]
    subprocess.run(command, check=True)
    return path


@pytest.mark.parametrize("case", CASES)
def test_it(program, case):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        done = subprocess.run(
            [program, case, f"{folder}/page", f"{folder}/socket"],
            env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"},
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")
