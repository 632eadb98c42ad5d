"""Overlap with references, from 0 to 100."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import regex
import sacrebleu
from rich.console import Console
from rich.table import Column, Table

from latentgrm.evaluation.overlap import UNSPACED, rouge_l


def overlap_scores(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    is_unspaced = 2 * sum(bool(regex.search(f"[{UNSPACED}]", text)) for text in references) > len(references)
    overlaps = (rouge_l(*texts) for texts in zip(answers, references, strict=True))
    return {
        "BLEU": sacrebleu.corpus_bleu(answers, [references], tokenize="zh" if is_unspaced else "13a").score,
        "chrF": sacrebleu.corpus_chrf(answers, [references]).score,
        "ROUGE-L": 100 * fmean(overlaps),
        "No answer, %": 100 * fmean(not answer for answer in answers),
    }


def print_report(report: Mapping[str, Any]) -> None:
    columns = (Column(name, justify="right") for name in report["before"])
    table = Table("Model", *columns, title=f"{report['method']}, on {report['test_prompts']:,} test prompts")
    for name in ("before", "after"):
        table.add_row(name, *(f"{value:.2f}" for value in report[name].values()))
    Console(stderr=True, width=100).print(table)
