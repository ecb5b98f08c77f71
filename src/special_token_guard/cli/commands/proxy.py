"""`stg proxy`: runs a reverse proxy that checks the requests to a model server."""

from argparse import Namespace

from ...core.errors import MissingExtraError, OptionError
from ...options import GUARD_OPTIONS, MIDDLEWARE_OPTIONS, PROXY_OPTIONS, merge_environment
from ..options import get_unscoped_allowlist


def run_command(args: Namespace) -> int:
    option_table = (*PROXY_OPTIONS, *MIDDLEWARE_OPTIONS, *GUARD_OPTIONS)
    flags = vars(args) | {
        "model": args.models,
        "allow": get_unscoped_allowlist(args) or None,
        "tokens": args.tokens or None,
    }
    explicit = {
        option.name: flags[option.name] for option in option_table if flags[option.name] is not None
    }
    options = merge_environment(explicit, option_table)
    if "upstream" not in options:
        raise OptionError("name the server with --upstream URL or STG_UPSTREAM")
    try:
        from ...proxy.app import run_proxy
    except ModuleNotFoundError as error:
        raise MissingExtraError.for_extra("stg proxy", "proxy") from error
    run_proxy(**options)
    return 0
