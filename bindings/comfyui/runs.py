"""Remembers each node's report, and finds the reports that belong to a run. It imports nothing from ComfyUI.

ComfyUI skips a node whose inputs have not changed, and does not send that node's output again. So the reports are
stored under a hash of the node's inputs, which is also how ComfyUI's own cache recognises a node.
"""

from __future__ import annotations

import hashlib
import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .reporting import Message, Report

MAX_REPORTS = 1000

Prompt = Mapping[str, Any]
# An entry of ComfyUI's queue: its number, the prompt's id, the prompt, extra data, and the output nodes to run.
Job = Sequence[Any]


def _is_link(prompt: Prompt, value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and value[0] in prompt


def signatures(prompt: Prompt, node_ids: Iterable[str]) -> dict[str, str]:
    """Hashes the type and inputs of these nodes and of all the nodes that feed them. Sources come first."""
    found: dict[str, str] = {}

    def resolve(value: object) -> object:
        return [visit(value[0]), value[1]] if isinstance(value, list) and _is_link(prompt, value) else value

    def visit(id: str) -> str:
        if id not in found:
            found[id] = ""  # ComfyUI does not check the links of inputs that it does not know, so they may be a cycle.
            inputs = {name: resolve(value) for name, value in prompt[id].get("inputs", {}).items()}
            text = json.dumps([prompt[id]["class_type"], inputs], sort_keys=True, default=str)
            del found[id]
            found[id] = hashlib.sha256(text.encode()).hexdigest()
        return found[id]

    for id in node_ids:
        visit(id)
    return found


def workflow_id(job: Job) -> object:
    """The id of the page's workflow, or None for a prompt that a program has sent."""
    value = job[3]
    for key in ("extra_pnginfo", "workflow", "id"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


class Reports:
    """The latest report for each node signature. The worker thread writes it while the server's thread reads it."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[str, Report]] = {}
        self._lock = threading.Lock()

    def store(self, signature: str, prompt_id: str, report: Report) -> None:
        with self._lock:
            self._reports.pop(signature, None)
            self._reports[signature] = prompt_id, report
            if len(self._reports) > MAX_REPORTS:
                del self._reports[next(iter(self._reports))]

    def describe(self, job: Job, status: Mapping[str, Any] | None) -> dict[str, Any]:
        """A run as the page shows it. `status` comes from ComfyUI's history, and is None while the job is running."""
        _, prompt_id, prompt, _, outputs, *_ = job
        events = dict(status["messages"]) if status else {}
        error = events.get("execution_error")
        stop = error or events.get("execution_interrupted")
        used = signatures(prompt, outputs)
        if stop:
            reached = {*stop["executed"], *events.get("execution_cached", {}).get("nodes", ())} - {stop["node_id"]}
            used = {id: signature for id, signature in used.items() if id in reached}
        is_complete = status is not None and not stop
        cards = {id: self._cards(signature, prompt_id, is_complete) for id, signature in used.items()}
        roles = _comparison_roles(prompt, used)
        return {
            "state": "running" if status is None else "failed" if error else "cancelled" if stop else "finished",
            "workflow": workflow_id(job),
            "failure": error and _failure(prompt, error),
            "nodes": [
                {"id": id, "type": prompt[id]["class_type"], "role": roles.get(id), "cards": cards[id]}
                for id in used
                if cards[id]
            ],
        }

    def _cards(self, signature: str, prompt_id: str, is_complete: bool) -> list[dict[str, Any]]:
        with self._lock:
            if signature not in self._reports:
                return []
            # A report that is still in use must not be the next one to be dropped.
            made_in, report = self._reports[signature] = self._reports.pop(signature)
        cards = report.to_json()
        if is_complete and made_in != prompt_id and report.note_if_skipped:
            for card in cards:
                card["messages"].append(Message(code="not-repeated", text=report.note_if_skipped, is_warning=False))
        return cards


def _comparison_roles(prompt: Prompt, node_ids: Iterable[str]) -> dict[str, str]:
    """Returns "reference" or "candidate" for each node that feeds only that input of Compare Models."""
    comparisons = [prompt[id]["inputs"] for id in node_ids if prompt[id]["class_type"] == "LoadquantCompare"]
    references, candidates = (
        signatures(prompt, [inputs[role][0] for inputs in comparisons if _is_link(prompt, inputs.get(role))]).keys()
        for role in ("reference", "candidate")
    )
    return {id: "reference" if id in references else "candidate" for id in references ^ candidates}


def _failure(prompt: Prompt, error: Mapping[str, Any]) -> dict[str, str]:
    meta = prompt.get(error["node_id"], {}).get("_meta")
    title = meta.get("title") if isinstance(meta, dict) else None
    return {"node": str(title or error["node_type"]), "message": error["exception_message"].strip()}
