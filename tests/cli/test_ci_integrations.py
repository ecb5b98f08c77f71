"""The hook, the action and SARIF, checked by the real tools. `.ci/gate` installs those."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support.cli import (
    FORGED,
    ROOT,
    commit_files,
    format_settings,
    run_git,
    run_stg_process,
    write_files,
)

pytestmark = pytest.mark.heavy


def run_command(*command, **options):
    output_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.run(command, **output_options, **options)
    return process.returncode, process.stdout


def test_sarif_passes_the_schema():
    import jsonschema
    import pyarrow as pa
    import pyarrow.parquet as pq

    validator = jsonschema.Draft7Validator(
        json.loads(Path(os.environ["STG_SARIF_SCHEMA"]).read_bytes())
    )
    write_files({"a b/é.txt": FORGED + "[INST] <s> ### Instruction: <|im_\0end|>", "clean": ""})
    write_files({"rows.jsonl": '{"a": "<s>"}\n{broken\n'})
    pq.write_table(pa.table({"text": [FORGED]}), "a.parquet")
    for path, result_count in [("clean", 0), ("-", 1), (".", 7)]:
        log = run_stg_process("scan", path, "--format", "sarif", stdin=FORGED).json
        assert len(log["runs"][0]["results"]) == result_count
        validator.validate(log)
    log["runs"][0]["columnKind"] = "bytes"
    assert not validator.is_valid(log)


def test_pre_commit_runs_the_hook(tmp_path_factory):
    env = {**os.environ, "PRE_COMMIT_HOME": str(tmp_path_factory.mktemp("pre-commit"))}
    command = ["pre-commit", "try-repo", ROOT, "special-token-guard", "--ref", "HEAD", "--files"]
    commit_files({"pyproject.toml": format_settings('exclude = ["templates/"]'), "--help": FORGED})
    commit_files({"templates/chat.jinja": FORGED, "logo.png": FORGED, "blob": "\0" + FORGED})
    code, output = run_command(*command, "templates/chat.jinja", "logo.png", env=env)
    assert (code, "Passed" in output) == (0, True), output
    code, output = run_command(*command[:-1], "--all-files", env=env)
    assert code == 1
    assert re.findall(r"(?m)^(\S+):1:\d: high", output) == ["--help", "blob"], output


def test_the_manuals_hook_reads_parquet(tmp_path_factory):
    import pyarrow as pa
    import pyarrow.parquet as pq

    config = re.search(r"(?ms)^repos:.*?(?=^```)", (ROOT / "docs/gate.md").read_text())[0]
    config = config.replace("REF", run_git("-C", ROOT, "rev-parse", "HEAD"))
    pq.write_table(pa.table({"text": [FORGED]}), "a.parquet")
    commit_files(
        {".pre-commit-config.yaml": config.replace("URL-OR-PATH-OF-THIS-PROJECT", str(ROOT))}
    )
    env = {**os.environ, "PRE_COMMIT_HOME": str(tmp_path_factory.mktemp("pre-commit"))}
    code, output = run_command("pre-commit", "run", "--all-files", env=env)
    assert (code, "a.parquet: high chatml, row 1" in output) == (1, True), output


@pytest.fixture(scope="module")
def action():
    import yaml

    return yaml.safe_load((ROOT / "action.yml").read_text())


def test_the_linters_accept_the_action_and_the_workflow(action):
    import yaml

    assert run_command("actionlint", cwd=ROOT) == (0, "")
    schema = ["--builtin-schema", "vendor.github-actions"]
    assert run_command("check-jsonschema", *schema, ROOT / "action.yml")[0] == 0
    # actionlint reads steps only in workflows, so the action's are put in one.
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}
    workflow = yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"job": job}})
    assert run_command("actionlint", "-", input=workflow) == (0, "")
    assert (
        run_command("actionlint", "-", input=workflow.replace("inputs.paths", "inputs.path"))[0]
        == 1
    )


def run_action(action, workspace, runner_directory, context):
    """Runs the `run` steps of `action` as the runner would, with a stub for setup-python.

    Returns the exit code, the log of the last step, and the `sarif-file` output.
    """
    context = {
        f"inputs.{name}": spec["default"] for name, spec in action["inputs"].items()
    } | context
    context["steps.python.outputs.python-path"] = os.environ["STG_BARE_PYTHON"]

    def evaluate_expression(match):
        terms = match[1].split(" || ")
        values = [term.strip("'") if term[0] == "'" else context.get(term) for term in terms]
        return next(filter(None, values), "")

    def expand_expressions(text):
        return re.sub(r"\$\{\{ (.*?) \}\}", evaluate_expression, text)

    for step in [step for step in action["runs"]["steps"] if "run" in step]:
        outputs = runner_directory / f"{step['id']}.outputs"
        outputs.write_text("")
        env = {
            "GITHUB_ACTION_PATH": ROOT,
            "RUNNER_TEMP": runner_directory,
            "GITHUB_OUTPUT": outputs,
        }
        env |= {name: expand_expressions(value) for name, value in step["env"].items()}
        shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        directory = Path(workspace, expand_expressions(step.get("working-directory", ".")))
        code, log = run_command(*shell, cwd=directory, env=os.environ | env)
        for line in outputs.read_text().splitlines():
            name, _, value = line.partition("=")
            context[f"steps.{step['id']}.outputs.{name}"] = value
        if code:
            break
    return code, log, expand_expressions(action["outputs"]["sarif-file"]["value"])


@pytest.fixture
def base_commit():
    write_files({"templates/chat.jinja": FORGED, "my prompts/a.txt": "hi"})
    run_stg_process("scan", ".", "--write-baseline", "baseline.json")
    return commit_files({"pyproject.toml": format_settings('baseline = "baseline.json"')})


def clone_workspace(tmp_path_factory, *clone_options):
    """Makes a shallow clone like actions/checkout. Returns it and a runner temp directory."""
    workspace = tmp_path_factory.mktemp("workspace")
    run_git("clone", "--depth=1", *clone_options, Path.cwd().as_uri(), workspace)
    return workspace, tmp_path_factory.mktemp("runner")


def test_a_pull_request_cannot_suppress_its_own_findings(action, base_commit, tmp_path_factory):
    write_files({"templates/chat.jinja": FORGED * 2})
    run_stg_process("scan", ".", "--write-baseline", "baseline.json")
    commit_files(
        {
            "pyproject.toml": format_settings(
                'baseline = "baseline.json"', 'exclude = ["new.txt"]'
            ),
            "new.txt": FORGED,
            "my prompts/a.txt": FORGED,
            "my prompts/pyvenv.cfg": "",
            "node_modules/a.txt": FORGED,
        }
    )
    assert run_stg_process("scan", ".").code == 0
    commit_files(
        dict.fromkeys(["special_token_guard.py", "pip.py", "argparse.py"], "raise SystemExit")
    )
    context = {"github.event.pull_request.base.sha": base_commit, "inputs.sarif": "true"}
    code, log, sarif_path = run_action(action, *clone_workspace(tmp_path_factory), context)
    assert code == 2, log
    assert sorted(re.findall(r"(?m)^::error file=(.*),line=(\d)", log)) == [
        ("my prompts/a.txt", "1"),
        ("new.txt", "1"),
        ("node_modules/a.txt", "1"),
        ("templates/chat.jinja", "2"),
    ]
    assert len(json.loads(Path(sarif_path).read_bytes())["runs"][0]["results"]) == 4


def test_action_fetches_the_base_settings_of_a_partial_clone(action, base_commit, tmp_path_factory):
    commit_files({"pyproject.toml": format_settings('exclude = ["new.txt"]'), "new.txt": FORGED})
    run_git("config", "uploadpack.allowFilter", "true")
    directories = clone_workspace(tmp_path_factory, "--filter=blob:none")
    code, log, _ = run_action(
        action, *directories, {"github.event.pull_request.base.sha": base_commit}
    )
    assert (code, re.findall(r"(?m)^::error file=(.*),line", log)) == (2, ["new.txt"]), log


def test_a_push_without_failing_findings_passes(action, base_commit, tmp_path_factory):
    commit_files(
        {"templates/chat.jinja": "moved\n" + FORGED, "my prompts/a.txt": "<s>", "x": FORGED}
    )
    context = {"inputs.paths": "templates\nmy prompts\n", "inputs.args": "--fail-on high"}
    code, log, sarif_path = run_action(action, *clone_workspace(tmp_path_factory), context)
    assert (code, sarif_path) == (0, ""), log
    assert "::warning file=my prompts/a.txt,line=1" in log
