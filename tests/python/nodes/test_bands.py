"""Ordinary LoRAs are merged in bands, on the compute device."""

import pytest
import torch
from mock_host import FIRST, NORM, SECOND, Host, noise, parts, quantized, weights
from node_package import node_module
from tensors import assert_same_state, relative_error

bands = node_module("bands")
# Not equal to the plain CPU device, so it takes the path of a GPU.
OTHER_DEVICE = torch.device("cpu", 0)


def factors(rows, columns, scale=0.5, seed=0):
    return parts.Factors(noise(rows, 4, seed=seed, scale=1).half(), noise(4, columns, seed=seed + 1), scale)


def product(change):
    return change.scale * change.up.float() @ change.down


@pytest.mark.parametrize("device", [bands.CPU, OTHER_DEVICE])
@pytest.mark.parametrize("band_rows", [1, 7, 64, 1000])
def test_bands_give_the_whole_product(monkeypatch, device, band_rows):
    monkeypatch.setattr(bands, "BAND_VALUES", band_rows * 48)
    weight = noise(100, 48)
    changes = {None: factors(100, 48), (0, 30, 41): factors(41, 48, -2, 3), (1, 8, 16): factors(100, 16, 1, 5)}
    expected = weight.clone()
    for offset, change in changes.items():
        (expected.narrow(*offset) if offset else expected).add_(product(change))
    bands.add(weight, [bands.Update.on(weight, change, offset) for offset, change in changes.items()], device)
    assert relative_error(weight, expected) < 1e-6


def test_a_band_that_fails_on_the_device_is_added_once_on_the_cpu():
    weight, change = noise(100, 48), factors(100, 48)
    bands.add(weight, [bands.Update.on(weight, change, None)], torch.device("meta"))
    assert relative_error(weight, noise(100, 48) + product(change)) < 1e-6


@pytest.mark.parametrize(("shape", "offset"), [((99, 48), None), ((100, 47), None), ((41, 48), (0, 60, 41))])
def test_factors_of_another_shape_are_left_to_comfyui(shape, offset):
    assert bands.Update.on(noise(100, 48), factors(*shape), offset) is None


def test_kept_f32_weights_do_not_share_the_scratch_memory(load):
    source = {key: tensor.float() for key, tensor in weights().items()}
    changes = {FIRST: factors(256, 256), SECOND: factors(256, 256, seed=7)}
    patches = {key: [parts.Patch("style", 1, change)] for key, change in changes.items()}
    part, _ = load(dict(source), part={"patches": patches}, format="int8", exclude="*")
    assert all(relative_error(part.tensors[key], source[key] + product(changes[key])) < 1e-6 for key in changes)


@pytest.mark.parametrize("failure", [torch.cuda.OutOfMemoryError(), TypeError("MPS has no Float8_e4m3fn")])
def test_a_merge_that_fails_on_the_device_is_made_on_the_cpu(load, tmp_path, failure):
    calls = []

    class FullDevice(Host):
        def device(self, on_cpu):
            return OTHER_DEVICE

        def apply(self, patch, weight, key):
            calls.append(key)
            if len(calls) == 1:
                weight += 1
                raise failure
            return super().apply(patch, weight, key)

    change = noise(256)
    part, report = load(part={"patches": {NORM: [parts.Patch("style", 1, change)]}}, host=FullDevice(tmp_path))
    expected = weights() | {NORM: (weights()[NORM].float() + change).bfloat16()}
    assert_same_state(part.tensors, quantized(expected, "mxfp8"))
    assert calls == [NORM, NORM] and not report.warnings
