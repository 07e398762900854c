import re
from pathlib import Path


def example_under(heading):
    """The first Python block after this heading of the README."""
    text = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    return re.search(rf"^{heading}\n.*?```python\n(.*?)```", text, re.DOTALL | re.MULTILINE)[1]
