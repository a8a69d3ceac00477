"""Safetensors files with real headers and no data, which take no disk space."""

import json
import math

_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "I8": 1, "U8": 1}


def write_hollow(path, tensors, contents=None, metadata=None):
    """Write a sparse safetensors file. `contents` gives the bytes of a few tensors."""
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for key, entry in tensors.items():
        start, end = end, end + math.prod(entry["shape"]) * _BYTES[entry["dtype"]]
        header[key] = entry | {"data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for key, data in (contents or {}).items():
            file.seek(8 + len(text) + header[key]["data_offsets"][0])
            file.write(data)
