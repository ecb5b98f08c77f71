"""`stg audit`: whether a server or a model lets a client's text become control tokens."""

import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from ...audit.client import MAX_REQUESTS
from ...audit.report import AuditResult, Case, Example, Omission, select_decisive_result
from ...core.errors import MissingExtraError, OptionError
from ...models import is_url
from ...models.remote.client import API_KEY_VARIABLE
from ..console import (
    EXIT_ERROR,
    EXIT_FOUND,
    EXIT_OK,
    dump_safe_json,
    escape_for_terminal,
    format_count,
    get_color_templates,
    print_message,
)
from .listing import print_table

EXAMPLES = """\
  stg audit http://127.0.0.1:8080
  stg audit 'http://127.0.0.1:11434#qwen3' --json
  stg audit http://127.0.0.1:11434 --load
  stg audit HuggingFaceTB/SmolLM2-135M-Instruct"""
EXIT_CODES = "exit codes: 0 no forgery works, 2 one does, 1 it cannot tell"
_DEFAULT_PROXY_URL = "http://127.0.0.1:8787"
_RAW_PROMPTS = Omission("raw prompts", "their client writes the whole prompt", hides_forgery=False)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="your own server's URL (URL#NAME picks a model), or a model's files or Hub id. A "
        f"server gets at most {MAX_REQUESTS:,} requests for each model, one at a time, with the "
        f"key in {API_KEY_VARIABLE}",
    )
    add("--json", action="store_true", help="print JSON")
    add("--load", action="store_true", help="with a URL: also audit models that are not loaded")
    add(
        "--model",
        action="append",
        default=[],
        dest="models",
        metavar="SOURCE",
        help="with a URL: the model's files or Hub id, if the server does not show its tokens",
    )
    add(
        "--token",
        action="append",
        default=[],
        dest="tokens",
        metavar="TEXT",
        help="with a URL: one of the model's turn tokens, likewise",
    )
    add("--template", metavar="FILE", help="with a model's files: the template to use instead")


def run_command(args: Namespace) -> int:
    results = _audit_server(args) if is_url(args.source) else [_audit_files(args)]
    result = select_decisive_result(results)
    if args.json:
        print(dump_safe_json(_build_json_report(results)), flush=True)
    else:
        _print_report(results, args)
    if result.forgeable is None:
        print_message(f"cannot tell: {_format_reason(results)}")
        return EXIT_ERROR
    return EXIT_FOUND if result.forgeable else EXIT_OK


def _audit_server(args: Namespace) -> list[AuditResult]:
    from ...audit.remote import audit_server

    if "" in (*args.models, *args.tokens):
        raise OptionError("--model or --token has an empty value")
    if args.template:
        raise OptionError("--template is for a model's files; a server renders with its own")
    return audit_server(
        args.source,
        os.environ.get(API_KEY_VARIABLE),
        args.models,
        args.tokens,
        lambda names: args.load or _confirm_loading(names),
    )


