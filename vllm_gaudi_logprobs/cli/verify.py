"""`verify`: scores a text here, or on a running server, and compares it with a reference."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import settings
from . import remote, report, text
from .client import Server
from .errors import CannotVerify
from .verdict import BF16_TOLERANCE, FP32_TOLERANCE, TOP, Case, judge

if TYPE_CHECKING:
    from .local import Checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SERVER_COPIES = 6  # of the built-in text: over 4,096 tokens, or three of vLLM's default chunks
_EXTRA = 'run `pip install ".[verify]"` in a clone of vllm-gaudi-logprobs'


def run(options: Namespace) -> int:
    try:
        if options.plot:
            _check_plot_file(options.plot)
        own_text = text.read(options.text_file) if options.text_file else None
        subject, cases = (_remote if options.url else _local)(options, own_text)
        if options.plot:
            report.plot(cases, subject["tolerance"], options.plot)
    except Exception as error:  # exit 1, Python's own code for these, would mean wrong numbers
        known = isinstance(error, CannotVerify | settings.SettingsError)
        message = " ".join((str(error) if known else f"{type(error).__name__}: {error}").split())
        print(f"error: {message}", file=sys.stderr)
        if options.json:
            print(json.dumps({"ok": False, "error": message}))
        return 2
    summary = report.summarise(subject, cases)
    report.show(summary, options.json)
    return 0 if summary["ok"] else 1


def _local(options: Namespace, own_text: str | None) -> tuple[dict[str, Any], list[Case]]:
    settings.load()  # a bad one should not have to wait for a download
    model = _checkpoint(options.model or DEFAULT_MODEL)
    prompt = _fit(model.tokenize(own_text or text.built_in()), model.context, own_text)
    model.check_head(prompt)
    _progress("computing the reference")
    reference = model.reference(prompt)
    on_hpu = model.move_to_hpu_if_any()
    tolerance = options.tolerance or (BF16_TOLERANCE if on_hpu else FP32_TOLERANCE)
    case = judge("whole text", prompt, TOP, model.score(prompt, _progress), reference, tolerance)
    return _subject(model.name, "hpu" if on_hpu else "cpu", _in_fp32(model), tolerance), [case]


def _remote(options: Namespace, own_text: str | None) -> tuple[dict[str, Any], list[Case]]:
    server = _server(options.url, options.model, "VLLM_API_KEY")
    other = options.reference_url and _server(
        options.reference_url, options.reference_model, "REFERENCE_API_KEY"
    )
    if other and (other.url, other.model) == (server.url, server.model):
        raise CannotVerify("--reference-url names the server itself, which would always agree")
    # Each request also samples one token.
    room = min((s.context - 1 for s in (server, other) if s and s.context), default=None)
    prompt = _fit(server.tokenize(own_text or text.built_in(_SERVER_COPIES)), room, own_text)
    if other:
        source, reference = f"{other.model} on {other.url}", remote.served_reference(other)
    else:
        try:
            model = _checkpoint(options.reference_model or server.checkpoint)
        except CannotVerify as error:
            raise CannotVerify(f"{error} (or give --reference-model or --reference-url)") from error
        source, reference = _in_fp32(model), model.reference
    tolerance = options.tolerance or BF16_TOLERANCE
    cases = remote.cases(server, prompt, reference, tolerance, _progress)
    return _subject(server.model, server.url, source, tolerance), cases


def _server(url: str, model: str | None, key_variable: str) -> Server:
    return Server(url, model, os.environ.get(key_variable), key_variable)


def _checkpoint(name: str) -> "Checkpoint":
    _progress(f"loading {name}")
    try:
        from .local import Checkpoint
    except ModuleNotFoundError as error:
        raise CannotVerify(f"{error.name} is not installed; {_EXTRA}") from error
    return Checkpoint(name)


def _fit(tokens: list[int], room: int | None, own_text: str | None) -> list[int]:
    """The built-in text is cut to fit. The user's never is."""
    if own_text and room and len(tokens) > room:
        raise CannotVerify(f"the text has {len(tokens)} tokens; the context has room for {room}")
    if len(tokens) < 2:
        raise CannotVerify("the text has fewer than 2 tokens, so there is nothing to score")
    return tokens[:room]


def _check_plot_file(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ModuleNotFoundError as error:
        raise CannotVerify(f"--plot needs matplotlib; {_EXTRA}") from error
    if (path.suffix[1:].lower() or "png") not in FigureCanvasBase.get_supported_filetypes():
        raise CannotVerify(f"cannot draw a {path.suffix} file; use .png, .svg or .pdf")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise CannotVerify(f"cannot write {path}")


def _subject(model: str, target: str, reference: str, tolerance: float) -> dict[str, Any]:
    return {"model": model, "target": target, "reference": reference, "tolerance": tolerance}


def _in_fp32(model: "Checkpoint") -> str:
    return f"{model.name} in transformers, fp32, on the CPU"


def _progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)
