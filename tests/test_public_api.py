"""The public names and signatures. Run this file to rewrite today's list, never a released one."""

import ast
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import attrs
import pytest

PINNED = Path(__file__).with_name("public_api.txt")
RELEASED = sorted(Path(__file__).parent.glob("formats/*/public_api.txt"))
ADAPTERS = ("gymnasium", "pettingzoo", "ray", "rllib", "rsl_rl", "sb3", "torch")
MODULES = [f"rlbus.{name}" for name in ("utils", "events", "connectors", "traces", "handlers")]
MODULES += ["rlbus.adapters", *(f"rlbus.adapters.{name}" for name in ADAPTERS)]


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


def today():
    return [line for module in MODULES for line in describe(module)]


def split(line):
    """Return a line's name, and what follows it: a signature, a value or nothing."""
    return re.fullmatch(r"([\w.]+)(.*)", line).groups()


def parameters(text):
    """Return the positional names in order, each name's default, and the starred kinds."""
    args = ast.parse(f"def f{text}: ...").body[0].args
    positional = [arg.arg for arg in args.posonlyargs + args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    names = positional + [arg.arg for arg in args.kwonlyargs]
    written = [default and ast.unparse(default) for default in defaults]
    starred = {kind for kind in ("vararg", "kwarg") if getattr(args, kind)}
    return positional, dict(zip(names, written, strict=True)), starred


def still_works(old, new):
    """Tell whether every use of the old signature or value means the same with the new one."""
    if not (old.startswith("(") and new.startswith("(")):
        return new == old or (not old and still_works("()", new))
    (order, defaults, starred), (order_now, defaults_now, starred_now) = map(parameters, (old, new))
    return (
        order_now[: len(order)] == order
        and starred <= starred_now
        and defaults.keys() <= defaults_now.keys()
        and all(default in (None, defaults_now[name]) for name, default in defaults.items())
        and all(defaults_now[name] for name in defaults_now.keys() - defaults.keys())
    )


@pytest.mark.parametrize(
    ("old", "new", "works"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("(a, *, b=1)", "(a=0, b=1)", True),
        ("(a, b=1)", "(a, c=2, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(*, a=1)", "(*, b=1)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, **more)", "(a)", False),
        ("", "(a=1)", True),
        ("", "(a)", False),
        (" = 1", " = 2", False),
    ],
)
def test_what_counts_as_a_break(old, new, works):
    assert still_works(old, new) is works


@pytest.mark.slow
def test_the_public_surface_is_the_pinned_one():
    assert today() == PINNED.read_text().splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.parent.name)
def test_every_released_name_still_works(released):
    present = dict(map(split, today()))
    broken = [
        f"{name}{old} is now {present.get(name, 'gone')}"
        for name, old in map(split, released.read_text().splitlines())
        if name not in present or not still_works(old, present[name])
    ]
    assert broken == []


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
