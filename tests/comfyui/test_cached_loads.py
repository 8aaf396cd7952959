"""The disk cache behind the loader."""

import os
import zlib
from pathlib import Path

import pytest
from graph import load, loras, quantized_weights
from small_models import WIDTH, lora, path_of, save, wan
from sweeps import sampled
from tensors import assert_same_state, random_weight

LAYER = "diffusion_model.blocks.0.ffn.0"


@pytest.fixture
def source(request):
    """A model that no other test has cached."""
    own = {"head.head.bias": random_weight(64, seed=zlib.crc32(request.node.name.encode()))}
    return save("diffusion_models", request.node.name, wan(blocks=1) | own)


def mapped_file(model):
    """The file whose pages hold the quantized weights. None if they are in anonymous memory."""
    addresses = [weight._qdata.data_ptr() for weight in quantized_weights(model.model).values()]
    files = set()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *_, name = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split("-"))
        if any(start <= address < end for address in addresses):
            files.add(Path(name) if name.startswith("/") else None)
    (file,) = files
    return file


def flip_last_byte(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def assert_like_a_cold_load(source, **settings):
    model = load(source, cache_gb=1.0, **settings)
    assert_same_state(model.model.state_dict(), load(source, **settings).model.state_dict())
    return model


@pytest.mark.parametrize("format", sampled(["fp8", "nvfp4", "int4-convrot"], ["nvfp4"]))
def test_hit_is_byte_identical_and_file_backed(source, format, monkeypatch):
    cold = load(source, format=format)
    load(source, format=format, cache_gb=1.0)
    monkeypatch.setattr("loadquant.quantize_state_dict", lambda *_, **__: pytest.fail("a hit quantized again"))
    hit = load(source, format=format, cache_gb=1.0)
    assert_same_state(hit.model.state_dict(), cold.model.state_dict())
    assert mapped_file(cold) is None
    assert mapped_file(hit).suffix == ".safetensors"


def test_every_change_is_a_miss(source):
    name, _ = lora("cached", LAYER, (4 * WIDTH, WIDTH), 0.05)
    assert_like_a_cold_load(source, format="fp8")
    flip_last_byte(path_of("diffusion_models", source))
    assert_like_a_cold_load(source, format="fp8")
    assert_like_a_cold_load(source, format="int8")
    assert_like_a_cold_load(source, format="int8", exclude="*ffn.2*")
    assert_like_a_cold_load(source, format="int8", loras=loras(name, 1.0))
    assert_like_a_cold_load(source, format="int8", loras=loras(name, 0.9))
    flip_last_byte(path_of("loras", name))
    assert_like_a_cold_load(source, format="int8", loras=loras(name, 0.9))


def test_damaged_entry_is_a_miss(source):
    load(source, format="fp8", cache_gb=1.0)
    flip_last_byte(mapped_file(load(source, format="fp8", cache_gb=1.0)))
    assert_like_a_cold_load(source, format="fp8")


def test_model_larger_than_the_cache_still_loads(source):
    for _ in range(2):
        assert mapped_file(load(source, format="fp8", cache_gb=0.001)) is None
