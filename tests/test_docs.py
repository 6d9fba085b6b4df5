import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(
        code, id=f"{page.name}-{number}", marks=[pytest.mark.integration] * ("torch" in code)
    )
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_prints_what_it_says(code, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(code, names)
    for name, test in names.items():
        if name.startswith("test_"):
            test()
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.M)


def test_each_recipe_gets_the_rows_that_it_says(capsys):
    recipes = runpy.run_path(str(ROOT / "docs" / "recipes.py"), run_name="__main__")["RECIPES"]
    assert capsys.readouterr().out.count(": ok") == len(recipes) > 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("docs/guide/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_guide_lists_every_chapter():
    guide = ROOT / "docs" / "guide"
    listed = re.findall(r"^\d+\. .*\((.*)\)$", (guide / "README.md").read_text("utf-8"), re.M)
    assert {*listed, "README.md"} == {page.name for page in guide.glob("*.md")}


def test_the_guide_is_what_its_examples_print_and_draw():
    guide = ROOT / "docs" / "guide"
    made = runpy.run_path(str(guide / "write.py"))["files"]()
    there = {*guide.glob("*.md"), *guide.glob("pictures/*")} - {guide / "README.md"}
    assert {path.relative_to(guide).as_posix(): path.read_text("utf-8") for path in there} == made
