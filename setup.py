"""`front/` installs as `rlbus`, and each other folder at the top as a subpackage of it."""

import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MARKERS = sorted(Path().glob("*/py.typed"))
FOLDERS = {
    "rlbus" if marker.parent.name == "front" else f"rlbus.{marker.parent}": marker.parent
    for marker in MARKERS
}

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
        ".".join((package, *init.parent.parts[1:]))
        for package, folder in FOLDERS.items()
        for init in sorted(folder.rglob("__init__.py"))
    ],
    package_dir={package: str(folder) for package, folder in FOLDERS.items()},
    ext_modules=[KERNELS],
    cmdclass={"build_ext": BuildWhatBuilds},
)
