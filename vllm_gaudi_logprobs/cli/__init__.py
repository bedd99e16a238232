"""The `vllm-gaudi-logprobs` command."""

import argparse
import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from . import doctor, verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-gaudi-logprobs", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Say whether `vllm serve` would use the plugin. Exit 0: yes; 1: no; 2: seams drifted."
    doctoring = commands.add_parser("doctor", help=about, description=about, allow_abbrev=False)

    about = "Compare prompt logprobs with a reference. Exit 0: agree; 1: differ; 2: could not run."
    verifying = commands.add_parser("verify", help=about, description=about, allow_abbrev=False)
    option = verifying.add_argument
    option("--url", help="check this running server; its API key is read from VLLM_API_KEY")
    option("--model", help=f"default: {verify.DEFAULT_MODEL}, or the server's first model")
    option("--text-file", type=Path, metavar="FILE", help="score this, not the built-in text")
    option(
        "--reference-url",
        metavar="URL",
        help="compare with this server, not with transformers; its key is in REFERENCE_API_KEY",
    )
    option("--reference-model", metavar="MODEL", help="where the reference's model is not found")
    option(
        "--tolerance",
        type=_positive,
        metavar="NATS",
        help="mean error allowed in 16 consecutive tokens (default: 0.5, or 0.002 in fp32)",
    )
    option("--plot", type=Path, metavar="FILE", help="draw the error by position")

    for command in (doctoring, verifying):
        command.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # paths and names may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    if options.command == "doctor":
        return doctor.run(options.json)
    if not options.url and (options.reference_url or options.reference_model):
        verifying.error("--reference-url and --reference-model need --url")
    return verify.run(options)


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value
