"""`python bench` runs every benchmark of speed. Its arguments go to `library.py`."""

import subprocess
import sys
from pathlib import Path

for script, arguments in {
    "library.py": sys.argv[1:],
    "chat.py": [],
    "templates.py": [],
    "files.py": [],
    "lint.py": [],
    "proxy.py": [],
}.items():
    subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)
