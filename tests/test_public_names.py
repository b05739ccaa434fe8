"""Programs written against public_api.txt must keep working: add lines and optional arguments, and remove nothing.

The indented lines are the members of a class that are public. Its others are private, with or without an underscore.
"""

import ast
import doctest
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import jaxlora
from jaxlora.cli.app import app

PINNED = Path(__file__).with_name("public_api.txt")
DOCS = PINNED.parents[1] / "docs"
# Users make these themselves. Other classes come from functions, and their constructors are private.
MADE = re.compile(
    r"Config$|ValueFunction$|^(Batch|Layout|Loader|Loss|Trainer|Trajectory|SFT|DPO|Reward|KTO|Classify|GRPO|Distill|Teacher)$"
)


def signature(function):
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("jaxlora")]
    return sorted({name for base in own for name in [*vars(base), *inspect.get_annotations(base)] if name[0] != "_"})


def describe(name, thing, seen):
    if (known := seen.setdefault(thing, name)) != name:
        yield f"{name} is {known}"
    elif inspect.ismodule(thing):
        for each in sorted(thing.__all__, key=lambda each: (inspect.ismodule(getattr(thing, each)), each)):
            yield from describe(f"{name}.{each}", getattr(thing, each), seen)
    elif inspect.isclass(thing):
        made = signature(thing.__init__) if MADE.search(thing.__name__) else ""
        yield name + made
        for member in members(thing):
            if inspect.isroutine(value := getattr(thing, member, None)) and callable(value):
                yield f"  {name}.{member}{signature(value)}"
            elif not re.search(rf"\b{member}\b", made):
                yield f"  {name}.{member}"
    else:
        yield name + signature(thing)


def surface():
    commands = typer.main.get_command(app).commands
    flags = {name: sorted(flag for each in command.params for flag in each.opts) for name, command in commands.items()}
    return [*describe("jaxlora", jaxlora, {}), *(" ".join(["jaxlora", name, *flags[name]]) for name in sorted(flags))]


def callables():
    """The pinned functions and methods, and the classes that users make."""
    return re.findall(r"^ *(jaxlora[\w.]+)\(", PINNED.read_text(), re.MULTILINE)


def section(thing, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.getdoc(thing) or "", re.MULTILINE)
    return found[1] if found else ""


def test_the_public_names_signatures_and_flags_are_those_pinned():
    pinned = PINNED.read_text().splitlines()
    assert [line for line in surface() if line in pinned or not line.startswith(" ")] == pinned


def test_the_reference_page_has_every_public_name():
    page = (DOCS / "api.md").read_text()
    modules = [jaxlora, *filter(inspect.ismodule, (getattr(jaxlora, name) for name in jaxlora.__all__))]
    assert not [name for module in modules for name in module.__all__ if f"{name}`" not in page]


@pytest.mark.parametrize("name", callables())
def test_help_gives_every_argument_and_an_example_that_fits_the_signatures(name):
    thing = pkgutil.resolve_name(name)
    entries = re.findall(r"^    ([\w*, ]+):", section(thing, "Args"), re.MULTILINE)
    described = {word for entry in entries if entry[0] != " " for word in re.findall(r"\w+", entry)}
    assert described == set(inspect.signature(thing).parameters) - {"self"}

    examples = doctest.DocTestParser().get_examples(section(thing, "Example"))
    assert examples, "There is no Example with a >>> line."
    for node in ast.walk(ast.parse("".join(example.source for example in examples))):
        if isinstance(node, ast.Call) and (path := re.fullmatch(r"jl(\.[\w.]+)", ast.unparse(node.func))):
            called = inspect.signature(pkgutil.resolve_name("jaxlora" + path[1]))
            called.bind(*node.args, **{keyword.arg: keyword.value for keyword in node.keywords})


def test_importing_changes_no_settings_and_loads_no_torch():
    script = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
from jaxlora import *
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert dict(os.environ) == before[1]
assert "torch" not in sys.modules
jax.config.update("jax_num_cpu_devices", 2)  # Refused once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)
