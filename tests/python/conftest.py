import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=150, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # imports and tracing make many objects and little garbage


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Or each full collection would walk all that torch, transformers and pytest have loaded."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or triton reports leaks at the exit


@pytest.fixture(autouse=True)
def _seed():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def module_path(monkeypatch):
    """For tests of replaced modules, which a program would stand in for."""
    monkeypatch.setattr("opwright.hf.programs._model.BaseModel.path", lambda _: "a test says so")


@pytest.fixture
def paths(monkeypatch):
    """For each call of an accelerated base model, whether `step` served it."""
    from opwright.hf.programs import _model

    served, serve = [], _model.BaseModel._serve

    def logged(*arguments):
        output = serve(*arguments)
        served.append(output is not None)
        return output

    monkeypatch.setattr(_model.BaseModel, "_serve", logged)
    return served


@pytest.fixture
def golden():
    folder = os.environ.get("OPWRIGHT_GOLDEN")
    if not folder:
        pytest.skip("OPWRIGHT_GOLDEN is not set, so conformance with upstream was not checked")
    return Path(folder)


def _excuse(error):
    """Why a download failed, if that was no fault of the test or of its environment."""
    from huggingface_hub import errors

    # This one stands for any failure to ask the hub, and has that failure as its cause.
    could_not_ask = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
    cause = error.__cause__ if could_not_ask else error
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status in (401, 403, 404):
            return "the hub does not serve it"
        return "the hub is unreachable" if status in (502, 503, 504) else None
    is_cut_off = could_not_ask and not isinstance(cause, errors.FileMetadataError)
    # Each HTTP client has a ProxyError of its own.
    return "the hub is unreachable" if is_cut_off or type(cause).__name__ == "ProxyError" else None


@pytest.fixture
def download():
    def folder_of(name):
        from huggingface_hub import snapshot_download

        try:
            return snapshot_download(
                name, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*"
            )
        except Exception as error:
            if excuse := _excuse(error):
                pytest.skip(f"{name} could not be downloaded: {excuse}")
            raise

    return folder_of
