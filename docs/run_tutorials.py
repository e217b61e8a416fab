"""Run each tutorial's code, and keep the picture that it draws beside the page."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    for page in sorted(ROOT.glob("docs/tutorials/*.md")):
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            shutil.copytree(ROOT / "examples" / "tables", folder, dirs_exist_ok=True)
            exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "docs"})
            shutil.copy(f"{page.stem}.png", page.parent)
