"""`score`: a corpus's perplexity, its scores on disk, and another model's distance from them."""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tqdm import tqdm

from .. import plots
from ..errors import CannotRun, needs_extra
from . import files, models, plan, report, resume
from .corpus import Corpus
from .folder import Folder, Writer, claimed
from .job import Job, Task
from .parts import Origin
from .scores import Scored
from .totals import Comparison, Likelihood


def run(options: Namespace) -> int:
    plan.check_options(options)
    if options.plot:
        plots.check(options.plot, "score")
    folders = [folder for folder in (options.output, options.against) if folder]
    corpus = Corpus(files.find(options.inputs, folders), options.field)
    reference = plan.reference(options, corpus) if options.against else None
    saved = reference.origin if reference else None
    likelihood, comparison = Likelihood(), Comparison()

    with _orderly_exit(), claimed(options.output) if options.output else nullcontext() as output:
        if output and output.is_finished and options.max_kl:
            raise CannotRun(
                f"{output.path} is finished, so --max-kl would judge an earlier run; "
                "give a new folder, or none"
            )
        model = _model(options, plan.wanted(options, saved))
        origin = plan.origin(options, corpus, model, reference)
        if reference:
            reference.require(tokenizer=origin.tokenizer)
        if output:
            resume.check(output, origin, model)
        for task, row in _scored(corpus, model, origin, reference, output):
            likelihood.add(task.document, row.scores.logprobs)
            if task.saved:
                comparison.add(task.document, row, task.saved)

    if not likelihood.documents:
        raise CannotRun("no document has two tokens, so there is nothing to score")
    summary: dict[str, Any] = {"ok": True, "model": origin.model, "route": origin.route}
    summary |= {"window": origin.window, "stride": origin.stride, **likelihood.summary()}
    summary["skipped_documents"] = corpus.documents - likelihood.documents
    if saved:
        summary |= {"reference": saved.model, **comparison.summary(summary["perplexity"])}
        summary["ok"] = options.max_kl is None or summary["kl"] <= options.max_kl
    if options.plot:
        report.plot(comparison.counts, summary, options.plot)
    report.show(summary, options.max_kl, options.json)
    return 0 if summary["ok"] else 1


@contextmanager
def _orderly_exit() -> Iterator[None]:
    """Job schedulers stop a run with SIGTERM. As an exception, it lets the writer save its rows."""
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _model(options: Namespace, wanted: models.Wanted) -> models.Model:
    if options.url:
        return models.connect(options.url, options.model, wanted)
    with needs_extra("score,verify"):
        from .here import Here
    return Here(options.model, wanted)


def _scored(
    corpus: Corpus,
    model: models.Model,
    origin: Origin,
    reference: Folder | None,
    output: Folder | None,
) -> Iterator[tuple[Task, Scored]]:
    """First the documents that an earlier run saved, then the others as they are scored."""
    tasks = _tasks(corpus, reference)
    job = Job(model, origin.window, origin.stride, origin.top, reference is not None)
    # With `disable=None`, the bar is drawn on a terminal only.
    with tqdm(total=corpus.size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        if not output:
            yield from job.run(tasks, bar.update)
            return
        for row in output.rows():
            task = next(task for task in tasks if task.document.index == row.index)
            bar.update(task.document.size)
            yield task, row
        if output.is_finished:
            return
        with Writer(output, output.origin or origin, corpus.has_integer_ids) as writer:
            for task, row in job.run(tasks, bar.update):
                writer.add(row)
                yield task, row


def _tasks(corpus: Corpus, reference: Folder | None) -> Iterator[Task]:
    rows = reference.rows() if reference else iter(())
    row = next(rows, None)
    for document in corpus:
        if row and row.index == document.index:
            yield Task(document, row)
            row = next(rows, None)
        else:
            yield Task(document, None)
