"""The code blocks of docs/recipes.md by heading, so that tests run the documented code."""

import re
import shlex
from pathlib import Path

from support.servers import run_stg_proxy

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
BLOCKS = dict(re.findall(r"^## ([^\n]+)\n.*?^```\w+\n(.*?)^```", PAGE.read_text(), re.M | re.S))


def run_python(heading, **names):
    exec(BLOCKS[heading], names)
    return names


def run_proxy(heading, upstream, log):
    stg, proxy, flag, _, *flags = shlex.split(BLOCKS[heading])
    assert (stg, proxy, flag) == ("stg", "proxy", "--upstream")
    return run_stg_proxy(upstream, log, *flags)
