"""GGUF files. The `gguf` package reads the header; the blocks go to the device as they are."""

from functools import partial
from pathlib import Path

import gguf
import torch

from ..checkpoint import DTYPES, Encoding, Quantised, RawTensors
from ..errors import InputError, brief
from ..files import fingerprint
from ..formats import in_slices
from ..packed import Packed
from ..transfer import Extent
from .ggml import DECODERS

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # a tensor whose rows do not divide into blocks is stored reshaped


class Gguf(RawTensors):
    def __init__(self, path: Path) -> None:
        try:
            reader = gguf.GGUFReader(path)
            fields = {name: field for name, field in reader.fields.items() if not name.startswith("tokenizer.")}
            stated = {name: field.contents() for name, field in fields.items()}
        except (OSError, ValueError, IndexError, KeyError, OverflowError) as error:
            raise InputError(
                f"{path} is not a whole GGUF file ({brief(error)}); if it was cut off, download it again"
            ) from error
        if stated.get("split.count", 1) > 1:
            raise InputError(f"{path} is one part of a split GGUF; join the parts with `llama-gguf-split --merge`")
        self.name, self.identity = str(path), fingerprint([path])
        self.metadata = {name: str(value) for name, value in stated.items()}
        self.dtypes = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
        self.shapes = {
            tensor.name: tuple(stated.get(_ORIGINAL_SHAPE + tensor.name) or tensor.shape[::-1].tolist())
            for tensor in reader.tensors
        }
        place = partial(Extent, path.resolve(), path.stat().st_mtime_ns)
        self.extents = {tensor.name: place(tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors}
        self.quantised = {key: self._blocks(key, dtype) for key, dtype in self.dtypes.items() if dtype not in DTYPES}

    def _blocks(self, key: str, dtype: str) -> Quantised:
        if dtype not in DECODERS:
            raise InputError(f"h3gen cannot read {self.name}: {key} is {dtype}; use a GGUF in {', '.join(DECODERS)}")
        shape, extent = self.shapes[key], self.extents[key]
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]

        def load(where: torch.device) -> Packed:
            return Packed((extent.read(where).view(-1, size),), shape, partial(in_slices, DECODERS[dtype], values))

        return Quantised(shape, Encoding(dtype.lower(), extent.size), load)
