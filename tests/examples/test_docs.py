"""The README and the docs stay true. CONTRIBUTING.md describes the conventions."""

import dataclasses
import os
import re
import shlex
import sys
import textwrap
from pathlib import Path

import pytest
from support.cli import REPOSITORY, flags_of, python, succeeded

from lockstep import Config
from lockstep.cli.main import COMMANDS

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CONTRIBUTING.md",
    REPOSITORY / "examples/README.md",
    *sorted(REPOSITORY.glob("docs/*.md")),
]
FENCE = re.compile(r"^ *(<!-- not run: [^\n]+ -->\s*)?```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    """(code, whether it may run) for each block."""
    found = FENCE.findall(page.read_text())
    return [(textwrap.dedent(code), not excuse) for excuse, language, code in found if language in languages]


def commands(page):
    """The words after `lockstep` on each line of shell."""
    for code, _ in blocks(page, "bash", "sh", "console", "shell"):
        for line in code.replace("\\\n", " ").splitlines():
            if match := re.search(r"^[^#]*?(?:^|[\s/])lockstep (.*)", line):
                yield shlex.split(re.split(r" (?:&&|\||>|&|--)(?: |$)", match[1])[0], comments=True)


def each_page(having):
    pages = [page for page in PAGES if having(page)]
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(REPOSITORY)) for page in pages])


@each_page(lambda page: blocks(page, "python", "py"))
def test_the_python_in_the_docs_runs(page, tmp_path):
    found = blocks(page, "python", "py")
    for code, _ in found:
        compile(code, str(page), "exec")
    script = "\n".join(code for code, runs in found if runs)
    (tmp_path / "page.py").write_text(script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = succeeded(python("page.py", cwd=tmp_path, env=os.environ | {"PATH": path}))
    assert "Traceback" not in result.err


@each_page(lambda page: any(commands(page)))
def test_the_commands_in_the_docs_exist_with_their_flags(page):
    for command, *words in commands(page):
        if command in ("--help", "--version"):
            continue
        assert command in COMMANDS
        known = flags_of(command, *words)
        if command == "submit":  # It hands what it does not know to sbatch.
            words = words[words.index("train") :] if "train" in words else []
            known = flags_of(*words) if words else known
        typed = {word.partition("=")[0].replace("_", "-") for word in words if word.startswith("--")}
        assert typed <= known, shlex.join([command, *words])


@each_page(lambda page: "](" in page.read_text())
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page(lambda page: "](" in page.read_text())
def test_links_lead_to_headings(page):
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#([^)\s]+)", FENCE.sub("", page.read_text()))
    assert [(name, anchor) for name, anchor in links if anchor not in anchors(page.parent / (name or page))] == []


def test_the_reference_gives_each_config_field_with_its_default():
    rows = dict(re.findall(r"^\| `(\w+)` \| `([^`]*)` \|", section("Config"), re.MULTILINE))
    assert {name: eval(default) for name, default in rows.items()} == {
        field.name: getattr(Config(), field.name) if field.name == "params" else field.default
        for field in dataclasses.fields(Config)
    }


def section(title):
    return (REPOSITORY / "docs/reference.md").read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]
