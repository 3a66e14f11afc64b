import pytest


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """A device of torch's, with its generators seeded."""
    torch = pytest.importorskip("torch")
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    torch.manual_seed(0)
    return "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture
def gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    torch.manual_seed(0)
    return "cuda"
