"""Each folder at the top installs as a subpackage of the namespace package `rlbus`."""

import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MARKERS = sorted(Path().glob("*/py.typed"))
FOLDERS = [marker.parent for marker in MARKERS]

# Fused multiply-adds would make results depend on the processor. Without errno and traps, the
# compiler can use vectors for square roots and comparisons, and no value changes.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]

KERNELS = Extension(
    "rlbus.kernels._compiled",
    sources=["kernels/_compiled.c"],
    depends=["kernels/loops.h"],
    include_dirs=[numpy.get_include()],
    extra_compile_args=["/std:c11"] if sys.platform == "win32" else FLAGS,
    optional=True,  # with no compiler the install goes on, and the generic kernels run
)


class BuildWhatBuilds(build_ext):
    """Forgets an extension that failed, which a strict editable install would try to link."""

    def build_extensions(self):
        super().build_extensions()
        self.extensions = [
            each for each in self.extensions if Path(self.get_ext_fullpath(each.name)).exists()
        ]


setup(
    packages=[
        ".".join(("rlbus", *init.parent.parts))
        for folder in FOLDERS
        for init in sorted(folder.rglob("__init__.py"))
    ],
    package_dir={f"rlbus.{folder}": str(folder) for folder in FOLDERS},
    ext_modules=[KERNELS],
    cmdclass={"build_ext": BuildWhatBuilds},
)
