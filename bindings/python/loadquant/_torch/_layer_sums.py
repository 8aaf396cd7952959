"""Holds the sums of all layers of a model: on the inputs' device while there is room, and once for each input."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._errors import is_out_of_memory
from ._sites import Site
from ._sketch import Entry, ExpertSums, Sums, is_host, signs_on

BYTES_IF_UNKNOWN = 1 << 29  # What the sums may use on a device that does not report its free memory.
# The layers that read one input side by side: attention's projections, and the two halves of a gated MLP.
SIDE_BY_SIDE = re.compile(
    r"(.*\.)?((to_|add_|w)?[qkv](_proj)?|query|key|value|(gate|up)_proj|wi_[01]|w[13])\.weight",
)


def quarter_of_free_memory(device: torch.device) -> int:
    memory_info = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return int(memory_info(device)[0]) // 4 if memory_info else BYTES_IF_UNKNOWN


class _Call(NamedTuple):
    """A layer's call, and what it did to that layer's sums."""

    inputs: weakref.ref[torch.Tensor]
    version: object
    before: Sums | None
    after: Sums


def _version(inputs: torch.Tensor, key: str) -> object:
    """Returns a value that is equal for two layers only if the model has not modified `inputs` between them."""
    if not inputs.is_inference():
        return inputs._version
    # An inference tensor does not count its modifications, so the layers' names have to decide.
    match = SIDE_BY_SIDE.fullmatch(key)
    return match.group(1) if match else object()


class LayerSums:
    """Adding to these sums neither waits for the device nor copies from it, unless the device is short of memory."""

    def __init__(self) -> None:
        self.by_site: dict[Site, Any] = {}  # Each value is a `Sums` or an `ExpertSums`.
        # Returns the bytes that the sums may use. It is asked at the first call of each run.
        self.spare_memory: Callable[[torch.device], int] = quarter_of_free_memory
        self._free_bytes: dict[torch.device, int] = {}
        self._used_bytes: dict[Site, int] = {}
        self._latest: _Call | None = None

    def add(
        self,
        site: Site,
        key: str,
        empty: Sums | ExpertSums,
        inputs: torch.Tensor,
        plus: Callable[[Any, torch.Tensor], Any],
    ) -> None:
        """Replaces the site's sums, which start as `empty`, with `plus(sums, inputs)`."""
        before, version, latest = self.by_site.get(site), _version(inputs, key), self._latest
        if latest and latest.inputs() is inputs and latest.version == version and latest.before is before:
            self.by_site[site] = latest.after
            return
        device, self._latest = inputs.device, None
        try:
            after = self._placed(site, plus(before or empty, inputs.detach()), device)
        except Exception as failure:
            if is_host(device) or not is_out_of_memory(failure):
                raise
            after = None
        if after is None:  # Outside the handler, the failed attempt's memory has been freed.
            self.move_to_host()
            self._free_bytes[device] = 0
            after = plus(self.by_site.get(site, empty), inputs.detach().cpu())
        self.by_site[site] = after
        # Two stacks of experts may divide the same rows differently.
        if isinstance(after, Sums):
            self._latest = _Call(weakref.ref(inputs), version, before, after)

    def _placed(self, site: Site, sums: Sums | ExpertSums, device: torch.device) -> Sums | ExpertSums:
        """Moves new sums to the host if they would exceed the device's spare memory."""
        if is_host(device):
            return sums
        if device not in self._free_bytes:
            self._free_bytes[device] = self.spare_memory(device)
        available = self._free_bytes[device] + self._used_bytes.get(site, 0)
        sums = sums if sums.device_bytes <= available else sums.on_host()
        self._used_bytes[site] = sums.device_bytes
        self._free_bytes[device] = available - self._used_bytes[site]
        return sums

    def move_to_host(self) -> None:
        """Frees all device memory. Call this at the end of a run."""
        self._replace_each(lambda sums: sums.on_host())
        signs_on.cache_clear()

    def empty(self) -> None:
        self._replace_each(lambda sums: sums.emptied())

    def _replace_each(self, replacement: Callable[[Any], Any]) -> None:
        distinct = {sums: replacement(sums) for sums in set(self.by_site.values())}
        self.by_site = {site: distinct[sums] for site, sums in self.by_site.items()}
        self._free_bytes, self._used_bytes, self._latest = {}, {}, None


def combine(
    earlier: Mapping[str, Entry], layers: Iterable[tuple[Sequence[str], Sums | ExpertSums]]
) -> tuple[dict[str, Entry], set[str]]:
    """Adds the sums of each layer, which may have several keys, to the earlier entries.

    Returns all entries, and a key of each layer that had tokens with NaN or infinity.
    """
    entries, non_finite = dict(earlier), set()
    distinct: dict[object, Entry] = {}
    with torch.autocast("cpu", enabled=False):
        for keys, unflushed in layers:
            sums = unflushed.flushed()
            if sums.tokens < sums.offered:
                non_finite.add(keys[0])
            for key in keys if sums.tokens else ():
                entry = earlier.get(key)
                identity = id(entry), sums.identity()  # Layers with the same input share an entry.
                entries[key] = distinct[identity] = distinct.get(identity) or sums.entry(entry)
    return entries, non_finite
