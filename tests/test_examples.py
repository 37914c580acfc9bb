"""The examples and the manual's code run, and learn."""

import re
from pathlib import Path

import pytest
from manual import code_blocks
from processes import ROOT, output_of

PAGES = [
    "README.md",
    *(
        f"docs/{n}.md"
        for n in (
            "environments",
            "training",
            "capture",
            "workers",
            "replay",
            "offline",
            "migrating",
        )
    ),
]
NEEDS = {"docs/migrating.md": "torchrl", "docs/offline.md": "h5py"}


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("own_loop.py", 200),
        pytest.param("own_algorithm.py", 150, marks=pytest.mark.slow),
        ("compiled_env.py", 3),
    ],
)
def test_an_example_learns(name, least):
    """Random play scores about 22 in the first two, and -15 in the third."""
    output = output_of(ROOT / "examples" / name)
    assert float(output.removeprefix("Mean return:")) > least


@pytest.mark.parametrize("page", PAGES)
def test_the_code_in_a_page_runs(page, tmp_path, monkeypatch):
    if page in NEEDS:
        pytest.importorskip(NEEDS[page])
    monkeypatch.chdir(tmp_path)
    blocks = code_blocks(page)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "manual"})


def test_no_page_has_code_that_is_never_run():
    """The tests of doctor and of export run their own pages."""
    pages = {page.name for page in (ROOT / "docs").glob("*.md") if "```python" in text_of(page)}
    assert pages - {Path(page).name for page in PAGES} == {"doctor.md", "export.md"}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", text_of(target).lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
