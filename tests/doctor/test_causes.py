"""Each cause, statically for all three formats and against the real loader on Linux."""

import os
import sys

import pytest
from doctor.building import SYSTEMS, calling, causes, defining, problem
from doctor.scenarios import (
    CHECK,
    IMPORT,
    SCENARIOS,
    WHAT,
    app_with_helper,
    app_with_torch,
    cases,
    other_torch,
)

from keelrl.doctor import diagnose


@pytest.mark.parametrize(("system", "name"), cases(*SYSTEMS[1:]))
def test_cause_is_found_from_another_system(make_site, system, name):
    build, cause, _ = SCENARIOS[name]
    build(site := make_site(system))
    report = diagnose("app", sites=[site.path])
    assert causes(report) == {cause} - {None}
    assert {module.checked for module in report.modules} == {"static"}


@pytest.mark.parametrize("name", [name for _, name in cases("linux")])
def test_verdict_agrees_with_the_linux_loader(venv, name):
    build, cause, _ = SCENARIOS[name]
    build(venv.site())
    assert venv.imports("app._C") == (cause is None)
    loaded = diagnose("app", python=venv.python)
    assert causes(loaded) == {cause} - {None}
    assert loaded.modules[0].checked == "loaded"
    assert causes(diagnose("app", python=venv.python, static=True)) == causes(loaded)
    assert causes(diagnose("app", sites=[venv.packages])) == causes(loaded)


def test_evidence_names_the_symbol_its_library_and_both_versions(site):
    other_torch(site)
    module = problem(diagnose(sites=[site.path]))
    assert (module.name, module.package) == ("app._C", "app 1.0")
    assert module.summary == "app 1.0 was built against another version of torch than torch 2.1.0."
    assert module.evidence[0].endswith(
        f"1 symbol that {site.file_name('c10')} of torch 2.1.0 lacks"
    )
    assert module.evidence[1].strip() in ("c10::detail::check", "c10::detail::check()")
    assert len(module.evidence) == 2


def test_evidence_gives_the_chain_to_an_absent_library(site):
    SCENARIOS["absent_further_down"][0](site)
    first = problem(diagnose("app", sites=[site.path])).evidence[0]
    assert f"needs {site.file_name('helper')}, which needs " in first
    assert first.endswith(site.file_name("deep"))


def test_default_check_covers_packages_built_on_torch_and_no_others(venv):
    other_torch(site := venv.site())
    site.extension(site.package("unrelated")).write_bytes(b"")
    report = diagnose(python=venv.python)
    assert [(one.name, one.ok) for one in report.modules] == [("torch._C", True), ("app._C", False)]


def test_operator_library_is_loaded_without_being_imported(venv):
    site = venv.site()
    c10 = site.torch(WHAT, CHECK)
    init = "import ctypes, torch\ndef load():\n    ctypes.CDLL(__path__[0] + '/_ops.so')\n"
    site.compile(site.package("app", init=init) / "_ops.so", calling(WHAT, CHECK), links=[c10])
    (module,) = diagnose("app", python=venv.python).modules
    assert (module.name, module.ok, module.checked) == ("app._ops", True, "loaded")
    site.torch(WHAT)
    assert causes(diagnose("app", python=venv.python)) == {"torch-version"}


def test_bare_module_is_loaded_after_the_package_that_uses_it(venv):
    site = venv.site()
    c10 = site.torch(WHAT)
    site.package("app", init="import torch\nimport app_ops\n")
    site.extension(site.path, calling(WHAT), name="app_ops", links=[c10])
    (site.path / "app-1.0.dist-info/RECORD").write_text("app/__init__.py,,\napp_ops.so,,\n")
    (module,) = diagnose("app", python=venv.python).modules
    assert (module.name, module.ok, module.checked) == ("app_ops", True, "loaded")


def test_back_end_is_a_finding_when_it_is_asked_for_by_name(venv):
    SCENARIOS["back_end_that_nothing_loads"][0](venv.site())
    assert causes(diagnose("app._cuda", python=venv.python)) == {"dependency-absent"}


def test_back_end_that_the_package_cannot_import_without_is_a_finding(site):
    SCENARIOS["back_end_that_nothing_loads"][0](site)
    (site.path / "app/__init__.py").write_text("from app import _C, _cuda, _video\n")
    failing = [one.name for one in diagnose("app", sites=[site.path]).modules if not one.ok]
    assert failing == ["app._cuda", "app._video"]


def test_working_sibling_does_not_excuse_an_ordinary_module(venv):
    site = venv.site()
    root = app_with_helper(site, "help").parent
    site.extension(root, name="_extra", links=[site.library(site.scratch, "gone")])
    for static in (False, True):
        assert problem(diagnose("app", python=venv.python, static=static)).name == "app._extra"


