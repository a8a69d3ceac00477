import json
import shutil

import pytest

from h3gen.engine.keymap import stored_shapes
from h3gen.pipelines.h3 import keys
from h3gen.pipelines.h3.model import Model
from h3gen.pipelines.h3.random_models import SYNTHETIC
from h3gen.pipelines.h3.text import text_shapes
from h3gen.vae.audio import audio_shapes

from ..headers import write_hollow

MANIFESTS = {
    "transformer": "dit_diffusers",
    "text_encoder": "te_official",
    "vae": "video_vae_diffusers",
    "audio_vae": "audio_vae_diffusers",
}


def manifest(test_data, name):
    return json.loads((test_data / f"manifests/h3/{name}.json").read_text())["tensors"]


@pytest.fixture(scope="module")
def released(test_data, tmp_path_factory):
    """The real folder's configs and headers, in shards of about the real size."""
    folder = tmp_path_factory.mktemp("released")
    for component, name in MANIFESTS.items():
        tensors = manifest(test_data, name)
        shards = {key: f"{n % 14}.safetensors" for n, key in enumerate(tensors)}
        for shard in set(shards.values()):
            write_hollow(folder / component / shard, {key: tensors[key] for key in tensors if shards[key] == shard})
        (folder / component / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        shutil.copy(test_data / f"manifests/h3/official/{component}/config.json", folder / component)
    yield Model(str(folder), {})
    shutil.rmtree(folder)


def test_the_released_folder_opens_and_synthetic_is_its_size(released):
    config, weights = released.transformer
    assert config == SYNTHETIC.transformer and config.block_parameters == pytest.approx(19.27e9, rel=1e-3)
    assert weights.shapes == Model("synthetic", {}).transformer[1].shapes
    assert released.text_encoder.prefix == "model.language_model."
    assert text_shapes(released.text_encoder.config) == text_shapes(SYNTHETIC.text_encoder)
    assert released.decoder("full").weights.shapes == SYNTHETIC.decoder("vae").weights.shapes
    assert audio_shapes(released.audio_vae[0]) == audio_shapes(SYNTHETIC.audio_vae)


def test_canonical_names_are_the_original_releases(test_data):
    shapes = keys.transformer_shapes(SYNTHETIC.transformer)
    for name, ours in (("dit_original", shapes), ("dit_diffusers", stored_shapes(shapes, keys.in_diffusers))):
        real = {key: tuple(entry["shape"]) for key, entry in manifest(test_data, name).items()}
        real.pop("rope.inv_freq", None)
        assert ours == real
