"""The public names and signatures. Run this file to rewrite the list."""

import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import attrs
import pytest

PINNED = Path(__file__).with_name("public_api.txt")
ADAPTERS = ("gymnasium", "jax", "pettingzoo", "ray", "rllib", "rsl_rl", "sb3", "torch", "trl")
MODULES = [f"rlbus.{name}" for name in ("utils", "events", "connectors", "traces", "handlers")]
MODULES += [
    "rlbus",
    "rlbus.checkpoints",
    "rlbus.adapters",
    *(f"rlbus.adapters.{name}" for name in ADAPTERS),
]


def signature(fn):
    """Names, kinds and defaults: what a caller depends on."""

    def plain(parameter):
        default = parameter.default
        if (
            not isinstance(default, int | float | str | tuple | None)
            and default is not parameter.empty
        ):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(plain, inspect.signature(fn).parameters.values())))


def describe_class(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rlbus.")]
    has_init = any("__init__" in vars(base) for base in ours)
    yield name + (signature(cls) if has_init else "")
    fields = {field.name for field in attrs.fields(cls)} if attrs.has(cls) else set()
    for member in sorted({member for base in ours for member in vars(base)} - fields):
        if not member.startswith("_"):
            value = getattr(cls, member)
            yield f"{name}.{member}" + (signature(value) if callable(value) else "")


def describe(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value, name = getattr(module, name), f"{module_name}.{name}"
        if module_name == "rlbus" and inspect.isclass(value):  # described in its own package
            yield name
        elif inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield name + (signature(value) if callable(value) else f" = {value!r}")


def today():
    return [line for module in MODULES for line in describe(module)]


def split(line):
    """Return a line's name, and what follows it: a signature, a value or nothing."""
    return re.fullmatch(r"([\w.]+)(.*)", line).groups()


@pytest.mark.slow
def test_the_public_surface_is_the_pinned_one():
    assert today() == PINNED.read_text().splitlines()


@pytest.mark.slow
def test_every_public_name_says_what_it_does():
    found = {name: pkgutil.resolve_name(name) for name, _ in map(split, today())}
    silent = [
        name
        for name, value in found.items()
        if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, property)
        if not (value.__doc__ if inspect.isclass(value) else inspect.getdoc(value))
    ]
    assert silent == []


if __name__ == "__main__":
    from support.loopback import stay_on_loopback

    stay_on_loopback()
    PINNED.write_text("".join(f"{line}\n" for line in today()))
