"""`check_plugin` passes the built-in plugins, and names each fault in how another registers."""

import sys

import pytest

from magnitude.interfaces.registry import installed
from magnitude.testing import ConformanceError, check_plugin

DRAFTER = "TextDrafter(name='echo', start=print)"


def hook(kind, *items, decorator="@hookimpl"):
    calls = "".join(f"    register({item})\n" for item in items)
    return f"{decorator}\ndef register_{kind}(register):\n{calls}"


def architecture(fields):
    return hook("architectures", f"Architecture(name='new', build=print, {fields})")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(source):
        metadata = tmp_path / "trial-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: trial\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[magnitude]\ntrial = trial_plugin\n")
        imports = "from types import SimpleNamespace\nfrom magnitude.api import *\n"
        (tmp_path / "trial_plugin.py").write_text(imports + source)
        (tmp_path / "triton.py").touch()
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("trial_plugin", None)


@pytest.mark.parametrize("plugin", installed().plugins, ids=lambda plugin: plugin.name)
def test_the_installed_plugins_pass(plugin):
    assert check_plugin(plugin.name) == plugin.provides


def test_a_drafter_passes(install):
    install("print('noise', end='')\n" + hook("drafters", DRAFTER))
    assert check_plugin("trial") == {"drafters": ["echo"]}


def test_a_plugin_that_is_not_installed_fails():
    with pytest.raises(ConformanceError, match="0 entry points"):
        check_plugin("trial")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_module", "fails to register: ModuleNotFoundError"),
        (hook("drafter", DRAFTER), "unknown hook 'register_drafter'"),
        (hook("drafters", DRAFTER, decorator=""), "provides nothing"),
        (hook("drafters", "object()"), "takes GraphDrafter or TextDrafter"),
        (hook("drafters", "TextDrafter(name='', start=print)"), "distinct names"),
        (hook("drafters", DRAFTER, DRAFTER), "distinct names"),
        (hook("tuners", DRAFTER), "takes Tuner"),
        (hook("backends", "Backend(name='NPU', open=print)"), "'NPU' cannot be chosen"),
        (hook("quantizers", "Quantizer('q', recipes=(Recipe('auto', print),))"), "be chosen"),
        (architecture("families=()"), "no family"),
        (architecture("families=('new')"), "families of new must be a tuple"),
        (architecture("families=('new',), ignored_tensors='*.extra'"), "ignored_tensors"),
    ],
)
def test_broken_plugins_fail(source, cause, install):
    install(source)
    with pytest.raises(ConformanceError, match=cause):
        check_plugin("trial")


def test_importing_a_framework_to_register_fails(install, monkeypatch):
    install("import triton\n" + hook("drafters", DRAFTER))
    monkeypatch.setitem(sys.modules, "triton", object())
    with pytest.raises(ConformanceError, match="imports triton to register"):
        check_plugin("trial")
