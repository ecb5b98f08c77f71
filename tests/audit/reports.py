"""Runs `stg audit`, and reads its JSON report."""

from support.cli import run_stg

DISCOVERY_ROUTES = ("/v1/models", "/props", "/tokenize", "/detokenize", "/apply-template")
DISCOVERY_ROUTES += ("/api/tags", "/api/show", "/api/ps", "/api/version")


def run_audit(*arguments, code):
    run = run_stg("audit", *arguments, "--json")
    forgeries = [case for case in run.json["cases"] if case["forged"]] if run.raw else []
    assert run.code == code, (run.err, forgeries)
    assert run.json["forgeable"] is {0: False, 1: None, 2: True}[code]
    return run.json


def collect_forged_fields(report):
    return {case["field"] for case in report["cases"] if case["forged"]}
