"""A hidden proxy for each built-in loader, with the same inputs and outputs, and the hook that swaps them in."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, ClassVar

import nodes as stock
from aiohttp import web
from server import PromptServer

from . import control_loras, loading, status, switch, wording
from .library import PROBLEM, loadquant, require
from .loading import Loaded, NothingConverted, is_sharded
from .planning import Settings
from .reporting import Card, Report
from .sockets import Inputs, path_of, without_model_folders

# ControlNets and model patches are not here, because ComfyUI ignores their scales.
LOADERS: dict[str, tuple[tuple[str, ...], Callable[..., Loaded]]] = {
    "UNETLoader": (("MODEL",), loading.load_diffusion_model),
    "CLIPLoader": (("CLIP",), loading.load_encoders),
    "DualCLIPLoader": (("CLIP",), loading.load_encoders),
    "TripleCLIPLoader": (("CLIP",), loading.load_encoders),
    "QuadrupleCLIPLoader": (("CLIP",), loading.load_encoders),
    "LTXAVTextEncoderLoader": (("CLIP",), loading.load_ltx_encoder),
    "CheckpointLoaderSimple": (("MODEL", "CLIP", "VAE"), loading.load_checkpoint),
    "ImageOnlyCheckpointLoader": (("MODEL", "CLIP_VISION", "VAE"), loading.load_image_only_checkpoint),
}
TITLES = {"diffusion_models": "Diffusion model", "checkpoints": "Checkpoint", "text_encoders": "Text encoder"}


class ProxyLoader:
    DESCRIPTION = "loadquant uses this internally to quantize every workflow. Add ComfyUI's own loader instead."
    CATEGORY = "loadquant"
    FUNCTION = "load"
    DEV_ONLY = True
    STOCK: ClassVar[str]

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        inputs: Inputs = stock.NODE_CLASS_MAPPINGS[cls.STOCK].INPUT_TYPES()
        return {**inputs, "optional": {**inputs.get("optional", {}), switch.INPUT: ("LOADQUANT_SWITCH", {})}}

    @classmethod
    def IS_CHANGED(cls, **_: object) -> int:
        return status.reloads()

    def load(self, **inputs: Any) -> dict[str, Any]:
        values = json.loads(inputs.pop(switch.INPUT))
        problems = switch.problems(values, os.environ)
        is_blocked = not values["stock_because"] and bool(problems.keys() - {"cache_gb", "learn"})
        if is_blocked:
            values["stock_because"] = "A loadquant setting is not valid, so the model was loaded normally."
        outputs, report, failure = self._convert(values, inputs)
        if is_blocked:
            report.cards[0].code = "invalid-setting"
        for problem in problems.values():
            report.cards[0].warn("invalid-setting", problem)
        if outputs is None:
            outputs = self._run_built_in_loader(inputs, failure)
        status.publisher(toast=True)(report)
        ui = {"loadquant": [str(report)], "loadquant_toast": [report.toast()], "loadquant_cards": report.to_json()}
        return {"ui": ui, "result": tuple(outputs)}

    def _convert(
        self, values: dict[str, str], inputs: dict[str, Any]
    ) -> tuple[list[Any] | None, Report, Exception | None]:
        """Returns the outputs (None if the built-in loader should make them), the report, and any error of ours."""
        load, reason, failure = LOADERS[self.STOCK][1], values["stock_because"], None
        if not reason:
            try:
                require()
                learns = values["learn"] == "on"
                *outputs, report = loading.run_loader(load, switch.settings_of(values), learns, inputs)
                return outputs, report, None
            except NothingConverted as nothing:
                return None, nothing.args[0], None
            except Exception as cause:  # The workflow must still run without us. Cancelling raises no Exception.
                logging.debug("loadquant: the conversion failed", exc_info=True)
                reason, failure = "Quantizing failed, so the model was loaded normally.", _detached(cause)

        files, whole_model = _files(inputs), None
        if _has_shards(files):
            settings = Settings(from_switch=True, skip_reason=reason)
            *whole_model, report = load(settings, **inputs)
        else:
            title, names = TITLES[files[0][0]], ", ".join(name for _, name in files)
            report = Report([Card(title, names, "needs-exact-weights", wording.NOT_QUANTIZED, reason)])
        if failure is not None:
            report.cards[0].code = "conversion-failed"
            report.cards[0].warn("conversion-failed", without_model_folders(wording.sentence(failure)))
        return whole_model, report, failure

    def _run_built_in_loader(self, inputs: dict[str, Any], ours: Exception | None) -> Any:
        loader = stock.NODE_CLASS_MAPPINGS[self.STOCK]()
        try:
            result = getattr(loader, loader.FUNCTION)(**inputs)
        except Exception as theirs:
            # A node that fails has no report, and our error may explain the cause, such as a truncated file.
            if ours is None or PROBLEM is not None:
                raise
            if isinstance(ours, loadquant.LoadquantError) and ours.code == loadquant.ErrorCode.INVALID_FILE:
                raise ours from theirs
            # Our load calls ComfyUI too, so it often fails with the same error.
            if (first_line := str(ours).strip().partition("\n")[0]) not in str(theirs):
                theirs.args = (f"{theirs}\nloadquant: {first_line}",)
            raise
        return getattr(result, "args", result)  # ComfyUI's newer kind of node wraps its outputs.


def _detached(error: Exception) -> Exception:
    """Drops the error's stack frames, which would keep a half-converted model in memory during the next load."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _files(inputs: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the folder and the name of each file among a built-in loader's inputs."""
    folders = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}
    names = (name for name in inputs if "name" in name or name == "text_encoder")
    return [(folders.get(name, "text_encoders"), str(inputs[name])) for name in names]


def _has_shards(files: list[tuple[str, str]]) -> bool:
    """Whether a model is sharded. The built-in loader would read only one of its shards."""
    with suppress(Exception):  # No library, or a shard is missing.
        require()
        return any(is_sharded(path_of(*file)) for file in files)
    return False


def install() -> list[type]:
    """Hooks into the server, if there is one. Returns a proxy for each built-in loader whose outputs match ours."""
    proxies = {
        name: type(switch.PROXY_PREFIX + name, (ProxyLoader,), {"STOCK": name, "RETURN_TYPES": outputs})
        for name, (outputs, _) in LOADERS.items()
        if tuple(getattr(stock.NODE_CLASS_MAPPINGS.get(name), "RETURN_TYPES", ())) == outputs
    }
    server = getattr(PromptServer, "instance", None)
    if server is not None:
        _hook(server, list(proxies))
    return list(proxies.values())


def _hook(server: Any, loaders: list[str]) -> None:
    # Settings are stored per user, but ComfyUI does not tell a prompt handler who sent the prompt.
    request: ContextVar[web.Request] = ContextVar("request")

    @web.middleware
    async def remember(current: web.Request, handler: Any) -> Any:
        request.set(current)
        return await handler(current)

    def saved_settings() -> dict[str, object]:
        with suppress(LookupError, web.HTTPException):  # No request, or no such user.
            return dict(server.user_manager.settings.get_settings(request.get()))
        return {}

    def rewrite(body: Any) -> Any:
        if isinstance(body, dict) and isinstance(body.get("prompt"), dict):
            saved = saved_settings()
            values, learns = switch.read(os.environ, saved), switch.is_learning(os.environ, saved)
            body["prompt"] = switch.rewritten(body["prompt"], values, loaders, control_loras.is_control_lora, learns)
        return body

    server.app.middlewares.append(remember)
    server.add_on_prompt_handler(rewrite)
