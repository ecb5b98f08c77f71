"""Every `console` block of the pages on `stg` is run, and prints what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from special_token_guard.cli.parser import COMMANDS
from support.cli import ROOT, run_stg, write_files


@pytest.mark.parametrize("page", ["cli.md", "datasets.md", "formats.md", "gate.md", "lint.md"])
def test_shell_examples(page):
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", (ROOT / "docs" / page).read_text())
    examples = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks))
    assert len(examples) > 1
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, expected_output in examples:
        process = subprocess.run(
            ["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env
        )
        assert process.stdout.decode() == expected_output, command


def test_the_settings_example_is_valid():
    [example] = re.findall(r"(?ms)^```toml\n(.*?)^```", (ROOT / "docs/gate.md").read_text())
    write_files({"pyproject.toml": example, ".stg-baseline.json": '{"version": 1, "accepted": []}'})
    assert run_stg("scan", ".").code == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_manual(command):
    pages = ["cli.md", "proxy.md" if command == "proxy" else "gate.md"]
    manual = "".join((ROOT / "docs" / page).read_text() for page in pages)
    flags = set(re.findall(r"--[a-z-]+", run_stg(command, "--help").out))
    assert "--help" in flags
    assert flags <= set(re.findall(r"--[a-z-]+", manual))
