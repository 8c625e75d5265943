"""The pages: their links lead somewhere, and each can be reached from the README."""

import re

import pytest

from tests.paths import ROOT

DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Return the file and the anchor, which may be empty, of each relative link."""
    found = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        found.append(((page.parent / path).resolve() if path else page, anchor))
    return found


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        if anchor:
            assert anchor in anchors(target), target


def test_the_readme_links_to_every_page():
    assert set(DOCS) - {target for target, _ in links(ROOT / "README.md")} == set()


def test_the_pages_that_the_code_names_exist():
    missing = []
    for folder in ("ambilm", "benchmarks", "deploy", "docker", "simulator"):
        for file in (ROOT / folder).rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                named = re.findall(r"docs/[\w/-]+\.md", file.read_text(errors="replace"))
                missing += [(file, page) for page in named if not (ROOT / page).exists()]
    assert missing == []
