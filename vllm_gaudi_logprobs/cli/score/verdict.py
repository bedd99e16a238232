"""Whether a run passes the limits that were set, and what it cannot speak for."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ..client import Server
from ..errors import CannotRun
from ..status import Status
from .stored import Origin

NOT_CHECKED = {
    "anything": "anything at all, as this very server made the reference",
    "chat_template": (
        "the chat template, as no conversation was rendered, the reference is from an earlier "
        "release, or vLLM and transformers differ on a conversation"
    ),
    "decoding": "decoding, as nothing was generated",
    "speculative_decoding": "speculative decoding, which the server may use",
}


class LacksPlugin(CannotRun):
    """The server fails --require-plugin, so the corpus is not scored there."""


def limit_flag(options: Namespace) -> str | None:
    """An option that asks for a verdict, if any was given."""
    if options.max_kl:
        return "--max-kl"
    return "--max-document-kl" if options.max_document_kl else None


def require_plugin(server: Server, status: Status) -> None:
    if status.plugin is None:
        raise CannotRun(f"--require-plugin needs metrics that {server.url}/metrics lacks")
    if not status.plugin.active:
        server.complete([[1, 1]], 0, echo=False)  # if the plugin has drifted, its refusal says so
        raise LacksPlugin(f"--require-plugin: the plugin is not active on {server.url}")


def failures(summary: dict[str, Any]) -> Iterator[str]:
    """Why a comparison fails its limits. With none, it passes."""
    max_kl, max_document_kl = summary["max_kl"], summary["max_document_kl"]
    if (max_kl or max_document_kl) and (lost := summary["lost_documents"]):
        yield f"this model gave no scores for {lost:,} document(s) that the reference scored"
    if (max_kl or max_document_kl) and summary["template_difference"]:
        yield "the chat template renders other prompts than the reference's"
    if max_kl and not summary["kl"] <= max_kl:
        yield f"the mean KL is above {max_kl:g} nats"
    if max_kl and not (summary["decoding_kl"] or 0) <= max_kl:
        yield f"the decoding KL is above {max_kl:g} nats"
    worst = summary["worst_documents"][0]
    if max_document_kl and not worst["kl"] <= max_document_kl:
        yield f"the KL of document {worst['id']} is above {max_document_kl:g} nats"
    worst = summary["worst_decoding"]
    if max_document_kl and worst and not worst["kl"] <= max_document_kl:
        yield f"the decoding KL after document {worst['id']} is above {max_document_kl:g} nats"


def is_one_server(ours: Origin, saved: Origin) -> bool:
    """A server that was started again, as after an upgrade, is another one."""
    if not ours.url or (ours.model, ours.checkpoint) != (saved.model, saved.checkpoint):
        return False
    if ours.server_started and saved.server_started:
        return ours.server_started == saved.server_started
    return ours.url == saved.url and saved.versions in (None, ours.versions)
