"""Settles a run's settings from the options, the model and the scores to compare with."""

from argparse import Namespace

from ..errors import CannotRun
from .corpus import Corpus
from .folder import Folder
from .models import Model, Wanted
from .parts import Origin

_DEFAULT_TOP = 20
# Saved folders record this text's ids, so it must never change.
_TOKENIZER_PROBE = "Score 12345 tokens,  don't GUESS:\n\tdef f(x): return x**2 # Größe, 東京, да 🙂"


def check_options(options: Namespace) -> None:
    if not (options.url or options.model):
        raise CannotRun("give --url for a running server, or --model to run a checkpoint here")
    if not options.against and (options.max_kl or options.plot):
        raise CannotRun("--max-kl and --plot need --against")
    if not options.output and options.top is not None:
        raise CannotRun("--top needs --output")
    if options.output and options.against and options.output.resolve() == options.against.resolve():
        raise CannotRun("--output and --against name the same folder")
    for folder in filter(None, (options.output, options.against)):
        if options.plot and options.plot.resolve().is_relative_to(folder.resolve()):
            raise CannotRun(f"put the plot outside {folder}, or pandas could no longer open that")


def reference(options: Namespace, corpus: Corpus) -> Folder:
    """The folder given with --against, if it can be compared with."""
    folder = Folder(options.against)
    if not folder.origin:
        raise CannotRun(f"{folder.path} holds no scores; save some with --output")
    if not folder.is_finished:
        raise CannotRun(f"{folder.path} is unfinished; run the command that wrote it again")
    if not folder.origin.top:
        raise CannotRun(f"{folder.path} was saved with --top 0, so it has no ids to compare")
    given = {name: value for name in ("window", "stride") if (value := getattr(options, name))}
    folder.require(texts_sha256=corpus.texts_sha256, **given)
    return folder


def wanted(options: Namespace, saved: Origin | None) -> Wanted:
    # The top token is always asked for, since it shows whether the scores are logprobs.
    return Wanted(max(_top(options), 1), saved.top if saved else 0, bool(options.output))


def origin(options: Namespace, corpus: Corpus, model: Model, reference: Folder | None) -> Origin:
    room, saved = model.longest_prompt, reference.origin if reference else None
    window = saved.window if saved else options.window or model.default_window
    if not window:
        raise CannotRun(f"the context of {model.name} is unknown; give --window")
    if room and window > room:
        remedy = "save the reference with" if saved else "give"
        raise CannotRun(
            f"a window of {window} tokens is too long for {model.name}; {remedy} --window {room}"
        )
    stride = saved.stride if saved else options.stride or window - 1
    if stride >= window:
        raise CannotRun(
            f"--stride can be {window - 1} at most, since a window's first token is only context"
        )
    return Origin(
        model=model.name,
        checkpoint=model.checkpoint,
        url=model.url,
        route=model.route,
        tokenizer=model.tokenize(_TOKENIZER_PROBE),
        texts_sha256=corpus.texts_sha256,
        ids_sha256=corpus.ids_sha256,
        window=window,
        stride=stride,
        top=_top(options),
        against=reference.identity() if reference else None,
    )


def _top(options: Namespace) -> int:
    if not options.output:
        return 0
    return _DEFAULT_TOP if options.top is None else int(options.top)
