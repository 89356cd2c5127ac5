"""Compiles the meter into the package. pyproject.toml has everything else."""

import platform
import runpy
import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

native = runpy.run_path("native/build.py")


class BuildWithMeter(build_py):
    """A wheel gets a meter for each processor. Without one, leased falls back, and says so."""

    def run(self) -> None:
        super().run()
        folder, machines = Path(self.build_lib, "leased/client/meter"), native["MACHINES"]
        if self.editable_mode:
            folder, machines = Path("client/meter"), [platform.machine()]
        for machine in machines:
            try:
                native["build"](folder, machine, native["zig_for"](machine))
            except subprocess.CalledProcessError as error:
                self.warn(f"there will be no meter for {machine}: {error}")


setup(cmdclass={"build_py": BuildWithMeter})
