"""Turns what the running ComfyUI can do into the library's `target`, `loadable` and `native`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

# Each format, and its name in ComfyUI's QUANT_ALGOS and in a layer's marker.
ALGORITHMS = {
    "fp8": "float8_e4m3fn",
    "fp8-e5m2": "float8_e5m2",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
    "int8": "int8_tensorwise",
    "int8-convrot": "int8_tensorwise",
    "int4-convrot": "convrot_w4a4",
    "w4a8": "asym_w4a8_int8",
    "w6a8": "w6a8_int8",
    "w5a8": "w5a8_int8",
    "w3a8": "w3a8_int8",
}


@dataclass(frozen=True)
class Machine:
    capability: tuple[int, int] | None  # None unless ComfyUI computes on an NVIDIA GPU.
    algorithms: Collection[str]  # What ComfyUI loads.
    emulated: Collection[str]  # The formats that ComfyUI decodes for each multiplication on this device.
    has_kernels: bool  # Whether comfy-kitchen's CUDA back end is enabled.
    torch_version: tuple[int, int]
    cuda_version: int | None

    @property
    def target(self) -> str:
        return "none" if self.capability is None else "sm_{}{}".format(*self.capability)

    @property
    def loadable(self) -> list[str]:
        return [format for format, algorithm in ALGORITHMS.items() if algorithm in self.algorithms]

    @property
    def release(self) -> list[str]:
        """Lets a budget take the token tables early, as for the first release that loads them. The survey tries one."""
        its_formats = {"fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot"}
        return ["comfyui-0.30"] if its_formats <= set(self.loadable) else []

    @property
    def native(self) -> list[str]:
        """What the software allows. The library narrows it to what the card can do."""
        return [format for format in ALGORITHMS if self.obstacle(format) is None]

    def obstacle(self, format: str) -> str | None:
        """Why ComfyUI does not multiply `format` natively."""
        if self.capability is None:
            return "ComfyUI is not computing on an NVIDIA GPU"
        if format not in self.loadable:
            return "this ComfyUI does not load it; update ComfyUI and comfy-kitchen"
        if format in self.emulated:
            if format == "mxfp8" and self.capability >= (10, 0) and self.torch_version < (2, 10):
                return "ComfyUI needs torch 2.10 for it, and this is {}.{}".format(*self.torch_version)
            return f"ComfyUI emulates it on {self.target}"
        # FP8 is multiplied by torch itself.
        if not self.has_kernels and not format.startswith("fp8"):
            if self.cuda_version is not None and self.cuda_version < 13:
                return f"comfy-kitchen's kernels need a torch built for CUDA 13, not CUDA {self.cuda_version}"
            return "comfy-kitchen's CUDA back end is not available"
        return None

    def explain(self, formats: Collection[str]) -> list[str]:
        """A line for each reason that some of `formats` are not native."""
        blocked: dict[str, list[str]] = {}
        for format in ALGORITHMS:
            if format in formats and (obstacle := self.obstacle(format)):
                blocked.setdefault(obstacle, []).append(format)
        return [f"Not native here: {', '.join(names)}: {obstacle}." for obstacle, names in blocked.items()]
