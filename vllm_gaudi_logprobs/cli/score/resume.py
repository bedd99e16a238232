"""Decides whether this run may continue the one that a folder holds."""

from dataclasses import asdict

from ..errors import CannotRun, note
from .corpus_scorer import CorpusScorer
from .folder import Folder
from .stored import Origin

# A name does not identify the weights: on Gaudi, FP8 is often served from the bf16 checkpoint.
# So the first saved tokens are scored again. These limit their mean error, in nats. The first must
# allow for bf16 noise, or a run could not resume. The second errs toward refusing.
_AT_THE_SAME_URL, _AT_ANOTHER_URL = 0.25, 0.005
_TOKENS_TO_REPEAT = 256


def check(folder: Folder, origin: Origin, scorer: CorpusScorer) -> None:
    if not (saved := folder.origin):
        return
    folder.require(**(asdict(origin) | {"url": saved.url}))
    error = _mean_error(folder, scorer)
    if not error <= (_AT_THE_SAME_URL if origin.url == saved.url else _AT_ANOTHER_URL):
        raise CannotRun(
            f"{folder.path} holds scores from {saved.url or saved.model} that this model does not "
            f"repeat (off by {error:.2g} nats a token); give a new folder"
        )
    state = "is already finished; showing its saved figures" if folder.is_finished else "is resumed"
    note(f"the run in {folder.path} {state}")


def _mean_error(folder: Folder, scorer: CorpusScorer) -> float:
    total, tokens = 0.0, 0
    for row in folder.rows():
        logprobs = scorer.score_again(row)
        total += float(abs(logprobs - row.scores.logprobs[: len(logprobs)]).sum())
        tokens += len(logprobs)
        if tokens >= _TOKENS_TO_REPEAT:
            break
    return total / tokens
