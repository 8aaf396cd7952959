"""Where the keys of published files differ from those of ComfyUI's classes. Each function renames a state dict."""

from __future__ import annotations

import re
from collections.abc import Callable

from .specimen import StateDict, empty

Publish = Callable[[StateDict], StateDict]


def renaming(*rules: tuple[str, str]) -> Publish:
    """Applies each (pattern, replacement) in turn to every key."""
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules]

    def rename(key: str) -> str:
        for pattern, replacement in compiled:
            key = pattern.sub(replacement, key)
        return key

    return lambda tensors: {rename(key): tensor for key, tensor in tensors.items()}


def stacking(pattern: str, replacement: str) -> Publish:
    """Renames, and stacks the rows of the tensors that get the same name."""

    def stack(tensors: StateDict) -> StateDict:
        result: StateDict = {}
        for key, tensor in tensors.items():
            name = re.sub(pattern, replacement, key)
            result[name] = empty(len(result[name]) + len(tensor), *tensor.shape[1:]) if name in result else tensor
        return result

    return stack


def adding(extra: dict[str, tuple[int, ...]]) -> Publish:
    return lambda tensors: tensors | {key: empty(*shape) for key, shape in extra.items()}


def without(pattern: str) -> Publish:
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if not re.search(pattern, key)}


def chained(*steps: Publish) -> Publish:
    def publish(tensors: StateDict) -> StateDict:
        for step in steps:
            tensors = step(tensors)
        return tensors

    return publish


def with_lm_head(tensors: StateDict) -> StateDict:
    """transformers keeps the output matrix outside `model.`, and saves it even if ComfyUI has no use for it."""
    inside = {key: tensor for key, tensor in tensors.items() if key != "model.lm_head.weight"}
    return inside | {"lm_head.weight": empty(*tensors["model.embed_tokens.weight"].shape)}


UNCHANGED = chained()
SCALE_NORMS = renaming((r"(query_norm|key_norm|norms\.\d+)\.weight$", r"\1.scale"))
CASCADE = stacking(r"\.to_[qkv]\.(weight|bias)$", r".in_proj_\1")
WAN_DANCER = stacking(r"(music_encoder.*self_attn)\.[qkv]_proj\.(weight|bias)$", r"\1.in_proj_\2")
SAM3 = chained(
    stacking(r"^(detector\..*)\.[qkv]_proj\.(weight|bias)$", r"\1.in_proj_\2"),
    renaming(
        (r"(sam_mask_decoder\.transformer\..*mlp)\.0\.", r"\1.lin1."),
        (r"(sam_mask_decoder\.transformer\..*mlp)\.2\.", r"\1.lin2."),
    ),
)
SAM31 = chained(SAM3, renaming((r"^tracker\.", "tracker.model.")))
PID = stacking(r"(pixel_blocks\.\d+\.adaLN_modulation)_(?:msa|mlp)\.", r"\1.0.")
PIXELDIT = chained(PID, renaming((r"^", "core.")))
HUNYUAN_VIDEO = renaming(
    (r"(c_embedder)\.in_layer\.", r"\1.linear_1."),
    (r"(c_embedder)\.out_layer\.", r"\1.linear_2."),
    (r"(t_embedder|time_in|time_r_in|guidance_in)\.in_layer\.", r"\1.mlp.0."),
    (r"(t_embedder|time_in|time_r_in|guidance_in)\.out_layer\.", r"\1.mlp.2."),
    (r"(blocks\.\d+\.\w*mlp)\.0\.", r"\1.fc1."),
    (r"(blocks\.\d+\.\w*mlp)\.2\.", r"\1.fc2."),
    (r"(_mod|modulation)\.lin\.", r"\1.linear."),
    (r"_attn\.(qkv|proj)\.", r"_attn_\1."),
    (r"_attn\.norm\.([qk])(?:uery|ey)_norm\.", r"_attn_\1_norm."),
    (r"\.norm\.([qk])(?:uery|ey)_norm\.", r".\1_norm."),
)
LANGUAGE_MODEL = chained(
    with_lm_head, renaming((r"^model\.", "model.language_model."), (r"^visual\.", "model.visual."))
)
# The class has the layers of both forms until it is loaded.
MUSIC3 = without(r"embed_tokens_(prefill|audio)|lm_head_pruned")
MUSIC3_PRUNED = without(r"\.(embed_tokens|lm_head)\.")
OPEN_CLIP = chained(
    stacking(r"self_attn\.[qkv]_proj\.(weight|bias)$", r"attn.in_proj_\1"),
    renaming(
        (r"^text_model\.encoder\.layers\.", "transformer.resblocks."),
        (r"^text_model\.embeddings\.position_embedding\.weight", "positional_embedding"),
        (r"^text_model\.embeddings\.", ""),
        (r"^text_model\.final_layer_norm", "ln_final"),
        (r"^text_projection\.weight", "text_projection"),
        (r"\.layer_norm", ".ln_"),
        (r"\.self_attn\.", ".attn."),
        (r"\.fc1\.", ".c_fc."),
        (r"\.fc2\.", ".c_proj."),
    ),
)
