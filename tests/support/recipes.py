"""The programs of docs/recipes.rst, by the names of their files, and the example in the README."""

import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "recipes.rst"
# Each block begins with a comment that names its file.
BLOCK = re.compile(r"^\.\. code-block:: \w+\n\n(    (?:#|//) (\S+)\n(?:    .*\n|\n)+)", re.MULTILINE)
PROGRAMS = {name: textwrap.dedent(code) for code, name in BLOCK.findall(PAGE.read_text())}
README = PAGE.parents[1] / "README.rst"
(EXAMPLE,) = map(textwrap.dedent, re.findall(r"code:: python\n((?:\n| {4}.*\n)+)", README.read_text()))
