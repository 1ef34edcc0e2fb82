import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page):
    """Its blocks of Python."""
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
