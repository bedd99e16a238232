"""Settles a run's settings from the options, the model and the scores to compare with."""

from argparse import Namespace
from datetime import datetime, timezone

from ..errors import CannotRun, note
from . import table, templates, verdict
from .contents import Conversation, TokenIds
from .corpus import Corpus
from .divergence import LARGEST_TIE
from .encoder import TokenizerProbe
from .folder import Folder
from .models import Model, Wanted
from .rows import EarlierRowReader, RowReader
from .stored import ROW_RULES, Origin

_DEFAULT_TOP = 20
_DEFAULT_CONCURRENCY, _MOST_CONCURRENCY = 32, 1024  # each prompt under way has a thread
_MOST_TOP_ENTRIES = 2**29  # of one document: at 4 bytes each, they fill a Parquet page


def check_options(options: Namespace) -> None:
    if not (options.url or options.model):
        raise CannotRun("give --url for a running server, or --model to run a checkpoint here")
    if (options.concurrency or options.require_plugin) and not options.url:
        raise CannotRun(
            f"--{'concurrency' if options.concurrency else 'require-plugin'} needs --url"
        )
    if concurrency(options) > _MOST_CONCURRENCY:
        raise CannotRun(f"--concurrency can be {_MOST_CONCURRENCY} at most")
    if options.no_bos and options.bos:
        raise CannotRun("--no-bos contradicts --bos; for first windows alone, give --bos-token")
    if not options.against and (verdict.limit_flag(options) or options.plot or options.no_decoding):
        raise CannotRun("--max-kl, --max-document-kl, --no-decoding and --plot need --against")
    if options.keep and not options.table:
        raise CannotRun("--keep needs --table")
    if options.table:
        table.check_path(options)
    if not options.output and options.top is not None:
        raise CannotRun("--top needs --output")
    if options.output and options.against and options.output.resolve() == options.against.resolve():
        raise CannotRun("--output and --against name the same folder")
    for folder in filter(None, (options.output, options.against)):
        for file in filter(None, (options.plot, options.table)):
            if file.resolve().is_relative_to(folder.resolve()):
                raise CannotRun(f"put {file} outside {folder}, or pandas could no longer open that")


def limit(options: Namespace, reference: Folder | None) -> int | None:
    """A comparison takes its reference's. A folder is continued only with its own."""
    usual = reference.origin.limit if reference and reference.origin else None
    wanted: int | None = options.limit or usual
    for folder in (reference, options.output and Folder(options.output)):
        if folder and folder.origin and (saved := folder.origin.limit) != wanted:
            made = f"with --limit {saved}" if saved else "without --limit"
            raise CannotRun(
                f"{folder.path} holds scores made {made}; do the same, or give another folder"
            )
    return wanted


def row_reader(options: Namespace, reference: Folder | None) -> RowReader:
    """Figures from a saved folder are reported and compared by the rules that made them."""
    folder = reference or (Folder(options.output) if options.output else None)
    if not (
        folder and folder.origin and folder.is_finished and folder.origin.row_rules < ROW_RULES
    ):
        return RowReader(options.field)
    note(f"{folder.path} is from an earlier release, whose rules decide which tokens count")
    return EarlierRowReader(options.field)


def check_corpus(options: Namespace, corpus: Corpus) -> None:
    if options.turns and Conversation not in corpus.kinds:
        raise CannotRun("--turns needs conversations, but no row is read as one; see --field")
    size, place = corpus.largest  # no text has more tokens than bytes
    if size * _top(options) > _MOST_TOP_ENTRIES:
        remedy = f"split it, or give --top {_MOST_TOP_ENTRIES // size}"
        raise CannotRun(f"{place} is too long to save with --top {_top(options)}; {remedy}")


def concurrency(options: Namespace) -> int:
    return int(options.concurrency or _DEFAULT_CONCURRENCY)


