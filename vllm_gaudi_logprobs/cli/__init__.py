"""The `vllm-gaudi-logprobs` command."""

import argparse
import io
import math
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..version import __version__
from .errors import fail, needs_extra, note

_URL = "its API key is read from VLLM_API_KEY"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-gaudi-logprobs", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        added.add_argument("--json", action="store_true", help="print one JSON object")
        return added

    about = "Say whether `vllm serve` would use the plugin. Exit 0: yes; 1: no; 2: seams drifted."
    command("doctor", about).add_argument(
        "--verbose", action="store_true", help="list each patched attribute with its purpose"
    )
    about = "Compare prompt logprobs with a reference. Exit 0: agree; 1: differ; 2: could not run."
    _verify_options(command("verify", about))
    about = (
        "Score a corpus. Exit 0: done; 1: fails a limit or --require-plugin; 2: could not finish."
    )
    _score_options(command("score", about))

    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # paths and names may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    if options.command == "doctor":
        from . import doctor  # it reads vLLM's source, which the other commands need not

        return doctor.run(options.json, options.verbose)
    # Job schedulers stop a run with SIGTERM. As an exception, it lets `score` save its rows, and
    # `verify` delete the weights that it has put on disk.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        if options.command == "verify":
            from . import verify  # it needs urllib3 and numpy, which `doctor` does not

            code = verify.run(options)
        else:
            with needs_extra("score"):
                from . import score
            code = score.run(options)
        sys.stdout.flush()  # a report that cannot be written is no result
        return code
    except Exception as error:  # exit 1, Python's own code for these, would mean wrong numbers
        return fail(error, options.json)
    except KeyboardInterrupt:
        note("interrupted")
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)


def _verify_options(parser: argparse.ArgumentParser) -> None:
    option = partial(parser.add_argument, action=_Store)
    option("--url", help=f"check this running server; {_URL}")
    option("--model", help="default: the server's first model, or without --url a small one")
    option("--text-file", type=Path, metavar="FILE", help="score this, not the built-in text")
    option(
        "--reference-url",
        metavar="URL",
        help="compare with this server, not with transformers; its key is in REFERENCE_API_KEY",
    )
    option("--reference-model", metavar="MODEL", help="where the reference's model is not found")
    option(
        "--reference-memory",
        type=_positive,
        metavar="GIB",
        help="the most memory for the reference's weights (default: half of what is available)",
    )
    option(
        "--tolerance",
        type=_positive,
        metavar="NATS",
        help="mean error allowed in 16 consecutive tokens (default: 0.5; quantized 1; fp32 0.002)",
    )
    option("--require-plugin", action="store_true", help="exit 1 if the server does not use it")
    option("--plot", type=Path, metavar="FILE", help="draw the error by position")


def _score_options(parser: argparse.ArgumentParser) -> None:
    option = partial(parser.add_argument, action=_Store)
    option("inputs", nargs="+", type=Path, metavar="PATH", help="text, rows or a folder of them")
    option("--url", help=f"score on this running server; {_URL}")
    option("--model", help="the checkpoint to run here, or with --url the served model's name")
    option("--field", help="the field of a row to score, such as messages or chosen")
    option(
        "--turns",
        choices=("assistant", "last", "all"),
        help="in a conversation, score each assistant turn (default), the last, or every token",
    )
    option("--limit", type=_at_least(1), metavar="N", help="score only the first N documents")
    option("--window", type=_at_least(2), metavar="N", help="default: the context less one")
    option("--stride", type=_at_least(1), metavar="N", help="default: one less than the window")
    option("--bos", action="store_true", help="start every window with the BOS token")
    option("--bos-token", metavar="TEXT", help="the BOS token, such as '<s>'; implies --bos")
    option("--no-bos", action="store_true", help="put no BOS token into later windows, as lm-eval")
    option("--concurrency", type=_at_least(1), metavar="N", help="prompts under way (default: 32)")
    option("--skip-failed", action="store_true", help="go on past a document that gets no scores")
    option("--output", type=Path, metavar="DIR", help="save the scores; a second run resumes")
    option("--top", type=_at_least(0), metavar="K", help="best tokens to save (default: 20)")
    option("--table", type=Path, metavar="FILE", help="a row for each document: .parquet or .jsonl")
    option("--keep", action="append", default=[], metavar="FIELD", help="copy it into the table")
    option("--against", type=Path, metavar="DIR", help="compare with these saved scores")
    limit = partial(option, type=_positive, metavar="NATS")
    limit("--max-kl", help="exit 1 if the mean KL, or the decoding KL, is above this")
    limit("--max-document-kl", help="exit 1 if any document's or continuation's KL is above this")
    option("--no-decoding", action="store_true", help="do not check what the server generates")
    option("--require-plugin", action="store_true", help="exit 1 if the server does not use it")
    option("--plot", type=Path, metavar="FILE", help="draw the distribution of the KL")


class _Store(argparse.Action):
    """Keeps an option's last value, as argparse does, but says when that replaces another."""

    def __call__(self, parser: Any, options: Any, value: Any, name: str | None = None) -> None:
        if getattr(options, self.dest) not in (None, value):
            note(f"{name} is given more than once; only the last one counts")
        setattr(options, self.dest, value)


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if (value := int(text)) < least:
            raise argparse.ArgumentTypeError(f"{text} is less than {least}")
        return value

    return integer
