"""What holds for both dialects of the serving engines, and needs none of their packages."""

import json
import re
import subprocess
from itertools import product

import kitchen
import pytest
import torch
from engines import (
    DIALECTS,
    ERROR_LIMITS,
    FORMATS,
    dequantized,
    llama_state,
    projections,
    random_state,
    read_folder,
    save_llama,
)
from safetensors import safe_open
from safetensors.torch import load_file
from sweeps import sampled
from tensors import assert_same_state, assert_untouched, chosen, relative_error

import loadquant
from loadquant import ErrorCode

DIALECT = "compressed-tensors"
both_dialects = pytest.mark.parametrize("dialect", DIALECTS)


@both_dialects
@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_has_an_index_and_decodes_to_its_source(tmp_path, dialect, format):
    source, folder = llama_state(), tmp_path / "ours"
    loadquant.convert(save_llama(tmp_path / "source"), folder, format=format, dialect=dialect, target="none")
    state, config = read_folder(folder)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(state, "model.safetensors")
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in state.values())
    decoded = dequantized(state, source_config=config)
    assert sorted(decoded) == sorted(source)
    for layer in projections(source):
        assert 0 < relative_error(decoded[f"{layer}.weight"], source[f"{layer}.weight"]) < ERROR_LIMITS[format], layer


@pytest.mark.parametrize(
    ("dialect", "name"), [("compressed-tensors", "weight_global_scale"), ("modelopt", "weight_scale_2")]
)
def test_layers_that_engines_fuse_share_the_scale_of_their_largest_value(dialect, name):
    source = {key: weight * (1 + number / 4) for number, (key, weight) in enumerate(llama_state().items())}
    state = dict(source)
    loadquant.quantize_state_dict(state, format="nvfp4", dialect=dialect)
    for group in [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("o_proj",), ("down_proj",)]:
        layers = [layer for layer in projections(source) if layer.endswith(group)]
        peaks = {source[f"{layer}.weight"].abs().max().item() for layer in layers}
        assert len(peaks) == len(group)
        (scale,) = {state[f"{layer}.{name}"].item() for layer in layers}
        assert (scale if dialect == "modelopt" else 1 / scale) == pytest.approx(max(peaks) / 2688, rel=1e-6)


@both_dialects
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8-block"])
def test_a_layout_is_never_guessed_without_a_config(dialect, format):
    state = llama_state()
    loadquant.quantize_state_dict(state, format=format, dialect=dialect)
    before = dict(state)
    with pytest.raises(loadquant.LoadquantError, match="source_config") as caught:
        loadquant.dequantize_state_dict(state)
    assert caught.value.code == ErrorCode.UNSUPPORTED and caught.value.tensor in state
    assert_untouched(state, before)


def test_the_file_and_the_metadata_remember_the_layout(tmp_path):
    save_llama(tmp_path / "source")
    path = tmp_path / "weights.safetensors"
    report = loadquant.convert(tmp_path / "source", path, format="nvfp4", dialect=DIALECT)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert "loadquant.layouts" in metadata
    by_config = dequantized(load_file(path), source_config=report.config)
    assert_same_state(dequantized(load_file(path), metadata=metadata), by_config)
    assert "loadquant.layouts" not in metadata


def t5_state():
    """One block of an encoder and one of a decoder, under the names that transformers gives them."""
    attention = dict.fromkeys("qkvo", (128, 128))
    sublayers = {
        "SelfAttention": attention | {"relative_attention_bias": (32, 2)},
        "EncDecAttention": attention,
        "DenseReluDense": {"wi_0": (256, 128), "wi_1": (256, 128), "wo": (128, 256)},
    }
    shapes = {"shared": (128, 128)}
    for stack, kinds in [("encoder", ["SelfAttention", "DenseReluDense"]), ("decoder", sublayers)]:
        shapes[f"{stack}.embed_tokens"] = (128, 128)
        for number, kind in enumerate(kinds):
            prefix = f"{stack}.block.0.layer.{number}"
            shapes |= {f"{prefix}.{kind}.{name}": shape for name, shape in sublayers[kind].items()}
            shapes[f"{prefix}.layer_norm"] = (128,)
        shapes[f"{stack}.final_layer_norm"] = (128,)
    return random_state(shapes | {"lm_head": (128, 128)})


