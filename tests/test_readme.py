"""Every code block in the READMEs runs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def commands(page):
    lines = [line for kind, code in blocks(page) if kind == "sh" for line in code.splitlines()]
    return [line.split(" # ")[0].strip() for line in lines]


@pytest.mark.parametrize("page", ["README.md", "README.zh.md"])
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {kind for kind, _ in blocks(page)} == {"python", "sh"}
    names = {}
    for code in (code for kind, code in blocks(page) if kind == "python"):
        exec(code, names)
    assert names["logits"].shape == (128, 10)


def test_shell_blocks(tmp_path):
    """In this environment rather than a new one, and with pytest only collecting."""
    assert set(commands("README.zh.md")) <= set(commands("README.md"))
    shutil.copytree(ROOT / "fastcnn" / "data", tmp_path / "fastcnn" / "data")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    environment |= {"PATH": path, "PYTEST_ADDOPTS": "--collect-only -q"}
    for command in (line.removeprefix("scripts/run ") for line in commands("README.md")):
        folder = ROOT if command.startswith("pytest") else tmp_path
        result = subprocess.run(
            command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
