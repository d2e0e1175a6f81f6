"""The public names and signatures. Run this file to rewrite the pinned list."""

import enum
import importlib
import inspect
from pathlib import Path

import attrs
import pytest

PINNED = Path(__file__).with_name("public_api.txt")
ADAPTERS = [f"adapters.{name}" for name in ("gymnasium", "pettingzoo", "ray", "rllib", "sb3")]
MODULES = [f"rlbus.{name}" for name in ("utils", "events", "connectors", "traces", "handlers")]
MODULES += [f"rlbus.{name}" for name in ADAPTERS]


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
        if inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield name + (signature(value) if callable(value) else f" = {value!r}")


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_the_public_surface_is_the_pinned_one(module):
    pinned = [line for line in PINNED.read_text().splitlines() if line.startswith(f"{module}.")]
    assert list(describe(module)) == pinned


if __name__ == "__main__":
    from support.loopback import stay_on_loopback

    stay_on_loopback()
    PINNED.write_text("".join(f"{line}\n" for module in MODULES for line in describe(module)))