@pytest.mark.parametrize("make", [llama_state, pytest.param(t5_state, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("dialect", "format"), sampled(product(DIALECTS, FORMATS), [(DIALECT, "nvfp4")]))
def test_a_second_call_finishes_after_a_stop_at_any_layer(make, dialect, format):
    source, options = make(), {"format": format, "dialect": dialect, "target": "none"}
    expected, expected_metadata = dict(source), {}
    whole = loadquant.quantize_state_dict(expected, metadata=expected_metadata, **options)
    assert len(chosen(whole)) >= 7
    for last in chosen(whole):

        def stop(done, total, name, last=last):
            if name == last:
                raise InterruptedError

        state, metadata = dict(source), {}
        with pytest.raises(InterruptedError):
            loadquant.quantize_state_dict(state, metadata=metadata, progress=stop, **options)
        report = loadquant.quantize_state_dict(state, metadata=metadata, **options)
        assert_same_state(state, expected)
        assert (metadata, report.config) == (expected_metadata, whole.config), last


def test_a_call_with_nothing_left_to_do_gives_the_same_config():
    state, options = llama_state(), {"format": "nvfp4", "dialect": DIALECT, "metadata": {}}
    first = loadquant.quantize_state_dict(state, **options)
    before = dict(state)
    again = loadquant.quantize_state_dict(state, **options)
    assert_untouched(state, before)
    assert again.config == first.config and first.config["quant_method"] == DIALECT


def test_two_formats_are_not_mixed_under_a_config_for_one():
    state, options = llama_state(), {"dialect": DIALECT, "metadata": {}}
    loadquant.quantize_state_dict(state, format="nvfp4", include="*mlp*", **options)
    before = dict(state)
    with pytest.raises(loadquant.LoadquantError, match="nvfp4") as caught:
        loadquant.quantize_state_dict(state, format="int8", **options)
    assert caught.value.code == ErrorCode.UNSUPPORTED
    assert_untouched(state, before)
    assert loadquant.quantize_state_dict(state, format="nvfp4", **options).converted == 4


REFUSED = [
    *[(dialect, format) for dialect in DIALECTS for format in ["fp8", "fp8-e5m2", "int4-convrot", "w4a8"]],
    *[("comfy", format) for format in ["fp8-channel", "fp8-block", "mxfp4"]],
    ("comfy-legacy", "nvfp4"),
    ("ggml", "mxfp8"),
]
LOADABLE = dict.fromkeys(DIALECTS, FORMATS) | {
    "comfy": kitchen.ALL_FORMATS,
    "comfy-legacy": ["fp8"],
    "ggml": ["nvfp4", "mxfp4"],
}


def formats_in(message):
    return set(re.findall(r"[\w-]+", message)) & {*FORMATS, *kitchen.ALL_FORMATS}


@pytest.mark.parametrize(("dialect", "format"), REFUSED)
def test_a_pair_that_nothing_loads_is_refused_with_those_that_work(dialect, format):
    state = {"layer.weight": torch.ones(256, 256)}
    before = dict(state)
    with pytest.raises(loadquant.LoadquantError) as failure:
        loadquant.quantize_state_dict(state, recipe="all-linear", format=format, dialect=dialect)
    assert failure.value.code == ErrorCode.UNSUPPORTED and dialect in str(failure.value)
    assert formats_in(str(failure.value)) == {format, *LOADABLE[dialect]}
    assert_untouched(state, before)


def test_the_command_refuses_such_a_pair_and_writes_nothing(command, tmp_path):
    source, flags = save_llama(tmp_path / "source"), ["--dialect", DIALECT, "--format", "int4-convrot"]
    done = subprocess.run([command, "convert", source, tmp_path / "out", *flags], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert formats_in(done.stderr) == {"int4-convrot", *LOADABLE[DIALECT]}
    assert list(tmp_path.iterdir()) == [source]
