"""The links, anchors and repository paths in the docs all resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# A page may give a path from the repository's root or from the source's.
BASES = [ROOT, ROOT / "services"]
FOLDERS = {"docs", "deploy", "proto", "scripts", "services", "tests", ".ci"}
FOLDERS |= {path.parent.name for path in ROOT.glob("services/*/__init__.py")}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


@each_page
def test_paths_and_modules_exist(page):
    text = page.read_text()
    paths = [path.rstrip(".") for path in re.findall(r"(?<![\w/.-])[\w.]+/[\w/.-]*", text)]
    paths = [path for path in paths if path.partition("/")[0] in FOLDERS]
    paths += [module.replace(".", "/") + ".py" for module in re.findall(r"python -m ((?:tests|scripts)[\w.]+)", text)]
    assert [path for path in paths if not any((base / path).exists() for base in BASES)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []
