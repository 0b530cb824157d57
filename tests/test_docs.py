"""The manual keeps up with the code."""

import re
from pathlib import Path

import pytest

from broker.config import Settings, load_settings
from broker.config.policy import PolicyTable
from broker.stomp import dialects

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]


def literals(page):
    return set(re.findall(r"``([^`]+)``", (ROOT / "docs" / page).read_text()))


def test_every_setting_is_documented():
    assert {*Settings.model_fields, *PolicyTable.model_fields} - literals("configuration.rst") == set()


def test_every_header_that_the_dialect_reads_is_documented():
    source = "".join(file.read_text() for file in Path(dialects.__file__).parent.glob("*.py"))
    read = set(re.findall(r'(?:number|flag|optional|moment|first_of)\(\s*[\w.]*headers, "([^"]+)"', source))
    assert len(read) > 20
    assert read - literals("headers.rst") == set()


def test_the_sample_config_loads():
    assert len(load_settings(ROOT / "conf" / "hoofbeat.toml", {}, {}).queues) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"<([\w./-]+\.\w+)(?:#[\w-]+)?>`_", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