def test_optional_subpackage_with_an_absent_python_dependency_is_no_fault(venv):
    site = venv.site()
    extra = site.extension(app_with_helper(site, "help").parent / "plots")
    extra.with_name("__init__.py").write_text("import matplotlib")
    assert diagnose("app", python=venv.python).ok
    assert causes(diagnose("app.plots._C", python=venv.python)) == {"dependency-absent"}


def test_torch_that_imports_but_cannot_use_numpy_is_numpy_abi(venv):
    site = venv.site()
    site.package("numpy", "2.1.0")
    init = "def zeros(size):\n    raise RuntimeError('Numpy is not available')\n"
    site.package("torch", "2.0.1", init=init)
    module = problem(diagnose(python=venv.python))
    assert module.cause == "numpy-abi"
    assert module.summary.startswith("torch 2.0.1 was built for another version of NumPy")


def test_stale_build_for_another_python_beside_a_good_one_is_ignored(venv):
    site = venv.site()
    site.extension(app_with_helper(site, "help").parent, tag=".cpython-37m-x86_64-linux-gnu")
    assert [module.ok for module in diagnose("app", python=venv.python).modules] == [True]


def test_recorded_module_that_was_deleted_is_reported(site):
    site.torch()
    site.package("app")
    (site.path / "app-1.0.dist-info/RECORD").write_text("app/__init__.py,,\napp/_C.pyd,,\n")
    module = problem(diagnose("app", sites=[site.path]))
    assert (module.name, module.cause) == ("app._C", "corrupt")


def test_stray_torch_on_the_library_path_is_named_with_the_right_copy(venv, monkeypatch):
    site = venv.site()
    right = site.torch(WHAT)
    app_with_torch(site, WHAT)
    stray = site.library(site.scratch / "stray", "c10", defining("initialize"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stray.parent), prepend=os.pathsep)
    assert not venv.imports("app._C")
    for static in (False, True):
        module = problem(diagnose("app", python=venv.python, static=static))
        assert module.cause == "shadowed"
        assert module.evidence[:2] == (f"loaded: {stray}", f"hidden: {right}")
    assert venv.imports("app._C", after=module.fix)


def failing_with(site, message):
    source = "extern void *PyExc_ValueError; extern void PyErr_SetString(void *, const char *);"
    start = f'PyErr_SetString(PyExc_ValueError, "{message}"); return 0'
    site.extension(site.package("app", init=IMPORT), source, start=start)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("numpy.dtype size changed, may indicate binary incompatibility", "numpy-abi"),
        ("Python version mismatch: module was compiled for Python 3.7", "wrong-python"),
        ("torch and app were compiled with different CUDA major versions", "torch-variant"),
        ("the licence has run out", "unknown"),
    ],
)
def test_failure_at_initialisation_is_seen_only_by_loading(venv, message, cause):
    failing_with(venv.site(), message)
    module = problem(diagnose("app", python=venv.python))
    assert (module.cause, module.evidence) == (cause, (f"ValueError: {message}",))
    assert diagnose("app", python=venv.python, static=True).ok


def test_crash_is_a_finding_and_the_other_modules_are_still_loaded(venv):
    site = venv.site()
    root = site.package("app")
    for name, start in {"_a": "", "_b": "*(volatile int *)0 = 1", "_c": ""}.items():
        site.extension(root, name=name, start=start)
    report = diagnose("app", python=venv.python)
    assert [(one.cause, one.checked) for one in report.modules] == [
        (None, "loaded"),
        ("crashed", "loaded"),
        (None, "loaded"),
    ]
    assert "SIGSEGV" in problem(report).summary


def test_hang_is_a_finding_and_its_process_is_ended(venv, tmp_path):
    site = venv.site()
    record = f"import os\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n"
    root = site.package("app", init=record + IMPORT)
    site.extension(root, "int pause(void);", start="for (;;) pause()")
    module = problem(diagnose("app", python=venv.python, timeout=1.5))
    assert (module.name, module.cause) == ("app._C", "crashed")
    assert "no progress for 1.5 s" in module.summary
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_symbol_of_a_newer_python_is_wrong_python(venv):
    site = venv.site()
    site.extension(site.package("app"), calling(f"PyFuture_Since3{sys.version_info[1] + 1}"))
    assert causes(diagnose("app", python=venv.python)) == {"wrong-python"}


def test_failure_in_another_package_is_put_down_to_that_package(venv):
    site = venv.site()
    SCENARIOS["library_dropped_a_symbol"][0](site)
    site.extension(site.package("user", init="import app\n"))
    module = problem(diagnose("user", python=venv.python))
    assert (module.name, module.cause) == ("user", "dependency-version")
    assert module.fix.endswith("app==1.0")
