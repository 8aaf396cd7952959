"""Tests in a real ComfyUI: the checkout that COMFYUI names. scripts/test sets it to the pinned one if it is unset."""

import logging
import re
import tempfile

import made_up_timings
import pytest
import startup
from cpp.toolchain import require

# isort: split
from library_reports import conversions  # noqa: F401

if startup.CHECKOUT:
    base = tempfile.TemporaryDirectory()
    startup.start_in_this_process(base.name)
    pytest.register_assert_rewrite("graph")


class NeedsComfyui(pytest.Module):
    def collect(self):
        require(False, "a ComfyUI checkout: run scripts/test, or set COMFYUI")


def pytest_pycollect_makemodule(module_path, parent):
    return None if startup.CHECKOUT else NeedsComfyui.from_parent(parent, path=module_path)


def pytest_unconfigure():
    if startup.CHECKOUT:
        base.cleanup()


@pytest.fixture(autouse=True)
def every_key_is_loaded(caplog):
    """ComfyUI only logs the keys that it misses or leaves over, and goes on."""
    caplog.set_level(logging.DEBUG)
    yield
    complaint = re.compile(r"(unet|clip) (missing|unexpected)|left over keys in|Missing (weight|VAE keys)|ERROR")
    # The probe is only in the loader's trial build of a text encoder, which has no data and is thrown away.
    # The stock loaders too call a tokenizer unexpected.
    harmless = re.compile(r".*loadquant_probe|clip unexpected: \['spiece_model'\]")
    records = [record for record in caplog.get_records("call") if not harmless.match(record.message)]
    # ComfyUI lowers the level if an encoder misses only what no checkpoint has, such as SDXL's logit scale.
    messages = [
        record.message for record in records if record.levelno > logging.DEBUG or "clip missing" not in record.message
    ]
    assert list(filter(complaint.match, messages)) == []


@pytest.fixture
def published(monkeypatch):
    """Each report that has been sent to the page, in order."""
    from graph import nodes_module
    from node_reports import ShownReport

    reports = []

    def publish(report):
        reports.append(ShownReport(str(report), report.to_json()))

    monkeypatch.setattr(nodes_module("status"), "publisher", lambda **_: publish)
    return reports


@pytest.fixture
def small_text_encoders(monkeypatch):
    import shrinking

    shrinking.shrink_text_encoders(monkeypatch)
    shrinking.share_tokenizers(monkeypatch)


@pytest.fixture(autouse=True)
def use_timings(monkeypatch):
    """What `auto` does must not depend on this CPU, so the timings are made up. None has them measured."""
    import torch
    from graph import nodes_module

    measuring = nodes_module("measuring")
    measured = measuring.machine

    def use(timings, weight_memory=1 << 40):
        loaded = timings and {format: timings[format] for format in measuring.formats()}
        machine = nodes_module("machine").Machine("a made-up card", torch.bfloat16, loaded, weight_memory)
        monkeypatch.setattr(measuring, "machine", measured if timings is None else lambda _: machine)

    use(made_up_timings.NOTHING_FASTER)
    return use
