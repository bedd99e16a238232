"""`verify`: scores a text here, or on a running server, and compares it with a reference."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ... import settings
from ...client.connection import Connection
from ...client.errors import HttpFailure
from .. import plots, text
from ..answers import Position
from ..client import KNOWN_FAULT, Server, is_refused_as_wrong
from ..errors import CannotRun, needs_extra, note
from ..status import Plugin
from . import identity, remote, report
from .verdict import BF16_TOLERANCE, FP32_TOLERANCE, QUANTIZED_TOLERANCE, TOP, Case, judge

if TYPE_CHECKING:
    from ..local import Checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SERVER_COPIES = 6  # of the built-in text: over 4,096 tokens, or three of vLLM's default chunks


def run(options: Namespace) -> int:
    remote_only = options.reference_url or options.reference_model or options.require_plugin
    if remote_only and not options.url:
        raise CannotRun("--reference-url, --reference-model and --require-plugin need --url")
    if options.reference_url and options.reference_memory:
        raise CannotRun("--reference-memory has no use with --reference-url")
    if options.plot:
        plots.check(options.plot, "verify")
    own_text = text.read(options.text_file) if options.text_file else None
    if own_text is not None and not own_text.strip():
        raise CannotRun(f"{options.text_file} holds no text")
    try:
        subject, cases = (_remote if options.url else _local)(options, own_text)
    except HttpFailure as error:
        if not is_refused_as_wrong(error, [KNOWN_FAULT]):
            raise
        raise CannotRun(
            f"no verdict: the server refuses to score, as it runs this model wrongly. {error} "
            "(to measure the error, name the fault in VLLM_HPU_PROMPT_LOGPROBS_ACCEPT_FAULTS there)"
        ) from error
    if options.plot:
        report.plot(cases, subject["tolerance"], options.plot)
    summary = report.summarise(subject, cases, options.require_plugin)
    report.show(summary, options.json)
    return 0 if summary["ok"] else 1


def _local(options: Namespace, own_text: str | None) -> tuple[dict[str, Any], list[Case]]:
    settings.load()  # a bad one should not have to wait for a download
    model = _checkpoint(options.model or DEFAULT_MODEL)
    from ..local import LocalScorer  # it needs torch, which a plain install lacks

    tokens = model.tokenize(own_text or text.built_in(), split_special_tokens=True)
    prompt = _fit(tokens, model.context, own_text)
    note(f"loading {model.name} ...")
    with model.within(options.reference_memory, [prompt]):
        model.check_head()
        note("computing the reference ...")
        (reference,) = model.references([prompt], TOP)
        on_hpu = model.move_to_hpu_if_any()
        note(f"scoring {len(prompt)} tokens ...")
        scorer = LocalScorer(model, TOP)
        scores = scorer.positions(prompt, TOP)
    tolerance = options.tolerance or (BF16_TOLERANCE if on_hpu else FP32_TOLERANCE)
    case = judge("whole text", prompt, TOP, scores, reference, tolerance)
    subject = _subject(model.name, "hpu" if on_hpu else "cpu", _in_fp32(model), tolerance)
    subject |= {"plugin": asdict(Plugin(True, scorer.name, 0)), "array_route": None}
    subject |= {"reuse": None, "known_faults": [], "attention_checks": None, "quantized": None}
    return subject | {"not_checked": ["server"]}, [case]


def _remote(options: Namespace, own_text: str | None) -> tuple[dict[str, Any], list[Case]]:
    server = Server(Connection(options.url, "VLLM_API_KEY"), options.model)
    second = options.reference_url and Connection(options.reference_url, "REFERENCE_API_KEY")
    other = Server(second, options.reference_model) if second else None
    before = server.status()
    if options.require_plugin and before.plugin is None:
        raise CannotRun(f"--require-plugin needs metrics that {server.url}/metrics lacks")
    room = min((s.longest_prompt for s in (server, other) if s and s.longest_prompt), default=None)
    prompt = _fit(server.tokenize(own_text or text.built_in(_SERVER_COPIES)), room, own_text)
    remote.check_that_it_scores(server, prompt)
    # An adapter and its base model are two checkpoints on one server.
    if (
        other
        and other.checkpoint == server.checkpoint
        and (
            (other.url, other.model) == (server.url, server.model)
            or identity.is_one_server(server, other, prompt[:2])
        )
    ):
        raise CannotRun("--reference-url names the server itself, which would always agree")
    array_route = server.has_array_route()
    if other:
        is_quantized = bool(other.status().quantized)
        source = f"{other.model} on {other.url}"
        reference = remote.served_reference(other, with_entropy=array_route)
    else:
        with _other_references():
            model = _checkpoint(options.reference_model or server.checkpoint)
        source, reference = _in_fp32(model), _own_reference(model, options.reference_memory)
        is_quantized = model.is_fp8
    usual = QUANTIZED_TOLERANCE if is_quantized or before.quantized else BF16_TOLERANCE
    tolerance = options.tolerance or usual
    cases = remote.Trial(server, prompt, reference, tolerance).cases(array_route)
    after = server.status()
    status = after if after.plugin else before
    plugin = status.plugin
    if plugin and before.plugin:
        plugin = replace(plugin, rows_reused=plugin.rows_reused - before.plugin.rows_reused)
    subject = _subject(server.model, server.url, source, tolerance)
    subject |= {"plugin": plugin and asdict(plugin), "array_route": array_route}
    announced = ("reuse", "known_faults", "attention_checks", "quantized")
    subject |= {name: getattr(status, name) for name in announced}
    unchecked = remote.out_of_reach(prompt)
    unchecked["reuse"] |= not (plugin and plugin.rows_reused)
    unchecked |= {"array_route": not array_route, "decoding": True, "quantization": True}
    subject["not_checked"] = [name for name, applies in unchecked.items() if applies]
    return subject, cases


def _own_reference(model: "Checkpoint", gib: float | None) -> remote.Reference:
    def reference(prompts: Sequence[Sequence[int]]) -> list[list[Position]]:
        note(f"loading {model.name} ...")
        with _other_references(), model.within(gib, prompts):
            note("computing the reference ...")
            return model.references(prompts, TOP)

    return reference


@contextmanager
def _other_references() -> Iterator[None]:
    try:
        yield
    except CannotRun as error:
        raise CannotRun(f"{error} (or give --reference-model or --reference-url)") from error


def _checkpoint(name: str) -> "Checkpoint":
    with needs_extra("verify"):
        from ..local import Checkpoint
    return Checkpoint(name)


def _fit(tokens: list[int], room: int | None, own_text: str | None) -> list[int]:
    """The built-in text is cut to fit. The user's never is."""
    if own_text and room and len(tokens) > room:
        raise CannotRun(f"the text has {len(tokens)} tokens; the context has room for {room}")
    if len(tokens) < 2:
        raise CannotRun("the text has fewer than 2 tokens, so there is nothing to score")
    return tokens[:room]


def _subject(model: str, target: str, reference: str, tolerance: float) -> dict[str, Any]:
    return {"model": model, "target": target, "reference": reference, "tolerance": tolerance}


def _in_fp32(model: "Checkpoint") -> str:
    dequantized = ", dequantized from FP8" if model.is_fp8 else ""
    return f"{model.name} in transformers, fp32, on the CPU{dequantized}"
