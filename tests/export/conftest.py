import pytest

from tests.cli.conftest import at, cli  # noqa: F401
from tests.export import uploads


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with uploads.serving(tmp_path, monkeypatch) as served:
        yield served
