"""`verify`: scores a text here, or on a running server, and compares it with a reference."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ... import settings
from .. import plots, text
from ..answers import Position
from ..client import Plugin, Server
from ..connection import Connection, HttpFailure
from ..errors import CannotRun, needs_extra, note
from . import identity, remote, report
from .verdict import BF16_TOLERANCE, FP8_TOLERANCE, FP32_TOLERANCE, TOP, Case, judge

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
        if error.status != 400 or "known_fault" not in str(error):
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
    return subject | {"plugin": asdict(Plugin(True, scorer.name, 0)), "array_route": None}, [case]


def _remote(options: Namespace, own_text: str | None) -> tuple[dict[str, Any], list[Case]]:
    connection = Connection(options.url, "VLLM_API_KEY")
    server = Server(connection, options.model)
    second = options.reference_url and Connection(options.reference_url, "REFERENCE_API_KEY")
    other = second and Server(second, options.reference_model)
    before = server.plugin()
    if options.require_plugin and before is None:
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
            or identity.is_one_server(connection, second, other, prompt[:2])
        )
    ):
        raise CannotRun("--reference-url names the server itself, which would always agree")
    array_route = server.has_array_route()
    if array_route and not find_spec("numpy"):
        note("the array route is on, but is left unchecked, as numpy is not installed")
        array_route = False
    tolerance = options.tolerance or BF16_TOLERANCE
    if other:
        source = f"{other.model} on {other.url}"
        reference = remote.served_reference(other, with_entropy=array_route)
    else:
        with _other_references():
            model = _checkpoint(options.reference_model or server.checkpoint)
        source, reference = _in_fp32(model), _own_reference(model, options.reference_memory)
        if model.is_fp8:
            tolerance = options.tolerance or FP8_TOLERANCE
    cases = remote.Trial(server, prompt, reference, tolerance).cases(array_route)
    plugin, reuse = server.plugin() or before, server.reuse()
    if plugin and before:
        plugin = replace(plugin, rows_reused=plugin.rows_reused - before.rows_reused)
    subject = _subject(server.model, server.url, source, tolerance)
    subject |= {"reuse": reuse, "known_faults": server.known_faults()}
    return subject | {"plugin": plugin and asdict(plugin), "array_route": array_route}, cases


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
    compared = {"model": model, "target": target, "reference": reference, "tolerance": tolerance}
    return compared | {"reuse": None}


def _in_fp32(model: "Checkpoint") -> str:
    dequantized = ", dequantized from FP8" if model.is_fp8 else ""
    return f"{model.name} in transformers, fp32, on the CPU{dequantized}"
