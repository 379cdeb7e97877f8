"""Build the manual into a site with search, in build/manual/site. Give `serve` to read it in a browser.

The site has the pages of docs/, the README, the examples, and the Python API from the docstrings. A broken
link or a public name without a docstring fails the build.
"""

import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe
import yaml

import simcal

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "manual"
EXAMPLES = sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.toml")])
# Each page of the Python API has the public names of some of the package's folders.
API_PAGES = {
    "Runs": ("simulation", "errors"),
    "Markets": ("market", "kernels"),
    "Models and scenarios": ("models", "scenarios", "state"),
    "Calibration": ("calibration", "nets"),
    "Trades and portfolios": ("trades", "pricing"),
    "Exposure and margin": ("risk",),
    "Analyses": ("analyses",),
    "Files": ("formats",),
    "Report and plots": ("report",),
}


def _definition(name: griffe.Object | griffe.Alias) -> griffe.Object:
    """Follow an imported name to the object that it stands for."""
    return name.final_target if isinstance(name, griffe.Alias) else name


def _public_objects() -> dict[str, griffe.Object]:
    """Find each public name in the source, without importing it, and refuse those with no docstring."""
    package = griffe.load("simcal", search_paths=[ROOT])
    found = {name: package[f"{module}.{name}"] for name, module in simcal._HOMES.items()}
    if undocumented := [name for name, each in found.items() if not each.docstring]:
        sys.exit(f"These public names need a docstring: {', '.join(undocumented)}")
    return {name: _definition(each) for name, each in found.items()}


def _related_classes(public: griffe.Object) -> Iterator[griffe.Object]:
    """Yield the package's classes that a public class inherits from, or that its functions return."""
    if isinstance(public, griffe.Class):
        yield from public.mro()
        for name, member in public.all_members.items():
            if member.is_function and member.docstring and not name.startswith("_"):
                yield from _related_classes(_definition(member))
    returned = getattr(public, "returns", None)
    if isinstance(returned, griffe.ExprName) and returned.canonical_path.startswith("simcal."):
        found = _definition(public.modules_collection[returned.canonical_path])
        yield from (found, *found.mro()) if isinstance(found, griffe.Class) else ()


def _api_pages() -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each page of the Python API."""
    objects = _public_objects()
    titles = {folder: title for title, folders in API_PAGES.items() for folder in folders}
    lines = {title: [f"# {title}"] for title in API_PAGES}
    for name, each in objects.items():
        entry = f"[](){{#sc.{name}}}\n\n::: {each.path}\n    options:\n      heading: sc.{name}"
        lines[titles[each.path.split(".")[1]]].append(entry)

    title = "Base classes and results"
    lines[title] = [f"# {title}", "Public classes inherit from these, or public functions return them."]
    related = {other.path for each in objects.values() for other in _related_classes(each) if other.docstring}
    lines[title] += [f"::: {path}" for path in sorted(related - {each.path for each in objects.values()})]
    for title, entries in lines.items():
        yield f"api/{title.lower().replace(' ', '-')}.md", "\n\n".join(entries)


def _example_pages() -> Iterator[tuple[str, str]]:
    """Yield the path and the text of a page for each example program and scenario."""
    for file in EXAMPLES:
        code = f"````{file.suffix[1:]}\n{file.read_text('utf-8')}````"
        yield f"examples/{file.name}.md", f"# {file.name}\n\n{code}"


def _sections(entries: list) -> Iterator[tuple[str, list]]:
    """Yield the title and the entries of each section of the navigation, at any depth."""
    for entry in entries:
        for title, inner in entry.items() if isinstance(entry, dict) else ():
            if isinstance(inner, list):
                yield title, inner
                yield from _sections(inner)


def _with_site_links(page: Path) -> str:
    """Return a page's text, with the links that are written for the repository pointed at the site."""

    def site_link(link: re.Match[str]) -> str:
        text, target, anchor = link.groups("")
        path = posixpath.normpath(page.parent.relative_to(ROOT) / target)
        if ROOT / path in EXAMPLES:
            return f"[{text}]({path}.md)"
        if path.startswith("examples/") and (ROOT / path).exists():
            return text  # The site has no page for a folder, a benchmark or an example's data.
        return f"[{text}]({'index.md' if path == 'README.md' else posixpath.relpath(path, 'docs')}{anchor})"

    return re.sub(r"\[([^][]*)\]\(([\w./-]+)(#[^)]*)?\)", site_link, page.read_text("utf-8"))


def gather_pages() -> None:
    """Write every page of the site to the build folder, with settings that give each a place in the menu."""
    settings = yaml.safe_load((ROOT / "docs/site/mkdocs.yml").read_text("utf-8"))
    sections = dict(_sections(settings["nav"]))
    pages = {page.name: _with_site_links(page) for page in sorted(ROOT.glob("docs/*.md"))}
    listed = [entry for entries in sections.values() for entry in entries]
    sections["Guides"] += [name for name in pages if name not in listed]
    pages["index.md"] = _with_site_links(ROOT / "README.md")
    for section, generated in {"Examples": dict(_example_pages()), "Python API": dict(_api_pages())}.items():
        sections[section] += generated
        pages |= generated

    shutil.rmtree(BUILD, ignore_errors=True)
    shutil.copytree(ROOT / "docs", BUILD / "docs", ignore=shutil.ignore_patterns("site"))
    shutil.copy(ROOT / "docs/site/site.css", BUILD / "docs")
    for path, text in pages.items():
        (BUILD / "docs" / path).parent.mkdir(exist_ok=True)
        (BUILD / "docs" / path).write_text(text, "utf-8")
    (BUILD / "mkdocs.yml").write_text(yaml.safe_dump(settings), "utf-8")


if __name__ == "__main__":
    gather_pages()
    command = sys.argv[1:] or ["build", "--strict"]
    sys.exit(subprocess.run([sys.executable, "-m", "zensical", *command], cwd=BUILD).returncode)
