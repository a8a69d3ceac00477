import functools
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from h3gen.cli import main  # noqa: E402
from h3gen.engine.runtime.device import find_device  # noqa: E402

from . import ltx2_models, oracle  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """No test sees the user's model, cache or network, or another test's random state."""
    monkeypatch.setenv("H3GEN_MODEL", "synthetic:tiny")
    monkeypatch.setenv("H3GEN_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("h3gen.engine.precompile.MOST_THREADS", 0)  # or on a GPU each empty cache starts a process
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def test_data():
    folder = Path(os.environ.get("H3GEN_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "golden").is_dir():
        reason = "set H3GEN_TEST_DATA to the folder that holds golden/ and manifests/"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder


@pytest.fixture
def much_gpu_memory(tmp_path_factory):
    """Such tests take turns among the workers, and give their memory back."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def host_memory(monkeypatch):
    """Poses as a host with so many bytes, and no container's limit. A test may change the figures that it returns."""

    def pose(total, available):
        state = SimpleNamespace(total=total, available=available)
        monkeypatch.setattr("psutil.virtual_memory", lambda: state)
        monkeypatch.setattr("h3gen.engine.runtime.host._GROUP_LIMITS", ())
        return state

    return pose


@pytest.fixture(scope="session")
def cpu():
    return find_device("cpu")


def kernel_device_for(arch):
    """This machine's GPU, or Triton's interpreter, posing as `arch` so that that GPU's kernel variants run."""
    pytest.importorskip("triton")
    device = find_device("auto")
    if (
        HAS_GPU
        and arch != device.arch
        and (arch == "sm_90" or device.capability < replace(device, arch=arch).capability)
    ):
        pytest.skip(f"{device.arch} cannot run {arch}'s kernels")
    assert not HAS_GPU or device.kernels, device.kernel_fault
    return replace(device, arch=arch, kernels=True, processors=device.processors if HAS_GPU else 3)


OWN_ARCH = find_device("auto").arch if HAS_GPU else "sm_90"


@pytest.fixture(scope="session")
def fp8_device():
    device = kernel_device_for(OWN_ARCH)
    return device if device.has_fp8 else pytest.skip(f"{device.arch} has no FP8")


@pytest.fixture(scope="session")
def without_kernels(fp8_device):
    """Gives that device with torch's operations in place of our kernels, if those can run the precision."""

    def for_precision(precision):
        if precision in ("fp8", "mxfp8") and not HAS_GPU and torch.__version__ < "2.12":
            pytest.skip("torch 2.11 has no FP8 GEMM with row scales on a CPU")
        return replace(fp8_device, kernels=False)

    return for_precision


@pytest.fixture(scope="session", params=dict.fromkeys([OWN_ARCH, "sm_90", "sm_89", "sm_86"]))
def kernel_device(request):
    return kernel_device_for(request.param)


@pytest.fixture(scope="session")
def components():
    torch.manual_seed(0)
    return oracle.tiny_components()


@pytest.fixture(scope="session")
def tiny_model(components, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny model")
    oracle.save(components, folder)
    return folder


@pytest.fixture(scope="session")
def ltx2_folder(tmp_path_factory):
    """Gives a tiny LTX-2 of a version, saved once. Tests must not change it."""

    @functools.cache
    def saved(version="2.5", distilled=True):
        return ltx2_models.save(ltx2_models.tiny_components(version, distilled), tmp_path_factory.mktemp("tiny ltx"))

    return saved


@pytest.fixture
def h3gen(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def unrounded(monkeypatch):
    """Switches off the 8-bit rounding of attention's torch reference."""
    monkeypatch.setattr("h3gen.attention.reference.rounding_for", lambda device: None)


@pytest.fixture
def no_model(isolated, monkeypatch):
    """For tests in which files alone make a model."""
    monkeypatch.delenv("H3GEN_MODEL")
