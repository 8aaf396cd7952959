"""Delivers the nodes' reports to the log and to the page, and serves them again at /loadquant/status.

The page also gets the progress of learning there, and can forget a learned profile at /loadquant/forget.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web
from comfy_execution.utils import get_executing_context
from server import PromptServer

from . import runs, switch
from .learned import Store
from .learner import Learner
from .library import PROBLEM
from .reporting import Report
from .sockets import own_folder, without_model_folders

EVENT = "loadquant.report"

_reports = runs.Reports()
_activity: str | None = None  # What a slow step is doing now.


def learned_profiles() -> Store:
    return Store(own_folder("loadquant_learned"))


def _refresh_pages() -> None:
    if (server := getattr(PromptServer, "instance", None)) is not None:
        server.send_sync(EVENT, {"toast": None})


LEARNER = Learner(learned_profiles, _refresh_pages)


def reloads() -> int:
    """Returns the running loader's answer to IS_CHANGED."""
    return LEARNER.reloads(node_key())


def node_key() -> str | None:
    """Identifies the node that is running now by its signature, which covers its inputs and all that feeds them."""
    server, context = getattr(PromptServer, "instance", None), get_executing_context()
    if server is None or context is None:
        return None
    for job in server.prompt_queue.get_current_queue_volatile()[0]:
        if job[1] == context.prompt_id and context.node_id in job[2]:
            return runs.signatures(job[2], [context.node_id])[context.node_id]
    return str(context.node_id)  # A node that another node has generated is not in the prompt.


@contextmanager
def activity(toast: bool = False) -> Iterator[Callable[[str], None]]:
    """Yields a function that says what a slow step is doing, in the log and in the tab, until the block ends."""

    def announce(text: str | None) -> None:
        global _activity
        previous, _activity = _activity, text
        if text == previous:
            return
        if text is not None:
            # Unlike the root logger, a named logger is not silenced by `quietly`.
            logging.getLogger(__name__).info("loadquant: %s", text)
        if (server := getattr(PromptServer, "instance", None)) is not None:
            first = {"lines": [text], "severity": "info"} if toast and previous is None else None
            server.send_sync(EVENT, {"toast": first}, server.client_id)

    try:
        yield announce
    finally:
        announce(None)


def publisher(toast: bool = False) -> Callable[[Report], None]:
    """Returns a function that publishes reports for the node that is running now. It may be called in later runs."""
    server, signature = getattr(PromptServer, "instance", None), node_key()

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


def _describe(job: runs.Job, status: dict[str, Any] | None) -> dict[str, Any]:
    run = _reports.describe(job, status)
    if run["failure"]:
        run["failure"]["message"] = without_model_folders(run["failure"]["message"])
    return run


async def _forget(request: web.Request) -> web.Response:
    try:
        await asyncio.to_thread(LEARNER.forget, (await request.json())["id"])
    except (ValueError, LookupError, TypeError):
        return web.Response(status=400, text="Send a JSON object with the id of a learned profile.")
    except TimeoutError:
        return web.Response(status=409, text="The profile is in use. Try again when its model has loaded.")
    except OSError as cause:
        return web.Response(status=500, text=f"The profile could not be deleted: {cause}")
    return web.json_response({})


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
                "latest_run": _describe(*jobs[0]) if jobs else None,
                "workflow_run": own and _describe(*own),
                "activity": _activity,
                # The page sends its settings, because ComfyUI may not have stored a change yet.
                "settings": switch.describe(os.environ, request.query),
                "learning": LEARNER.describe(),
                "problem": PROBLEM,
            }
        )

    server.routes.get("/loadquant/status")(status)
    server.routes.post("/loadquant/forget")(_forget)
