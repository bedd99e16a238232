"""`score`: a corpus's perplexity, its scores on disk, and another model's distance from them."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from tqdm import tqdm

from .. import plots
from ..errors import CannotRun, fail, note
from . import files, models, plan, report, resume
from .corpus import Corpus
from .corpus_scorer import CorpusScorer, DocumentFailed, Task
from .folder import Folder, Writer, claimed
from .outcomes import FailedDocument, Outcome
from .stored import VERSION, Origin
from .totals import Comparison, Likelihood


def run(options: Namespace) -> int:
    try:
        return _run(options)
    except DocumentFailed as error:
        if options.max_kl is None:
            raise
        fail(error, options.json)
        return 1  # the reference scored that document, so this is a verdict on the model


def _run(options: Namespace) -> int:
    plan.check_options(options)
    if options.plot:
        plots.check(options.plot, "score")
    folders = [folder for folder in (options.output, options.against) if folder]
    found = files.find(options.inputs, folders)
    reference = plan.reference(options) if options.against else None
    corpus = Corpus(found, plan.row_reader(options, reference))
    plan.check_corpus(options, corpus)
    if reference:
        reference.require(texts_sha256=corpus.texts_sha256)
    saved = reference.origin if reference else None

    with claimed(options.output) if options.output else nullcontext() as output:
        if output and output.is_finished and options.max_kl:
            raise CannotRun(
                f"{output.path} is finished, so --max-kl would judge an earlier run; "
                "give a new folder, or none"
            )
        model = _model(options, plan.wanted(options, saved))
        habits = plan.habits(model, corpus)
        origin = plan.origin(options, corpus, model, habits, reference)
        origin = resume.continued(origin, output.origin if output else None, options.no_bos)
        scorer = CorpusScorer(model, origin, habits, options.skip_failed, options.no_bos)
        if output:
            resume.check(output, origin, corpus, scorer)
        likelihood = Likelihood(habits.bos_text if origin.row_rules == VERSION else "")
        comparison, failed = Comparison(), list(output.failed) if output else []
        for task, row in _scored(corpus, scorer, origin, reference, output):
            if isinstance(row, FailedDocument):
                failed.append(row)
                continue
            likelihood.add(task.document, row.scores.logprobs)
            if task.saved:
                comparison.add(task.document, row, task.saved)

    if not likelihood.documents:
        if failed:
            raise DocumentFailed(f"no document got scores; for the first, {failed[0].error}")
        raise CannotRun(
            "there is nothing to score: no document has two tokens, an assistant's turn, "
            "a completion or a label"
        )
    summary: dict[str, Any] = {"ok": True, "model": origin.model, "route": origin.route}
    summary |= {"window": origin.window, "stride": origin.stride, **likelihood.summary()}
    summary["skipped_documents"] = corpus.documents - likelihood.documents - len(failed)
    summary["failed_documents"] = [asdict(document) for document in failed]
    summary["known_faults"] = model.known_faults
    if reference and saved:
        summary |= {"reference": saved.model, "reference_top": saved.top}
        summary["reference_known_faults"] = saved.known_faults
        summary |= comparison.summary(summary["perplexity"], partial(_decoded, model))
        lost = {it.index for it in failed} - {it.index for it in reference.failed}
        summary["lost_documents"] = len(lost)
        summary["ok"] = options.max_kl is None or (summary["kl"] <= options.max_kl and not lost)
    if options.plot:
        report.plot(comparison.counts, summary, options)
    report.show(summary, options.max_kl, options.json)
    return 0 if summary["ok"] else 1


def _model(options: Namespace, wanted: models.Wanted) -> models.Model:
    if not options.url:
        return models.LocalModel(options.model, wanted)
    model = models.connect(options.url, options.model, wanted, plan.concurrency(options))
    for fault in model.known_faults:  # the report repeats them, but it may be hours away
        note(f"the server announces the known fault {fault['fault']}: {fault['effect']}")
    return model


def _decoded(model: models.Model, tokens: list[int]) -> str:
    with suppress(CannotRun):  # a corpus of ids needs no tokenizer
        if text := model.tokenizer.detokenize(tokens):
            return text
    return "".join(f" {token}" for token in tokens)


def _scored(
    corpus: Corpus,
    scorer: CorpusScorer,
    origin: Origin,
    reference: Folder | None,
    output: Folder | None,
) -> Iterator[tuple[Task, Outcome]]:
    """First the rows that an earlier run saved, then the other documents as they are scored."""
    tasks = _tasks(corpus, reference)
    # With `disable=None`, the bar is drawn on a terminal only.
    with tqdm(total=corpus.size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        if not output:
            yield from scorer.run(tasks, bar.update)
            return
        for row in output.rows():
            task = next(task for task in tasks if task.document.index == row.index)
            bar.update(task.document.size)
            yield task, row
        if output.is_finished:
            return
        with Writer(output, output.origin or origin, corpus) as writer:
            for task, outcome in scorer.run(tasks, bar.update):
                writer.add(outcome)
                yield task, outcome


def _tasks(corpus: Corpus, reference: Folder | None) -> Iterator[Task]:
    rows = reference.rows() if reference else iter(())
    failed = reference.failed if reference else ()
    failures = {entry.index: f"it failed in the reference: {entry.error}" for entry in failed}
    row = next(rows, None)
    for document in corpus:
        if row and row.index == document.index:
            yield Task(document, row)
            row = next(rows, None)
        else:
            yield Task(document, None, failures.get(document.index))
