import pytest
from support.toy_engine import install_toy_engine


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch, request):
    """The CPU and every engine, or else the test's own place."""
    monkeypatch.delenv("SDPA_GRAPH_ENGINE", raising=False)
    monkeypatch.setenv("SDPA_GRAPH_DEVICE", "cpu")
    if "place" in request.fixturenames:
        place = request.getfixturevalue("place")
        monkeypatch.setenv("SDPA_GRAPH_DEVICE", place.device)
        monkeypatch.setenv("SDPA_GRAPH_ENGINE", place.engine)


@pytest.fixture
def toy(monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path))
    return install_toy_engine(monkeypatch)
