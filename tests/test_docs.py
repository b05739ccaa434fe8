import re
from pathlib import Path

import pytest

from tests.hub import SMOL, served_commit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.hub
def test_the_readme_example_learns_its_answer(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    example = example.replace("(name)", f"(name, revision={served_commit(SMOL)!r})")
    # A user's CPU is one device; the tests' has eight.
    exec(example.replace("TrainConfig(", "TrainConfig(devices=1, "), {})
    assert capsys.readouterr().out == "Pip, the ship's parrot.\n"
    assert (tmp_path / "pip-adapter" / "adapter_model.safetensors").exists()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
