"""The guide's commands work, and the pages' links lead somewhere."""

import json
import re
import shlex
from urllib.parse import urlsplit

import pandas as pd
import pytest

import fastcnn
from fastcnn.cli import main
from tests.classifier.sample import LABELS, TEXTS
from tests.deploying.serving import call, serving
from tests.test_readme import ROOT, commands

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_guide(tmp_path, monkeypatch, capsys):
    """But for the installation and the download."""
    monkeypatch.chdir(tmp_path)
    rows = pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS, "label": LABELS})
    rows[:140].to_excel("labelled.xlsx", index=False)
    rows[140:].to_excel("held-back.xlsx", index=False)
    rows[["id", "text"]][:5].to_excel("new.xlsx", index=False)
    lines = [line for line in commands("docs/guide.md") if "encoder" not in line]
    *steps, serve, curl = (shlex.split(line.partition(" > ")[0]) for line in lines)
    for step in steps:
        assert main(step[1:]) == 0, capsys.readouterr().err
    assert (tmp_path / "wrong.xlsx").exists() and (tmp_path / "findings.xlsx").exists()
    with serving(fastcnn.load(serve[-1])) as port:
        status, answer = call(port, urlsplit(curl[1]).path, json.loads(curl[-1]))
    assert (status, answer["label"]) == (200, "finance")
