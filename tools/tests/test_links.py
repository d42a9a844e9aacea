"""Every link between the project's pages leads to a file, and to a heading that it has."""

import re

import pytest

from testkit import ROOT

PATTERNS = "*.md", ".github/*.md", "packages/*/*.md", "*/*/docs/*.md", "tools/*.md", "*/docs/*.md"
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_its_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
