"""Decides whether this run may continue the one that a folder holds."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice

import numpy as np

from ..errors import CannotRun, note
from . import verdict
from .contents import Conversation
from .corpus import Corpus, Document
from .corpus_scorer import CorpusScorer, Sample
from .folder import Folder
from .outcomes import Array, ScoredDocument
from .stored import ROW_RULES, Origin

# A name does not identify the weights: a checkpoint can be overwritten, and on Gaudi, FP8 is often
# served from the bf16 one. So saved tokens are scored again. The errors are means, in nats a token.
_FP32_NOISE, _MOST_NOISE = 1e-4, 0.25
_MARGIN = 3  # times the noise that the route shows now
_FEW_TOKENS, _MANY_TOKENS = 256, 32_768  # of prompts, for a first look and to measure the noise
_MOST_SAMPLES = 256
CONVERSATIONS = 32  # so many are rendered again, since a template can be overwritten too
# The folder keeps those of its first run.
_FREE = ("url", "date", "versions", "server_started", "chat_prompt")
_IF_KNOWN = ("known_faults", "plugin_active")  # they must match, where both runs could tell
_ANEW = "give a new folder, or none"


def continued(origin: Origin, saved: Origin | None, no_bos: bool) -> Origin:
    """An earlier version's folder keeps its own rules, where no option asks for others."""
    if not saved:
        return origin
    if saved.format_version < ROW_RULES:
        later_bos = None if no_bos else saved.later_bos
        origin = replace(origin, row_rules=saved.row_rules, later_bos=later_bos)
    return replace(origin, format_version=saved.format_version)


def check_that_it_can_be_judged(folder: Folder, options: Namespace) -> None:
    if folder.is_finished and (flag := verdict.limit_flag(options)):
        raise CannotRun(f"{folder.path} is finished, so {flag} would judge an earlier run; {_ANEW}")
    if options.require_plugin and folder.origin and not folder.origin.plugin_active:
        raise CannotRun(f"{folder.path} does not record an active plugin; {_ANEW}")


def check_versions(folder: Folder, origin: Origin, options: Namespace) -> None:
    """A verdict names the server's versions, so it cannot rest on scores that others gave."""
    saved = folder.origin.versions if folder.origin else None
    if (flag := verdict.limit_flag(options)) and saved not in (None, origin.versions):
        raise CannotRun(f"{folder.path} is from {saved}, so {flag} would judge those too; {_ANEW}")


def check(folder: Folder, origin: Origin, corpus: Corpus, scorer: CorpusScorer) -> None:
    if not (saved := folder.origin):
        return
    was_read_otherwise = CannotRun(
        f"{folder.path} is from another corpus, or from an earlier release that read these rows "
        "differently; give a new folder"
    )
    must_read_alike = saved.row_rules < ROW_RULES and not (folder.is_finished or saved.against)
    if must_read_alike and saved.texts_sha256 != origin.texts_sha256:
        raise was_read_otherwise
    facts = asdict(origin)
    unknown = [name for name in _IF_KNOWN if None in (facts[name], getattr(saved, name))]
    folder.require(**{name: it for name, it in facts.items() if name not in (*_FREE, *unknown)})
    if must_read_alike:
        if not all(scorer.reads_as_saved(*pair) for pair in _saved_documents(folder, corpus)):
            raise was_read_otherwise
    elif saved.turns and saved.row_rules == ROW_RULES and not saved.against:
        pairs = _saved_documents(folder, corpus)
        chats = (pair for pair in pairs if isinstance(pair[0].content, Conversation))
        if not all(scorer.reads_as_saved(*pair) for pair in islice(chats, CONVERSATIONS)):
            raise CannotRun(
                f"{folder.path} holds scores made with another chat template; give a new folder"
            )
    _check_weights(folder, saved, scorer)
    state = "is already finished; showing its saved figures" if folder.is_finished else "is resumed"
    note(f"the run in {folder.path} {state}")


def _saved_documents(folder: Folder, corpus: Corpus) -> Iterator[tuple[Document, ScoredDocument]]:
    documents = iter(corpus)
    for row in folder.rows():
        yield next(document for document in documents if document.index == row.index), row


def _check_weights(folder: Folder, saved: Origin, scorer: CorpusScorer) -> None:
    few = list(_samples(folder, scorer, _FEW_TOKENS))
    if _distance(scorer.score_again(few, in_a_crowd=False), _logprobs(few)) <= _FP32_NOISE:
        return
    # A server's rounding depends on which prompts share a step, so they are sent in several ways.
    many = list(islice(_samples(folder, scorer, _MANY_TOKENS), _MOST_SAMPLES))
    alone = scorer.score_again(many, in_a_crowd=False)
    together = [scorer.score_again(many[::step], in_a_crowd=True)[::step] for step in (1, -1)]
    noise = max(_distance(alone, other) for other in together)
    error = _distance(alone, _logprobs(many))
    if not error <= min(_FP32_NOISE + _MARGIN * noise, _MOST_NOISE):
        raise CannotRun(
            f"{folder.path} holds scores from {saved.url or saved.model} that this model does not "
            f"repeat (off by {error:.2g} nats a token, where its own noise is {noise:.2g}); "
            "give a new folder"
        )


def _samples(folder: Folder, scorer: CorpusScorer, tokens: int) -> Iterator[Sample]:
    """The first saved windows: so many tokens of prompts, and at least `_FEW_TOKENS` scores."""
    scores = _FEW_TOKENS
    for row in folder.rows():
        for sample in scorer.samples(row):
            yield sample
            tokens, scores = tokens - len(sample.prompt), scores - len(sample.logprobs)
            if tokens <= 0 and scores <= 0:
                return


def _logprobs(samples: list[Sample]) -> list[Array]:
    return [sample.logprobs for sample in samples]


def _distance(first: list[Array], second: list[Array]) -> float:
    return float(np.abs(np.concatenate(first) - np.concatenate(second)).mean())
