"""`stg list`: prints the families, the tokens of selected families, or those of a model."""

from argparse import Namespace
from collections.abc import Iterable, Sequence

from ...core.tokens import registry
from ...core.tokens.types import SEVERITY_RANK, Token
from ...guard import Guard
from ..console import EXIT_OK, dump_safe_json, escape_for_terminal, format_count, print_message
from ..options import build_guard

MAX_PADDED_WIDTH_CHARACTERS = 44


def run_command(args: Namespace) -> int:
    guard = build_guard(args)
    lists_registry = args.models is None and args.families is None
    tokens = list(guard.tokens)
    if lists_registry:
        tokens += [
            token
            for token in registry.list_tokens()
            if not token.default
            and token.severity >= (args.min_severity or "low")
            and token.text not in (*args.allow, *args.tokens)
        ]
    if args.json:
        print(dump_safe_json(_build_json_listing(guard, tokens, args)), flush=True)
    elif lists_registry:
        _print_families(tokens)
    else:
        _print_tokens(guard)
    return EXIT_OK


def _build_json_listing(
    guard: Guard, tokens: Sequence[Token], args: Namespace
) -> dict[str, object]:
    model = guard.model
    rows = [
        {
            "token": token.text,
            "kind": token.kind,
            "severity": token.severity,
            "families": token.families,
            "default": token.default,
            "numbered": token.numbered,
            **({"reason": _get_reason(guard, token)} if model else {}),
        }
        for token in tokens
    ]
    if model:
        return {
            "model": ", ".join(args.models),
            "foldsCase": model.folds_case,
            "stripsAccents": model.strips_accents,
            "tokens": rows,
        }
    sources = registry.get_family_sources()
    families = [{"name": name, "source": sources[name]} for name in args.families or sources]
    return {"families": families, "tokens": rows}


def _get_reason(guard: Guard, token: Token) -> str:
    """Returns why `token` is a control token of `guard.model`, or "" without a model."""
    return guard.model.reasons.get(token.text, "asked for by a flag") if guard.model else ""


def _print_families(tokens: Sequence[Token]) -> None:
    families: dict[str, list[Token]] = {}
    for token in tokens:
        for family in token.families:
            families.setdefault(family, []).append(token)
    rows = [("FAMILY", "TOKENS", "SUCH AS", "ON ONLY WITH --families")]
    for name, members in sorted(families.items()):
        members.sort(key=lambda token: (token.family != name, -SEVERITY_RANK[token.severity]))
        default_tokens = [token.text for token in members if token.default]
        opt_in_tokens = [token.text for token in members if not token.default]
        overflow_note = f" and {len(opt_in_tokens) - 3} more" if len(opt_in_tokens) > 3 else ""
        rows.append(
            (
                name,
                str(len(members)),
                " ".join(default_tokens[:1]),
                " ".join(opt_in_tokens[:3]) + overflow_note,
            )
        )
    print_table(rows)
    print_message(
        f"{format_count(len(tokens), 'token')}; `stg list --families NAME` shows those of a family"
    )


def _print_tokens(guard: Guard) -> None:
    model = guard.model
    rows = [("TOKEN", "SEVERITY", "KIND", "WHY IT COUNTS" if model else "ON")]
    for token in sorted(guard.tokens, key=lambda token: -SEVERITY_RANK[token.severity]):
        activation = "by default" if token.default else "only with --families"
        rows.append(
            (token.text, token.severity, token.kind, _get_reason(guard, token) or activation)
        )
    print_table(rows)
    notes = [format_count(len(guard.tokens), "token")]
    if any(token.numbered for token in guard.tokens):
        notes.append("{N} stands for a number")
    if model and model.folds_case:
        notes.append("this model ignores letter case")
    if model and model.strips_accents:
        notes.append("this model ignores accents")
    print_message("; ".join(notes))


def print_table(rows: Iterable[Sequence[str]]) -> None:
    """Prints `rows` in aligned columns, with each cell escaped for the terminal."""
    cells = [[escape_for_terminal(cell) for cell in row] for row in rows]
    widths = [
        min(MAX_PADDED_WIDTH_CHARACTERS, max(map(len, column)))
        for column in zip(*cells, strict=True)
    ]
    print(
        "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells),
        flush=True,
    )
