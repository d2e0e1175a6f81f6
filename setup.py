"""Each folder at the top installs as a subpackage of the namespace package `rlbus`."""

from pathlib import Path

from setuptools import setup

MARKERS = sorted(Path().glob("*/py.typed"))
FOLDERS = [marker.parent for marker in MARKERS]

setup(
    packages=[
        ".".join(("rlbus", *init.parent.parts))
        for folder in FOLDERS
        for init in sorted(folder.rglob("__init__.py"))
    ],
    package_dir={f"rlbus.{folder}": str(folder) for folder in FOLDERS},
)
