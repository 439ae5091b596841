"""The manual's links lead somewhere, and its commands and manifests are the product's."""

import re
import runpy
from pathlib import Path

import pytest
import typer
import yaml

from modelfleet.api.spec import Spec
from modelfleet.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_reference_is_current():
    generated = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == generated, "run `make crds`"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_commands_name_only_targets_flags_and_examples_that_exist(page):
    commands = typer.main.get_command(app).commands
    targets = " ".join(re.findall(r"(?m)^([\w -]+):", (ROOT / "Makefile").read_text())).split()
    script = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in [*script.splitlines(), *re.findall(r"`((?:make|modelfleet) [^`]*)`", page.read_text())]:
        if found := re.match(r"make ([a-z-]+)", line):
            assert found[1] in targets, line
        if found := re.match(r"(?:\S*/)?modelfleet ([a-z]+)([^|#]*)", line):
            flags = {f for p in commands[found[1]].params for f in (*p.opts, *p.secondary_opts)} | {"--help"}
            assert set(re.findall(r" (--[a-z-]+)", found[2])) <= flags, line
    for path in re.findall(r"\bexamples/[\w/.-]*\w", page.read_text()):
        assert (ROOT / path).exists(), path


@each_page
def test_manifests_are_valid(page):
    documents = (document for block in blocks(page, "yaml") for document in yaml.safe_load_all(block))
    for document in documents:
        if isinstance(document, dict) and document.get("kind") == "InferenceService":
            assert Spec.model_validate(document["spec"]).model
