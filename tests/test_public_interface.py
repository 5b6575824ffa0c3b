"""Programs that follow the docs of 0.2.0 keep working, and the present interface is exported and documented.

`released/0.2.0/interface.json` holds the parameters of every name that those docs show, and every command's options,
as that release itself reported them.
"""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
from annotationlib import Format

import pytest

import real_or_clone
from benchmarks.make_reference import PUBLIC_NAMES, read_help
from tests.conftest import CHECKOUT

INTERFACE = json.loads((CHECKOUT / "tests/released/0.2.0/interface.json").read_text())
DOCUMENTED_NAMES = [f"{module}:{name}" for module, names in PUBLIC_NAMES.items() for name in names]


def get_parameters(function):
    return inspect.signature(function, annotation_format=Format.STRING).parameters


@pytest.mark.parametrize(("name", "released_parameters"), INTERFACE["python"].items())
def test_released_name_accepts_its_released_arguments(name, released_parameters):
    value = pkgutil.resolve_name(name)
    if not released_parameters:
        return
    signature = inspect.signature(value, annotation_format=Format.STRING)
    signature.bind(**dict.fromkeys(released_parameters))
    positional = [parameter for parameter in signature.parameters.values() if parameter.kind < parameter.VAR_POSITIONAL]
    assert all(parameter.name == released for parameter, released in zip(positional, released_parameters, strict=False))


@pytest.mark.parametrize(("command", "released_options"), INTERFACE["options"].items())
def test_released_command_keeps_its_options(command, released_options):
    assert set(released_options) <= set(re.findall(r"--[a-z][a-z0-9-]*", read_help(command)))


def test_exports_match_all_and_resolve():
    assert set(real_or_clone.__all__) == {*PUBLIC_NAMES["real_or_clone"], "EXAMPLE_PATH"} <= set(dir(real_or_clone))
    assert all(getattr(real_or_clone, name).__name__ == name for name in PUBLIC_NAMES["real_or_clone"])


def test_importing_the_package_loads_no_dependency():
    script = "import sys, real_or_clone; sys.exit(bool({'numpy', 'torch', 'pandas'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, check=True)


@pytest.mark.parametrize("name", DOCUMENTED_NAMES)
def test_docstring_describes_every_parameter(name):
    value = pkgutil.resolve_name(name)
    assert value.__doc__
    if inspect.isfunction(value):
        arguments = value.__doc__.partition("Args:")[2]
        assert [
            parameter for parameter in get_parameters(value) if not re.search(rf"\b{parameter}[:,]", arguments)
        ] == []
