"""The examples and the manual's code run, and learn."""

import re
import sys
import zlib
from importlib import import_module
from importlib.util import find_spec

import pytest
from manual import code_blocks, follow, text_of
from processes import ROOT, output_of
from surface import public_modules

PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]
RUN_BY_THEIR_OWN_TESTS = {"docs/doctor.md", "docs/export.md"}
WITH_CODE = [page for page in PAGES if code_blocks(page) and page not in RUN_BY_THEIR_OWN_TESTS]
SLOW = {
    "docs/agents.md",
    "docs/algorithms.md",
    "docs/goals.md",
    "docs/masks.md",
    "docs/memory.md",
    "docs/nested-actions.md",
    "docs/custom-algorithm.md",
    "docs/custom-environment.md",
    "docs/experiments.md",
    "docs/fine-tuning.md",
    "docs/seeds-and-sweeps.md",
    "docs/hyperparameters.md",
    "docs/migrating.md",
    "docs/simulators.md",
    "docs/tutorial.md",
}
WITH_LONG_COMMANDS = {"README.md", "docs/workers.md", "docs/algorithms.md"}
NEEDS = {
    "docs/custom-algorithm.md": "h5py",
    "docs/migrating.md": "torchrl",
    "docs/offline.md": "h5py",
}


def slow_if(condition):
    return [pytest.mark.slow] if condition else []


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("own_loop.py", 200),
        ("own_algorithm.py", 150),
        ("quantile_dqn.py", 150),
        ("compiled_env.py", 3),
    ],
)
@pytest.mark.slow
def test_an_example_learns(name, least):
    """Random play scores about 22 in the first three, and -15 in the last."""
    output = output_of(ROOT / "examples" / name)
    assert float(output.removeprefix("Mean return:")) > least


@pytest.mark.slow
def test_the_quadrotor_learns_to_hover(tmp_path):
    output = output_of(ROOT / "examples" / "quadrotor.py", cwd=tmp_path, OMP_NUM_THREADS=1)
    assert float(re.search(r"Hovering within 10 cm: ([\d.]+)%", output)[1]) > 90


@pytest.mark.parametrize("page", [pytest.param(p, marks=slow_if(p in SLOW)) for p in WITH_CODE])
def test_the_code_in_a_page_runs(page, tmp_path, monkeypatch):
    if page in NEEDS:
        pytest.importorskip(NEEDS[page])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    follow(page, commands=page not in WITH_LONG_COMMANDS)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", text_of(page))
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", text_of(target).lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def public_names():
    for module in public_modules():
        if "torchrl" not in module or find_spec("torchrl"):
            for name in import_module(module).__all__:
                yield f"{module}.{name}", getattr(import_module(module), name)


def test_the_api_reference_lists_every_public_module():
    listed = [name for page in PAGES for name in re.findall(r"(?m)^::: (\S+)", text_of(page))]
    assert sorted(listed) == sorted(public_modules())


@pytest.mark.slow
def test_every_public_class_and_function_has_a_docstring():
    """A dataclass without one is given its signature instead."""
    for name, value in public_names():
        if callable(value):
            assert value.__doc__, name
            assert not value.__doc__.startswith(f"{value.__name__}("), name


@pytest.mark.slow
def test_the_built_manual_describes_every_public_name(tmp_path):
    pytest.importorskip("mkdocs")
    output_of("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    inventory = zlib.decompress((tmp_path / "objects.inv").read_bytes().split(b"\n", 4)[4])
    described = {line.split()[0] for line in inventory.decode().splitlines()}
    assert {name for name, _ in public_names()} <= described
