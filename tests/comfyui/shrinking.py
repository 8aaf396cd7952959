"""Makes ComfyUI's text encoders cheap to build. A server imports this too, so it needs no loadquant."""

from functools import cache, partial

import comfy.clip_model
import comfy.text_encoders.t5
from transformers import CLIPTokenizer, T5TokenizerFast

TEXT_WIDTH = 512
T5 = {"d_model": TEXT_WIDTH, "d_ff": 512, "num_heads": 4, "num_layers": 2}
# ComfyUI and the library know T5-XXL by this weight's height. The small one's file has it, though its model does not.
T5_XXL_SIGN = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"
CLIP_L = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3}


def shrink_text_encoders(monkeypatch):
    """ComfyUI has one fixed size for each text encoder."""

    def shrink(model_class, sizes):
        build = model_class.__init__
        monkeypatch.setattr(model_class, "__init__", lambda self, config, *rest: build(self, config | sizes, *rest))

    shrink(comfy.text_encoders.t5.T5, T5)
    shrink(comfy.clip_model.CLIPTextModel, CLIP_L)

    def drop_the_sign(self, state, prefix, *_):
        state.pop(prefix + T5_XXL_SIGN, None)

    monkeypatch.setattr(comfy.text_encoders.t5.T5, "_load_from_state_dict", drop_the_sign)


def share_tokenizers(monkeypatch):
    """Reading its tokenizer is most of the time that a small encoder takes to load."""
    for tokenizer_class in (CLIPTokenizer, T5TokenizerFast):
        monkeypatch.setattr(tokenizer_class, "from_pretrained", partial(read_once, tokenizer_class.from_pretrained))


@cache
def read_once(read, path):
    tokenizer = read(path)
    tokenizer.get_vocab = cache(tokenizer.get_vocab)
    return tokenizer
