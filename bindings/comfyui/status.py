"""Delivers the nodes' reports to the log and to the page, and serves them again at /loadquant/status."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

from aiohttp import web
from comfy_execution.utils import get_executing_context
from server import PromptServer

from . import runs, switch
from .library import PROBLEM
from .reporting import Report

EVENT = "loadquant.report"

_reports = runs.Reports()


def publisher(toast: bool = False) -> Callable[[Report], None]:
    """Returns a function that publishes reports for the node that is running now. It may be called in later runs."""
    server, signature = getattr(PromptServer, "instance", None), None
    if server is not None and (context := get_executing_context()) is not None:
        for job in server.prompt_queue.get_current_queue_volatile()[0]:
            # A node that another node has generated is not in the prompt.
            if job[1] == context.prompt_id and context.node_id in job[2]:
                signature = runs.signatures(job[2], [context.node_id])[context.node_id]

    def publish(report: Report) -> None:
        has_warning = any(card.warnings for card in report.cards)
        logging.log(logging.WARNING if has_warning else logging.INFO, "loadquant: %s", report.summary())
        if server is not None and (current := get_executing_context()) is not None:
            if signature is not None:
                _reports.store(signature, current.prompt_id, report)
            server.send_sync(EVENT, {"toast": report.toast() if toast else None}, server.client_id)

    return publish


def node_result(report: Report, *outputs: object) -> dict[str, Any]:
    """Publishes a node's report, and returns what ComfyUI expects from the node. The text is its last output."""
    publisher()(report)
    return {"ui": {"text": [str(report)], "loadquant_cards": report.to_json()}, "result": (*outputs, str(report))}


def install() -> None:
    server = getattr(PromptServer, "instance", None)
    if server is None:
        return

    async def status(request: web.Request) -> web.Response:
        queue, workflow = server.prompt_queue, request.query.get("workflow")
        # In this order, a job that finishes between the two calls is not missed.
        running = [(job, None) for job in queue.get_current_queue_volatile()[0]]
        history = [(entry["prompt"], entry["status"]) for entry in queue.get_history().values()]
        jobs = [*running, *reversed(history)]
        own = next((it for it in jobs if workflow and runs.workflow_id(it[0]) == workflow), None)
        return web.json_response(
            {
                "latest_run": _reports.describe(*jobs[0]) if jobs else None,
                "workflow_run": own and _reports.describe(*own),
                "forced_format": switch.forced_format(os.environ),
                "problem": PROBLEM,
            }
        )

    server.routes.get("/loadquant/status")(status)
