"""Results as a picture: accuracy by benchmark, by confidence and, against another judge, by cost."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentgrm.data.output import check_replaceable, marked_with, replacing
from latentgrm.errors import InputError
from latentgrm.evaluation.bootstrap import Estimate
from latentgrm.evaluation.report.metrics import Result, Rival
from latentgrm.evaluation.report.table import percent_cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_MAKER = "latentgrm evaluate"
_is_plot = marked_with(_MAKER.encode())


def check_plot_path(path: str | PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"the plot's name must end in one of {', '.join(_FORMATS)}, not {str(path)!r}")
    check_replaceable(path, _is_plot)


def plot_results(results: Sequence[Result], path: str | PathLike[str]) -> None:
    from matplotlib.figure import Figure

    check_plot_path(path)
    last, scored = results[-1], [result for result in results if result.accuracy]
    heights = [max(4.5, 1.8 + 0.7 * len(results))] * bool(scored) + [3.5] * bool(last.against)
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    figure.suptitle(results[0].judge, parse_math=False)
    grid = figure.add_gridspec(
        len(heights), 2, width_ratios=(3, 2) if scored else None, height_ratios=heights
    )
    if scored:
        _accuracies(figure.add_subplot(grid[0, 0]), scored)
        _reliability(figure.add_subplot(grid[0, 1]), scored[-1])
    if last.against:
        costs = {
            "steps_per_pair": "Latent steps or generated tokens a pair",
            "seconds_per_pair": "Seconds a pair",
        }
        for column, (cost, title) in enumerate(costs.items()):
            _by_cost(axes := figure.add_subplot(grid[-1, column]), last, last.against, cost)
            axes.set_xlabel(title)
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
    save_plot(figure, path)


def save_plot(figure: Any, path: str | PathLike[str]) -> None:
    with replacing(path, _is_plot) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=110, metadata={"Creator": _MAKER})


def _accuracies(axes: "Axes", results: Sequence[Result]) -> None:
    series = [
        ("Mean of orders", "C0", "o", [result.accuracy for result in results]),
        ("Pooled", "C0", "D", [result.pooled for result in results]),
    ]
    if all(bare := [result.no_latents for result in results]):
        series.append(("Pooled, no latents", "C2", "D", bare))
    if rivals := [result.against for result in results if result.against]:
        name = rivals[0].judge.replace("$", r"\$")
        series.append((f"{name}, mean of orders", "C1", "o", [rival.accuracy for rival in rivals]))
        series.append((f"{name}, pooled", "C1", "D", [rival.pooled for rival in rivals]))
    series.append(("Pick the longer", "grey", "s", [result.longer for result in results]))
    for place, (label, colour, marker, estimates) in enumerate(series):
        if known := [
            (row + 0.7 * ((place + 0.5) / len(series) - 0.5), e) for row, e in enumerate(estimates) if e
        ]:
            rows, lows, means, highs = zip(
                *((y, 100 * e.low, 100 * e.mean, 100 * e.high) for y, e in known), strict=True
            )
            axes.hlines(rows, lows, highs, colors=colour)
            axes.plot(means, rows, marker, color=colour, label=label, clip_on=False)
    axes.set_yticks(range(len(results)), [result.benchmark for result in results])
    axes.set(xlim=(0, 100), ylim=(len(results) - 0.5, -0.5), xlabel="Accuracy, % (95% interval)")
    axes.grid(axis="x", alpha=0.3)


def _by_cost(axes: "Axes", result: Result, rival: Rival, cost: str) -> None:
    """Without labels, the other judge's verdicts stand for them."""
    ours, theirs = (result.pooled, rival.pooled) if result.pooled else (rival.agreement, Estimate(1, 1, 1))
    points = [(result.judge, ours, result.both_orders), (rival.judge, theirs, rival.both_orders)]
    for place, (name, score, behaviour) in enumerate(points):
        style: dict[str, Any] = {"color": f"C{place}", "label": name.replace("$", r"\$")}
        if score and (spent := getattr(behaviour, cost)) is not None:
            axes.vlines(spent, 100 * score.low, 100 * score.high, colors=style["color"])
            axes.plot(spent, 100 * score.mean, "D", clip_on=False, **style)
        elif score:  # Its cost is not known.
            axes.axhline(100 * score.mean, linestyle="--", **style)
    ratio = rival.steps_ratio if cost == "steps_per_pair" else rival.seconds_ratio
    spending = f", cost ratio {ratio:,.1f}" if ratio else ""
    axes.set_title(f"Agreement {percent_cell(rival.agreement).split()[0]}%{spending}", fontsize="medium")
    low, high = axes.get_ylim()
    axes.set_ylim(max(0, low - 2), min(101, high + 2))
    axes.set_xlim(0, axes.get_xlim()[1])
    axes.locator_params("x", nbins=5)
    axes.set_ylabel("Pooled accuracy, %" if result.pooled else "Agreement, %")
    axes.grid(alpha=0.3)


def _reliability(axes: "Axes", result: Result) -> None:
    axes.plot([0, 100], [0, 100], ":", color="grey")
    judges = [result.both_orders, *([result.against.both_orders] if result.against else [])]
    for place, behaviour in enumerate(judges):
        bins = behaviour.bins
        axes.scatter(
            [100 * each.confidence for each in bins],
            [100 * each.accuracy for each in bins],
            s=[10 + 400 * each.verdicts / result.pairs for each in bins],
            color=f"C{place}",
            alpha=0.7,
            clip_on=False,
        )
    least = min(50, *(100 * each.confidence for behaviour in judges for each in behaviour.bins))
    axes.set(
        xlim=(least, 100), ylim=(0, 100), xlabel="Confidence of the pooled verdict, %", ylabel="Right, %"
    )
    axes.set_title("Calibration (area: share of the pairs)", fontsize="medium")
    axes.grid(alpha=0.3)
