"""`evaluate`: judges and benchmarks in, results out."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from latentgrm.evaluation.benchmarks import OWN, Benchmark, Data, load_benchmarks
from latentgrm.evaluation.examining import (
    Written,
    examine,
    examinee,
    prepare,
    without_rubric,
    written_rubrics,
)
from latentgrm.evaluation.metrics import Result, summarise
from latentgrm.evaluation.outcomes import Run
from latentgrm.evaluation.prompted import is_chat_model, prompted_judge
from latentgrm.generation.chat_judge import ChatJudge
from latentgrm.judging.judge import LatentJudge

Judge = LatentJudge | ChatJudge | str | PathLike[str]


def evaluate(
    judge: Judge,
    benchmark: str | Sequence[str] = OWN,
    data: Data | None = None,
    *,
    against: Judge | None = None,
    **loading: Any,
) -> list[Result]:
    """A result for each benchmark, then one for their mean. Other keywords go to `load_benchmarks`.

    A judge that is given by name is opened with its defaults, and a plain chat model is prompted.
    """
    benchmarks = load_benchmarks(benchmark, data, **loading)
    written: Written = {}
    run = _run(judge, benchmarks, written)
    return summarise(benchmarks, run, None if against is None else _run(against, benchmarks, written))


def _run(judge: Judge, benchmarks: Sequence[Benchmark], written: Written) -> Run:
    if isinstance(judge, str | PathLike):
        name = str(judge)
        judge = prompted_judge(name) if is_chat_model(name) else LatentJudge.from_pretrained(name)
    elif isinstance(judge, ChatJudge):
        name = judge.chat.source
    else:
        name = getattr(judge.source, "name", None) or getattr(judge.source, "url", "LatentJudge")
    subject = examinee(judge)
    cases = {benchmark.name: benchmark.cases for benchmark in benchmarks}
    prepared = prepare(
        subject, cases, lambda key: dict(written_rubrics(subject, without_rubric(cases[key]), written))
    )
    return Run(name, {key: list(examine(subject, part)) for key, part in prepared.items()})
