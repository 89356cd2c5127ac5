"""The meter against NVIDIA's own driver and PyTorch's own runtime, which load without a card.

`make .driver` fetches the driver.
"""

import json
import os
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import REPOSITORY, TESTS

DRIVER = REPOSITORY / ".driver" / "cuda-compat" / "libcuda.so.1"
pytestmark = pytest.mark.skipif(
    not (DRIVER.exists() or os.environ.get("CI")), reason="needs `make .driver`"
)


@pytest.fixture
def bare(make_host):
    """No rig, and no daemon."""
    return make_host(None, daemon=False)


@pytest.mark.parametrize("way", ["first", "late"])
def test_the_meters_own_check_passes(bare, way):
    bare.start(sys.executable, "-m", "leased.client.meter.probe", way, DRIVER, "").ends()


def test_every_version_of_a_counted_call_is_the_meters_and_a_launch_is_the_drivers(bare):
    code = f"""
        import ctypes
        from leased.client import cuda
        from leased.client.meter import install, probe

        files = install.write({str(DRIVER)!r})
        meter, driver = install.load(files), ctypes.CDLL("libcuda.so.1")
        assert probe.check_entries(driver, cuda.library_of(meter.cuMemAlloc_v2)) > 500
        for entry in (driver.cuLaunchKernel, probe._entry(driver, "cuLaunchKernel", 12000, 0)):
            assert os.path.samefile(cuda.library_of(entry), {str(DRIVER)!r})
        install.remove(files)
    """
    bare.python(code).ends()


@pytest.mark.parametrize("way", ["first", "late"])
@pytest.mark.parametrize(
    ("library", "call"), [("libcudart", "cudaGetDeviceCount"), ("libcublas", "cublasCreate_v2")]
)
def test_pytorchs_libraries_store_the_meters_entry_and_not_the_drivers(bare, way, library, call):
    [path] = Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/{library}.so.*")
    script = TESTS / "kit" / "stored_entries.py"
    output = bare.start(sys.executable, script, DRIVER, way, path, call).ends().output
    assert json.loads(output) == ["meter"]
