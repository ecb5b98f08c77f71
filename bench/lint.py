"""`stg lint` side by side with `stg scan` on the same chat rows.

python bench/lint.py --size 100
"""

import argparse
import compileall
import json
import tempfile
from pathlib import Path

import special_token_guard
from files import MB, STG, generate_chats, print_row, time_command, write_chats


def write_rendered_chats(path, size):
    with open(path, "w", encoding="utf-8") as file:
        for chat in generate_chats(size):
            turns = (
                f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in chat["messages"]
            )
            file.write(json.dumps({"text": "".join(turns)}, ensure_ascii=False) + "\n")


def write_short_chats(path, size):
    """Rows of six short messages, where the time for each row outweighs the search."""
    with open(path, "w", encoding="utf-8") as file:
        for chat in generate_chats(size * 3):
            turns = [
                message | {"content": message["content"][:40] + "."} for message in chat["messages"]
            ]
            file.write(json.dumps({"messages": turns * 3}, ensure_ascii=False) + "\n")


WRITERS = {
    "messages": write_chats,
    "short messages": write_short_chats,
    "messages with reasoning": lambda path, size: write_chats(path, size, "<think>Hm.</think>"),
    "rendered text": write_rendered_chats,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=100, help="MB of rows")
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()
    compileall.compile_dir(special_token_guard.__path__[0], quiet=1)  # as an install does
    print("| Work; peer | stg | CPU | Speed | Peer | Ratio |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "rows.jsonl"
        for name, write_rows in WRITERS.items():
            write_rows(path, args.size * MB)
            scan, lint = (
                time_command([STG, command, "--no-config", path], args.repeat, exit_codes=(0, 2))
                for command in ("scan", "lint")
            )
            print_row(
                f"lint, {name}; scan ({scan[1]:.2f} s of CPU)", lint, path.stat().st_size, scan
            )


if __name__ == "__main__":
    main()
