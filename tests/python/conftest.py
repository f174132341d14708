import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=150, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def golden():
    folder = os.environ.get("OPWRIGHT_GOLDEN")
    if not folder:
        pytest.skip("OPWRIGHT_GOLDEN is not set, so conformance with upstream was not checked")
    return Path(folder)


@pytest.fixture
def download():
    def folder_of(name):
        from huggingface_hub import snapshot_download

        try:
            return snapshot_download(
                name, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns="*/*"
            )
        except Exception as error:  # each HTTP client has its own
            pytest.skip(f"{name} could not be downloaded: {type(error).__name__}")

    return folder_of
