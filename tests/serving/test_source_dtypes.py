"""A folder that is converted from an F16 or F32 model runs in transformers with its default dtype."""

import pytest
import torch
import transformers
from tensors import relative_error

import loadquant


@pytest.mark.integration
@pytest.mark.parametrize(
    ("dtype", "format", "runs_in"),
    [
        (torch.float32, "nvfp4", torch.bfloat16),
        (torch.float16, "mxfp8", torch.bfloat16),
        (torch.float16, "mxfp4", torch.bfloat16),
        (torch.float16, "w4a16", torch.float16),
    ],
)
def test_the_result_runs(tmp_path, dtype, format, runs_in):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).to(dtype)
    model.save_pretrained(tmp_path / "source")
    assert loadquant.convert(tmp_path / "source", tmp_path / "out", format=format, engine="transformers").converted == 7
    loaded, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.arange(8)[None]
    with torch.no_grad():
        logits = loaded(tokens).logits
        assert logits.dtype == runs_in and relative_error(logits, model(tokens).logits) < 0.3
