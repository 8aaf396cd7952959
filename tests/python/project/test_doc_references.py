"""Checks that the docs' links and paths lead somewhere, and that docs/options.md is complete."""

import re

import pytest
from cpp.toolchain import run
from doc_pages import PAGES, ROOT

import loadquant

LINKED_PAGES = [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("benches/*/*.md")]
OPTIONS_PAGE = (ROOT / "docs/options.md").read_text()
SOURCE_SUFFIXES = {".rs", ".py", ".js", ".c", ".h", ".hpp", ".toml"}


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Returns the anchors that GitHub makes for a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_found(target, page):
    name, _, anchor = target.partition("#")
    path = page.parent / name if name else page
    return path.exists() and (not anchor or anchor in anchors_of(path))


def source_of(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in SOURCE_SUFFIXES]
    return "\n".join(path.read_text() for path in paths)


@pytest.mark.parametrize("page", LINKED_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [target for target in targets if not is_found(target, page)] == []


def test_paths_in_the_text():
    text = "\n".join(map(prose_of, PAGES))
    paths = set(re.findall(r"`((?:src|tests|benches|bindings|scripts|include|examples)/[\w./-]+)[` ]", text))
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_pages_that_the_source_cites():
    cited = set(re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", source_of("src", "bindings", "include", "benches")))
    assert cited and [target for target in cited if not is_found(target, ROOT / "README.md")] == []


def test_every_option_is_listed_once_with_its_flag(command):
    struct = re.search(r"pub struct Options \{(.*?)\n\}", (ROOT / "src/options/mod.rs").read_text(), re.DOTALL)[1]
    names = re.findall(r"^    pub (\w+):", struct, flags=re.MULTILINE)
    assert set(loadquant.Options.__annotations__) < set(names)
    flags = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", run(command, "convert", "--help"), flags=re.MULTILINE))
    flag_of = {flag[2:].replace("-", "_"): flag for flag in flags - {"--help", "--json", "--verbose"}}
    assert set(flag_of) <= set(names)
    rows = re.findall(r"^\| `([a-z_]+)` \|(?: `(--[\w-]+)`)? \|", OPTIONS_PAGE, flags=re.MULTILINE)
    assert sorted(rows) == sorted((name, flag_of.get(name, "")) for name in names)


def test_every_environment_variable_is_listed_once():
    source = source_of("src", "bindings") + (ROOT / "install.py").read_text() + (ROOT / "setup.py").read_text()
    readers = r"environ\.get\(|environ\[|getenv\(|env::var\(|env::var_os\(|is_switched_on\("
    # The nodes pair each of their variables with a ComfyUI setting.
    pairs = re.findall(rf'(?:{readers})"(\w+)"|"(LOADQUANT_\w+)", "Loadquant\.', source)
    listed = re.findall(r"^\| `([A-Z0-9_]+)` \|", OPTIONS_PAGE, flags=re.MULTILINE)
    assert sorted(listed) == sorted({"".join(pair) for pair in pairs})
