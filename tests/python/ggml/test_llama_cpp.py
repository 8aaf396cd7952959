"""SmolLM2 through loadquant and the real llama.cpp."""

import pydoc_data.topics

import pytest
import real_ggml
from gguf_models import write_model
from real_ggml import llama
from tensors import chosen

import loadquant

PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
REQUANTIZE = {"format": "Q4_K", "requantize": True, "overwrite": True}


@pytest.fixture(scope="module")
def eight_bits(smollm_folder, tmp_path_factory):
    real_ggml.require(real_ggml.PROGRAMS / "llama-completion")
    folder = tmp_path_factory.mktemp("smollm")
    source, model = write_model(smollm_folder, folder / "bf16.gguf"), folder / "q8_0.gguf"
    assert loadquant.plan(source).converted == loadquant.convert(source, model).converted == 211
    source.unlink()
    return model


@pytest.fixture(scope="module")
def imatrix(eight_bits):
    text, imatrix = eight_bits.with_name("text"), eight_bits.with_name("imatrix.gguf")
    text.write_text(pydoc_data.topics.topics["compound"][:3000])
    llama("imatrix", "-m", eight_bits, "-f", text, "-o", imatrix, "-c", 128, "--chunks", 1, "--no-ppl")
    return imatrix


def completion(model):
    return llama("completion", "-m", model, "-p", PROMPT, "-n", 12, "--temp", 0, "-no-cnv", "-c", 128)


@pytest.mark.integration
def test_llama_cpp_generates_from_q8_0(eight_bits):
    assert "Paris" in completion(eight_bits)


@pytest.mark.integration
def test_both_of_llama_cpps_imatrix_formats_are_read_alike(eight_bits, imatrix, tmp_path):
    older, errors = tmp_path / "imatrix.dat", []
    llama("imatrix", "-m", eight_bits, "--in-file", imatrix, "-o", older, "--output-format", "dat")
    for profile in [older, imatrix]:
        planned = loadquant.plan(eight_bits, profile=profile, **REQUANTIZE)
        use = planned.profile
        assert "profile-unconfirmed" not in planned.warning_codes
        assert (use["guided"], use["lacking"]) == (210, 0)
        report = loadquant.convert(eight_bits, tmp_path / "out.gguf", profile=profile, include="blk.9.*", **REQUANTIZE)
        errors.append([layer["output_error"]["guided"] for layer in report.layers if layer["format"]])
    assert len(errors[0]) == 7 and errors[0] == pytest.approx(errors[1], rel=0.01)
    assert use["tokens"] == 128


@pytest.mark.slow
def test_llama_cpp_generates_from_what_is_requantized_with_its_imatrix(eight_bits, imatrix, tmp_path):
    report = loadquant.convert(eight_bits, tmp_path / "out.gguf", profile=imatrix, **REQUANTIZE)
    assert set(chosen(report).values()) == {"q4_k", "q5_0"}
    assert "Paris" in completion(tmp_path / "out.gguf")


@pytest.mark.slow
def test_llama_cpp_generates_from_what_is_converted_from_a_split_model(eight_bits, tmp_path):
    llama("gguf-split", "--split-max-tensors", 100, eight_bits, tmp_path / "part")
    loadquant.convert(tmp_path / "part-00001-of-00003.gguf", tmp_path / "out.gguf", include="blk.9.*", **REQUANTIZE)
    assert "Paris" in completion(tmp_path / "out.gguf")
