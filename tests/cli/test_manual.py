"""The manual's links lead somewhere, and so do the sources' references to it."""

import re
import unittest

from harness import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
SOURCES = (
    "bench cli cmake examples planner profiler python runtime schema scripts tests"
)
TEXT_SUFFIXES = {"", ".c", ".cc", ".cmake", ".cu", ".fbs", ".h", ".py", ".sh", ".yml"}


def prose(page):
    """The page without its blocks of code."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them, except that it would number a repeated heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def links(page):
    """Each relative link, with the file and the anchor that it names."""
    for link in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            yield link, (page.parent / name).resolve() if name else page, anchor


class ManualTest(unittest.TestCase):
    def test_links_resolve(self):
        broken = [
            f"{page.name}: {link}"
            for page in PAGES
            for link, file, anchor in links(page)
            if not file.exists() or (anchor and anchor not in anchors(file))
        ]
        self.assertEqual(broken, [])

    def test_no_heading_is_ambiguous(self):
        for page in MANUAL:
            with self.subTest(page.name):
                self.assertCountEqual(anchors(page), set(anchors(page)))

    def test_the_readme_lists_every_page(self):
        listed = {file for _, file, _ in links(ROOT / "README.md")}
        self.assertTrue(MANUAL)
        self.assertEqual(set(MANUAL) - listed, set())

    def test_sources_name_pages_that_exist(self):
        missing = [
            f"{file.relative_to(ROOT)}: {name.decode()}"
            for folder in SOURCES.split()
            for file in (ROOT / folder).rglob("*")
            if file.suffix in TEXT_SUFFIXES and file.is_file()
            for name in re.findall(rb"\bdocs/[\w-]+\.md", file.read_bytes())
            if not (ROOT / name.decode()).exists()
        ]
        self.assertEqual(missing, [])
