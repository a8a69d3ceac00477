import pytest
from safetensors.torch import load_file


@pytest.fixture(scope="session")
def golden(test_data):
    return test_data / "golden/fast-vae"


@pytest.fixture(scope="session")
def golden_file(golden):
    return golden / "vae_fast/fast_h3_vae_noncausal_24l.safetensors"


@pytest.fixture(scope="session")
def case_a(golden):
    return load_file(golden / "case_a.safetensors")
