"""The functions, defaults and links that the docs name exist."""

import re

import pytest
from support import ROOT, SCRIPTS, import_script

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read_prose(page):
    """Without code blocks, in which a comment would look like a heading."""
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("script", SCRIPTS)
def test_algorithm_section_matches_script(script):
    module = import_script(script)
    section = read_prose(ROOT / "docs/algorithms.md").split(f"\n## {script}\n")[1].split("\n## ")[0]
    table = section.split("| Equation | Function |")[1].split("\n\n")[0]
    functions = re.findall(r"`(\w+)`", table)
    assert functions
    assert [name for name in functions if not callable(getattr(module, name, None))] == []
    for flag, value in re.findall(r"`--([\w-]+) ([\d.]+)`", section):
        assert getattr(module.Args(), flag.replace("-", "_")) == float(value)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []
