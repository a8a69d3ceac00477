import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from h3gen.engine import tensor_cache
from h3gen.engine.tensor_cache import TensorCache, reporting_entries
from h3gen.pipelines import Request, load

STATES = {"states": torch.arange(600.0).view(20, 30).bfloat16(), "none": torch.tensor([]), "count": torch.tensor(3)}


def filled(content, byte):
    """Damage an entry's data and keep its header, as a power cut can leave it."""
    start = 8 + int.from_bytes(content[:8], "little")
    return content[:start] + byte * (len(content) - start)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: filled(content, b"\0"),
        lambda content: filled(content, b"\xff"),
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b"[20,30]", b"[30,20]"),
        lambda content: content.replace(b'"states"', b'"stater"'),
        lambda content: content[:-9],
        lambda content: b"",
    ],
)
def test_a_damaged_entry_is_found(damage):
    warnings = []
    cache = TensorCache("text", "the states", warnings.append)
    cache.put("key", STATES)
    torch.testing.assert_close(cache.get("key"), STATES, rtol=0, atol=0)
    assert not cache.get("other") and not warnings
    cache.path("key").write_bytes(damage(cache.path("key").read_bytes()))
    assert not cache.get("key") and len(warnings) == 1 and "damaged" in warnings[0]


def test_an_entry_without_a_checksum_is_not_trusted():
    cache = TensorCache("text", "the states", pytest.fail)
    cache.put("key", STATES)
    save_file(STATES, cache.path("key"))
    assert not cache.get("key")


@pytest.mark.parametrize("name", ["text", "tables"])
def test_a_damaged_cache_does_not_change_the_clip(name):
    def run():
        return load("synthetic:tiny").generate(Request(prompt="a fox", size="64x32", frames=5, steps=1, seed=1))

    first = run()
    (entry,) = Path(os.environ["H3GEN_CACHE"], name).iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(filled(whole, b"\0"))
    again = run()
    assert torch.equal(again.latents.video, first.latents.video) and entry.read_bytes() == whole
    assert any("computed again" in warning for warning in again.record["warnings"])


@pytest.mark.parametrize("limit", [{"most": 3}, {}])
def test_the_entry_that_was_used_longest_ago_goes_first(monkeypatch, limit):
    if not limit:
        monkeypatch.setitem(tensor_cache.MAX_BYTES, "kernels", 35_000)
    cache = TensorCache("kernels", "the kernels", **limit)
    for key in "abc":
        cache.put_bytes(key, key.encode() * 10_000)
    (notes := cache.path("a").with_name("notes.txt")).write_bytes(bytes(50_000))
    assert cache.get_bytes("a") == b"a" * 10_000
    cache.put_bytes("d", bytes(10_000))
    assert [key for key in "abcd" if cache.get_bytes(key)] == ["a", "c", "d"] and notes.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
def test_only_its_owner_can_read_an_entry():
    cache = TensorCache("text", "the states")
    cache.put("key", STATES)
    assert [path.stat().st_mode & 0o777 for path in (cache.path("key"), cache.path("key").parent)] == [0o600, 0o700]


def test_no_entry_of_a_request_is_written_unreported():
    def full_disk(_):
        raise OSError("No space left on device")

    text, kernels, reported = TensorCache("text", "the states"), TensorCache("kernels", "the kernels"), []
    with reporting_entries(reported.append):
        text.put("reported", STATES)
        kernels.put_bytes("kernel", b"code")
    with reporting_entries(full_disk):
        text.put("unreported", STATES)
    text.put("later", STATES)
    assert reported == [text.path("reported")] and not text.get("unreported") and text.get("later")
