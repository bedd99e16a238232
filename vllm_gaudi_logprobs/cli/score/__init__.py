"""`score`: a corpus's perplexity, its scores on disk, and another model's distance from them."""

from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from tqdm import tqdm

from .. import plots
from ..errors import CannotRun, fail, note
from . import files, models, plan, report, resume, verdict
from .contents import Conversation
from .corpus import Corpus
from .corpus_scorer import CorpusScorer, DocumentFailed, Task
from .decoding import NOT_DECODED, DecodingCheck
from .folder import Folder, Writer, locked
from .outcomes import FailedDocument, Outcome
from .stored import ROW_RULES, Origin
from .table import Table
from .totals import Comparison, Likelihood

_OF_THE_REFERENCE = ("checkpoint", "url", "date", "top", "known_faults")


def run(options: Namespace) -> int:
    try:
        return _run(options)
    except (DocumentFailed, verdict.LacksPlugin) as error:
        if isinstance(error, DocumentFailed) and not verdict.limit_flag(options):
            raise
        fail(error, options.json)
        return 1  # the reference scored that document, so either error is a verdict on the server


def _run(options: Namespace) -> int:
    plan.check_options(options)
    if options.plot:
        plots.check(options.plot, "score")
    folders = [folder for folder in (options.output, options.against) if folder]
    found = files.find(options.inputs, folders)
    reference = plan.reference(options) if options.against else None
    reader, limit = plan.row_reader(options, reference), plan.limit(options, reference)
    corpus = Corpus(found, reader, options.keep, limit)
    plan.check_corpus(options, corpus)
    if reference:
        reference.require(texts_sha256=corpus.texts_sha256)
    saved = reference.origin if reference else None
    table = Table(options.table, corpus, options.keep, bool(saved)) if options.table else None

    with ExitStack() as stack:
        output = stack.enter_context(locked(options.output)) if options.output else None
        if output:
            resume.check_that_it_can_be_judged(output, options)
        add_to_table = stack.enter_context(table.opened()) if table else None
        model = _model(options, plan.wanted(options, saved))
        probe = plan.probe(model, corpus)
        origin = plan.origin(options, corpus, model, probe, reference, limit)
        origin = resume.continued(origin, output.origin if output else None, options.no_bos)
        scorer = CorpusScorer(model, origin, probe, options.skip_failed, options.no_bos)
        if output:
            resume.check_versions(output, origin, options)
            resume.check(output, origin, corpus, scorer)
        first = (output and output.origin) or origin  # of the run that began the folder
        decoding = None
        if saved and model.server and not options.no_decoding:
            decoding = DecodingCheck(model.server, model.status, scorer, saved)
            decoding.check_that_it_generates()
        likelihood = Likelihood(probe.bos_text if origin.row_rules == ROW_RULES else "")
        comparison, failed = Comparison(), []
        outcomes = stack.enter_context(closing(_scored(corpus, scorer, first, reference, output)))
        for task, outcome in outcomes:
            if add_to_table:
                add_to_table(task.document, outcome)
            if isinstance(outcome, FailedDocument):
                failed.append(outcome)
            elif outcome:
                likelihood.add(task.document, outcome.scores.logprobs)
                if task.saved:
                    comparison.add(task.document, outcome, task.saved)
                if decoding:
                    decoding.add(outcome)
        if not likelihood.documents:
            raise _nothing_scored(failed)

    summary: dict[str, Any] = {"ok": True, **_what_ran(first, origin), **likelihood.summary()}
    summary["skipped_documents"] = corpus.documents - likelihood.documents - len(failed)
    summary["failed_documents"] = [asdict(document) for document in failed]
    if reference and saved:
        summary |= {"reference": saved.model}
        summary |= {f"reference_{name}": getattr(saved, name) for name in _OF_THE_REFERENCE}
        summary |= comparison.summary(summary["perplexity"], partial(_decoded, model))
        lost = {it.index for it in failed} - {it.index for it in reference.failed}
        summary["lost_documents"] = len(lost)
        summary |= decoding.summary() if decoding else NOT_DECODED
        summary["template_difference"], knows_the_template = scorer.templates.result()
        summary |= {"max_kl": options.max_kl, "max_document_kl": options.max_document_kl}
        unchecked = {
            "anything": any(verdict.is_one_server(it, saved) for it in (first, origin)),
            "chat_template": not knows_the_template,
            "decoding": not decoding,
            "speculative_decoding": decoding and decoding.may_go_without_drafts,
        }
        summary["not_checked"] = [name for name, applies in unchecked.items() if applies]
        summary["ok"] = not any(verdict.failures(summary))
    if options.plot:
        report.plot(comparison.counts, summary, options)
    report.show(summary, options.json)
    return 0 if summary["ok"] else 1


def _model(options: Namespace, wanted: models.Wanted) -> models.Model:
    if not options.url:
        return models.LocalModel(options.model, wanted)
    model = models.connect(options.url, options.model, wanted, plan.concurrency(options))
    if options.require_plugin and model.server:
        verdict.require_plugin(model.server, model.status)
    for fault in model.status.known_faults or ():  # the report repeats them, but perhaps in hours
        note(f"the server announces the known fault {fault['fault']}: {fault['effect']}")
    return model


def _nothing_scored(failed: list[FailedDocument]) -> CannotRun:
    if failed:
        return DocumentFailed(f"no document got scores; for the first, {failed[0].error}")
    return CannotRun(
        "there is nothing to score: no document has two tokens, an assistant's turn, "
        "a completion or a label"
    )


def _what_ran(first: Origin, now: Origin) -> dict[str, Any]:
    """A resumed folder is described by its first run, but for what this one could not confirm."""
    names = ("model", "checkpoint", "url", "route", "date", "versions", "window", "stride", "limit")
    both = first.known_faults, now.known_faults
    faults = both[0] or both[1]
    return {name: getattr(first, name) for name in names} | {
        "corpus_sha256": first.texts_sha256,
        "plugin_active": None if now.plugin_active is None else first.plugin_active,
        "known_faults": faults if faults or None not in both else None,
    }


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
) -> Generator[tuple[Task, Outcome | None], None, None]:
    """Every document in order: those that an earlier run saved, and the rest as they are scored."""
    tasks = _tasks(corpus, reference)
    # With `disable=None`, the bar is drawn on a terminal only.
    with tqdm(total=corpus.size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        if not output:
            yield from scorer.run(tasks, bar.update)
            return
        failed = {entry.index: entry for entry in output.failed}
        to_render = resume.CONVERSATIONS
        for row in output.rows():
            for task in tasks:
                bar.update(task.document.size)
                if task.document.index == row.index:
                    if to_render and isinstance(task.document.content, Conversation):
                        to_render -= 1
                        scorer.render_again(task)
                    yield task, row
                    break
                yield task, failed.get(task.document.index)
        if output.is_finished:
            yield from ((task, failed.get(task.document.index)) for task in tasks)
            return
        with Writer(output, origin, corpus) as writer:
            for task, outcome in scorer.run(tasks, bar.update):
                if outcome:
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
