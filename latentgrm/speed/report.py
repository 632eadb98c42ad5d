"""Speeds as a table and as a picture."""

from collections.abc import Sequence
from os import PathLike

from latentgrm.evaluation.report.plot import save_plot
from latentgrm.launching.tables import make_table, show
from latentgrm.speed.methods import EXPLICIT, ONE_READ, TITLES
from latentgrm.speed.timing import Speed

_MOSTLY_UNFAMILIAR = 0.1


def print_speeds(speeds: Sequence[Speed], title: str) -> None:
    headings = ["Method", "Pairs a second", "Time over one read", "Steps a pair", "Accuracy"]
    rows = [
        [
            TITLES[each.method],
            _rate(each),
            "" if each.reads is None else f"{each.reads:.2f}",
            f"{each.steps_per_pair:,.1f}",
            "" if each.accuracy is None else f"{each.accuracy:.1%}",
        ]
        for each in speeds
    ]
    notes = [
        f"{each.unfamiliar:.0%} of these pairs are unlike those that the judge was calibrated on, so by "
        "default they think in full and vote. Time it on pairs like your own."
        for each in speeds
        if each.method == "default" and (each.unfamiliar or 0) > _MOSTLY_UNFAMILIAR
    ]
    show(title, make_table(headings, rows), *notes)


def plot_speeds(speeds: Sequence[Speed], title: str, path: str | PathLike[str]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.3 + 0.4 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    colours = [
        "C1" if each.method in EXPLICIT else "C7" if each.method in ONE_READ else "C0" for each in speeds
    ]
    bars = axes.barh(
        [TITLES[each.method] for each in speeds], [each.pairs_per_second for each in speeds], color=colours
    )
    accuracies = ("" if each.accuracy is None else f"  ({each.accuracy:.1%} right)" for each in speeds)
    axes.bar_label(
        bars, [_rate(each) + accuracy for each, accuracy in zip(speeds, accuracies, strict=True)], padding=3
    )
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set_xlabel("Pairs a second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False, wrap=True, fontsize="medium")
    save_plot(figure, path)


def _rate(speed: Speed) -> str:
    return (
        f"{speed.pairs_per_second:,.0f}" if speed.pairs_per_second >= 100 else f"{speed.pairs_per_second:.3g}"
    )
