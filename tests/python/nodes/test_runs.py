"""Which reports belong to a run, when ComfyUI skips nodes or stops early."""

import pytest
from node_package import node_module

runs, reporting = node_module("runs"), node_module("reporting")


def prompt(name="a", loader="1"):
    return {
        "name": {"class_type": "String", "inputs": {"value": name}},
        loader: {"class_type": "Loader", "inputs": {"file": ["name", 0]}},
        "unused": {"class_type": "Loader", "inputs": {"file": "b"}},
        "out": {"class_type": "Save", "inputs": {"model": [loader, 0], "size": [1, 2]}, "_meta": {"title": "Mine"}},
    }


def job(prompt, id="second", extra=None):
    return 0, id, prompt, extra or {}, ["out"]


def status(**events):
    return {"messages": list(events.items())}


@pytest.fixture
def reports():
    reports = runs.Reports()
    for id, signature in runs.signatures(prompt(), ["1", "unused", "out"]).items():
        if id != "name":
            reports.store(signature, "first", reporting.Report([reporting.Card(code=id)], "Skipped." * (id == "out")))
    return reports


def outcomes(run):
    return {node["id"]: node["cards"][0]["code"] for node in run["nodes"]}


def test_a_skipped_node_keeps_its_report_under_any_id_until_an_input_changes(reports):
    assert outcomes(reports.describe(job(prompt(loader="7:2")), status())) == {"7:2": "1", "out": "out"}
    assert outcomes(reports.describe(job(prompt("another")), status())) == {}


@pytest.mark.parametrize(("id", "notes"), [("first", []), ("second", ["not-repeated"])])
def test_a_node_that_writes_says_when_it_was_skipped(reports, id, notes):
    run = reports.describe(job(prompt(), id), status())
    assert [message["code"] for node in run["nodes"] for message in node["cards"][0]["messages"]] == notes


@pytest.mark.parametrize(("cached", "expected"), [(["1"], {"1": "1"}), ([], {})])
def test_a_failed_run_has_only_the_reports_of_the_nodes_that_it_reached(reports, cached, expected):
    error = {"node_id": "out", "node_type": "Save", "executed": [], "exception_message": "disk full\n"}
    run = reports.describe(job(prompt()), status(execution_cached={"nodes": cached}, execution_error=error))
    assert (run["state"], run["failure"]) == ("failed", {"node": "Mine", "message": "disk full"})
    assert outcomes(run) == expected


def test_a_cancelled_run_is_no_failure_and_a_running_one_has_its_reports(reports):
    run = reports.describe(job(prompt()), status(execution_interrupted={"node_id": "out", "executed": ["1"]}))
    assert (run["state"], run["failure"], outcomes(run)) == ("cancelled", None, {"1": "1"})
    run = reports.describe(job(prompt(), extra={"extra_pnginfo": {"workflow": {"id": "tab"}}}), None)
    assert (run["state"], run["workflow"], len(run["nodes"])) == ("running", "tab", 2)


def test_a_node_that_feeds_only_one_side_of_a_comparison_has_that_role():
    loaders = {id: {"class_type": id, "inputs": {"file": ["shared", 0]}} for id in ("stock", "ours")}
    comparison = loaders | {
        "shared": {"class_type": "String", "inputs": {}},
        "lora": {"class_type": "Lora", "inputs": {"model": ["ours", 0]}},
        "out": {"class_type": "LoadquantCompare", "inputs": {"reference": ["stock", 0], "candidate": ["lora", 0]}},
    }
    reports = runs.Reports()
    for signature in runs.signatures(comparison, ["out"]).values():
        reports.store(signature, "first", reporting.Report([reporting.Card()]))
    roles = {node["id"]: node["role"] for node in reports.describe(job(comparison), status())["nodes"]}
    assert roles == {"shared": None, "stock": "reference", "ours": "candidate", "lora": "candidate", "out": None}


def test_a_report_that_is_in_use_outlives_newer_ones(reports, monkeypatch):
    monkeypatch.setattr(runs, "MAX_REPORTS", 3)
    for number in range(5):
        assert len(reports.describe(job(prompt()), status())["nodes"]) == 2
        reports.store(str(number), "later", reporting.Report([]))
    assert len(reports._reports) == 3