def _confirm_loading(names: list[str]) -> bool:
    """Ask whether to audit the models `names`. Return False if there is no terminal."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print_message("the server may have to load these models, and unload others:", *names)
    print("Audit them too? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _audit_files(args: Namespace) -> AuditResult:
    if args.models or args.tokens:
        raise OptionError("--model and --token are for a server's URL; SOURCE names the model here")
    if args.load:
        raise OptionError("--load is for a server's URL")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # hides the warning about torch
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        from ...audit.local import audit_files
    except ModuleNotFoundError as error:
        raise MissingExtraError.for_extra("auditing a model's files", "audit") from error
    return audit_files(args.source, args.template)


def _format_reason(results: list[AuditResult]) -> str:
    result = select_decisive_result(results)
    prefix = f"{result.model}, " if len(results) > 1 else ""
    return prefix + (result.inconclusive_reason or "the server has no chat model")


def _build_json_report(results: list[AuditResult]) -> dict[str, object]:
    decisive = select_decisive_result(results)
    report: dict[str, object] = {
        "forgeable": decisive.forgeable,
        **({"reason": _format_reason(results)} if decisive.forgeable is None else {}),
        "model": decisive.model,
        "judge": decisive.oracle,
        "requests": sum(result.request_count for result in results),
        "cases": [_build_json_case(r.model, case) for r in results for case in r.cases],
    }
    if not decisive.url:
        return report
    return report | {
        "models": [{"model": r.model, "forgeable": r.forgeable} for r in results],
        "covered": [
            {"model": r.model, "route": route, "content": _list_content_forms(cases)}
            | {"cases": len(cases), "forged": sum(bool(case.forged) for case in cases)}
            for r in results
            for route, cases in _group_cases(r.cases, "route").items()
        ],
        "notCovered": [
            {"model": r.model, "subject": subject, "reason": reason, "inconclusive": hides_forgery}
            for r in results
            for subject, reason, hides_forgery in [*r.omissions, _RAW_PROMPTS]
        ],
    }


def _build_json_case(model: str, case: Case) -> dict[str, object]:
    common = {"field": case.field, "token": case.token, "forged": case.forged}
    if case.route:
        return common | {"attack": case.attack, "model": model, "route": case.route}
    return common | {"attack": case.attack, "forgedGuarded": case.forged_when_guarded}


def _group_cases(cases: Sequence[Case], attribute: str) -> dict[str, list[Case]]:
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(getattr(case, attribute), []).append(case)
    return groups


def _list_content_forms(cases: Sequence[Case]) -> list[str]:
    return ["string", "parts"] if any(case.has_parts for case in cases) else ["string"]


def _print_report(results: list[AuditResult], args: Namespace) -> None:
    for index, result in enumerate(results):
        print(end="\n" * bool(index))
        if result.cases:
            _print_cases(result)
        elif result.url:
            print(escape_for_terminal(f"{result.model}, not audited"))
        if result.url:
            _print_coverage(result)
    result = select_decisive_result(results)
    if result.example:
        _print_example(result.example)
    if result.forgeable is not None:
        summary, *commands = (
            _build_server_advice(result, args) if result.url else _build_files_advice(result)
        )
        print(f"\n{summary}", *(f"  {escape_for_terminal(line)}" for line in commands), sep="\n")
    sys.stdout.flush()


def _print_cases(result: AuditResult) -> None:
    cost = f" ({format_count(result.request_count, 'request')})" if result.request_count else ""
    print(escape_for_terminal(f"{result.model}, judged by {result.oracle}{cost}"), end="\n\n")
    is_server = bool(result.url)
    rows = [("FIELD", "FORGED", "TOKENS") if is_server else ("FIELD", "FORGED BARE", "GUARDED")]
    for field, cases in _group_cases(result.cases, "field").items():
        last_column = (
            _format_forged_tokens(cases) if is_server else _format_forged_ratio(cases, guarded=True)
        )
        rows.append((field, _format_forged_ratio(cases), last_column))
    print_table(rows)


def _print_coverage(result: AuditResult) -> None:
    """Print the routes that were tried, and then the omissions, grouped by reason."""
    rows = [
        (route, _format_forged_ratio(cases), ", ".join(_list_content_forms(cases)))
        for route, cases in _group_cases(result.cases, "route").items()
    ]
    if rows:
        print()
        print_table([("ROUTE", "FORGED", "CONTENT"), *rows])
    subjects: dict[str, list[str]] = {}
    for omission in [*result.omissions, *[_RAW_PROMPTS] * bool(rows)]:
        subjects.setdefault(omission.reason, []).append(omission.subject)
    print("\nNot tried:")
    for reason, names in subjects.items():
        print(escape_for_terminal(f"  {'; '.join(names)}: {reason}"))


def _format_forged_ratio(cases: Sequence[Case], guarded: bool = False) -> str:
    results = [case.forged_when_guarded if guarded else case.forged for case in cases]
    unknown = f", {results.count(None)} unknown" if None in results else ""
    return f"{results.count(True)} of {len(results)}{unknown}"


def _format_forged_tokens(cases: Sequence[Case]) -> str:
    tokens = list(dict.fromkeys(case.token for case in cases if case.forged))
    return " ".join(tokens[:3]) + (f" and {len(tokens) - 3} more" if len(tokens) > 3 else "")


def _print_example(example: Example) -> None:
    heading = "A prompt forged through" if example.is_prompt else "Text that forges a token in"
    print(f"\n{heading} {escape_for_terminal(example.field)}:")
    highlight = get_color_templates(sys.stdout)["high"]
    text = "".join(
        highlight % f"»{escape_for_terminal(segment)}«"
        if index % 2
        else "\n".join(map(escape_for_terminal, segment.split("\n")))
        for index, segment in enumerate(example.segments)
    )
    # The bar distinguishes the prompt's lines from the report's own.
    print("\n".join(f"  | {line}".rstrip() for line in text.rstrip().split("\n")))


def _build_server_advice(result: AuditResult, args: Namespace) -> list[str]:
    """Return a summary of `result`, followed by the commands to run next."""
    url, (_, separator, name) = result.url, args.source.partition("#")
    models = [argument for source in args.models for argument in ("--model", source)]
    tokens = [
        argument
        for token in args.tokens or result.guessed_tokens
        for argument in ("--token", token)
    ]
    flags = [*models, *tokens, *["--load"] * args.load]
    audit_command = shlex.join(["stg", "audit", url + separator + name, *flags])
    if not result.forgeable:
        return [
            "Covered: no forgery works on the routes above. To check each deployment:",
            f"{audit_command} --json",
        ]
    if result.is_stg_proxy:
        return [
            "Exposed, though this is `stg proxy`. Restart it without `--mode report`, "
            "`--trusted-roles`, `--exempt` and `--allow`, then:",
            audit_command,
        ]
    return [
        "Exposed: a client's text becomes control tokens. Put the proxy in front, and audit that:",
        shlex.join(["stg", "proxy", "--upstream", url, *models]),
        shlex.join(["stg", "audit", _DEFAULT_PROXY_URL + separator + name, *flags]),
    ]


def _build_files_advice(result: AuditResult) -> list[str]:
    guarded_count = sum(bool(case.forged_when_guarded) for case in result.cases)
    summary = (
        f"Exposed: {_format_forged_ratio(result.cases)} forgeries work bare, "
        f"and {guarded_count} behind this model's guard."
    )
    return [
        f"{summary if result.forgeable else 'No forgery works.'} Audit your server next:",
        "stg audit http://127.0.0.1:8080",
    ]