def reference(options: Namespace) -> Folder:
    """The folder given with --against, if it can be compared with."""
    folder = Folder(options.against)
    if not folder.origin:
        raise CannotRun(f"{folder.path} holds no scores; save some with --output")
    if not folder.is_finished:
        raise CannotRun(f"{folder.path} is unfinished; run the command that wrote it again")
    if not folder.origin.top:
        raise CannotRun(f"{folder.path} was saved with --top 0, so it has no ids to compare")
    names = ("window", "stride", "turns")
    folder.require(**{name: value for name in names if (value := getattr(options, name))})
    return folder


def wanted(options: Namespace, saved: Origin | None) -> Wanted:
    # The top token shows whether the scores are logprobs, and a few more show the size of a tie.
    m = saved.top if saved else 0
    return Wanted(max(_top(options), 1, min(m, LARGEST_TIE + 1)), m, bool(options.output))


def probe(model: Model, corpus: Corpus) -> TokenizerProbe:
    try:
        return TokenizerProbe.of(model.tokenizer)
    except CannotRun:
        if corpus.kinds != {TokenIds}:
            raise
        return TokenizerProbe()


def origin(
    options: Namespace,
    corpus: Corpus,
    model: Model,
    probe: TokenizerProbe,
    reference: Folder | None,
    limit: int | None,
) -> Origin:
    room, saved = model.longest_prompt, reference.origin if reference else None
    window = saved.window if saved else options.window or model.default_window
    if not window:
        raise CannotRun(f"the context of {model.name} is unknown; give --window")
    # A prompt ends with its last scored token, so short documents fit whatever the window is.
    is_too_long = room and window > room
    if is_too_long and (not reference or any(r.positions[-1] >= room for r in reference.rows())):
        remedy = "save the reference with" if saved else "give"
        raise CannotRun(
            f"a window of {window} tokens is too long for {model.name}; {remedy} --window {room}"
        )
    stride = saved.stride if saved else options.stride or window - 1
    if stride >= window:
        raise CannotRun(
            f"--stride can be {window - 1} at most, since a window's first token is only context"
        )
    bos = _bos(options, model, probe, saved)
    usual_bos = probe.added_bos if bos is None else bos
    later_bos = None if options.no_bos else saved.later_bos if saved else usual_bos
    if reference and saved:
        reference.require(bos=bos, later_bos=later_bos)
        if probe.probe_ids and saved.tokenizer:
            reference.require(tokenizer=probe.probe_ids)
    turns = saved.turns if saved else options.turns or "assistant"
    has_chats = Conversation in corpus.kinds
    return Origin(
        model=model.name,
        checkpoint=model.checkpoint,
        url=model.url,
        route=model.route,
        tokenizer=probe.probe_ids,
        texts_sha256=corpus.texts_sha256,
        ids_sha256=corpus.ids_sha256,
        window=window,
        stride=stride,
        top=_top(options),
        against=reference.identity() if reference else None,
        turns=turns if has_chats else None,
        bos=bos,
        later_bos=later_bos,
        known_faults=model.status.known_faults,
        row_rules=saved.row_rules if saved else ROW_RULES,
        limit=limit,
        date=_now(),
        versions=model.versions,
        plugin_active=model.status.plugin.active if model.status.plugin else None,
        server_started=model.status.started,
        chat_prompt=templates.chat_prompt(model.tokenizer) if has_chats else None,
    )


def _bos(
    options: Namespace, model: Model, probe: TokenizerProbe, saved: Origin | None
) -> int | None:
    if options.bos_token is not None:
        tokens = model.tokenizer.tokenize(options.bos_token, add_special_tokens=False)
        if len(tokens) != 1:
            raise CannotRun(f"--bos-token {options.bos_token!r} is {len(tokens)} tokens, not one")
        return tokens[0]
    if saved and saved.bos is not None:
        return saved.bos
    if not options.bos:
        return None
    token = model.tokenizer.declared_bos() if probe.added_bos is None else probe.added_bos
    if token is None:
        raise CannotRun(f"the BOS token of {model.name} is unknown; name it with --bos-token")
    return token


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def _top(options: Namespace) -> int:
    if not options.output:
        return 0
    return _DEFAULT_TOP if options.top is None else int(options.top)
