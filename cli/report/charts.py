"""The charts of a page, through matplotlib. No label is read as mathematics."""

import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from .tables import plain

COLOURS = ("#2a6fbb", "#e08a1e", "#2f9e6e", "#c8483f", "#8662b8", "#8a6d4b", "#d26fae", "#5aa9c9")
STAGES = {"encode": COLOURS[2], "denoise": COLOURS[0], "decode": COLOURS[1], "write": "#9aa3ad", "other": "#3d4650"}
WIDTH = 10.0  # inches
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10.5,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "svg.hashsalt": "h3gen",  # equal figures give equal files
}

Bars = Mapping[str, Mapping[str, float]]  # seconds, by row and then by stage


def stage_seconds(results: dict[str, Any]) -> Bars:
    """From what `h3gen profile --json` writes. Loading and compiling are paid once, so they are left out."""
    return {
        row["name"]: {stage: row["stages"][stage]["seconds"] for stage in STAGES if stage in row["stages"]}
        for row in results["rows"]
        if "stages" in row
    }


def stage_bars(groups: Sequence[Bars], kind: str = "svg", title: str = "") -> bytes:
    """Each bar's speed-up is over the first of its group."""
    with _chart(0.9 + 0.3 * bool(title) + 0.36 * (sum(map(len, groups)) + 0.5 * len(groups)), kind) as (axes, file):
        ticks, place, keys = {}, 0.0, {}
        longest = max(sum(stages.values()) for group in groups for stages in group.values())
        for group in groups:
            first = sum(next(iter(group.values())).values())
            for name, stages in group.items():
                ends = list(itertools.accumulate(stages.values()))
                for (stage, seconds), end in zip(stages.items(), ends, strict=True):
                    keys[stage] = axes.barh(place, seconds, 0.7, end - seconds, color=STAGES[stage])
                    if 0.06 * longest < seconds < 0.99 * ends[-1]:
                        axes.text(end - seconds / 2, place, _seconds(seconds), color="white", ha="center", va="center")
                label = f"{_seconds(ends[-1])} s, {first / ends[-1]:.2f}x"
                axes.annotate(label, (ends[-1], place), (6, 0), textcoords="offset points", va="center")
                ticks[place] = _label(name)
                place += 1
            place += 0.5
        axes.set_yticks(list(ticks), list(ticks.values()))
        axes.set(xlim=(0, 1.2 * longest), ylim=(place - 0.9, -0.6), xlabel="seconds")
        axes.tick_params("y", length=0)
        axes.grid(axis="x")
        stages_drawn = [stage for stage in STAGES if stage in keys]
        axes.legend([keys[x] for x in stages_drawn], stages_drawn, loc="lower right", bbox_to_anchor=(1, 1), ncols=5)
        if title:
            axes.figure.suptitle(plain(title), x=0.01, ha="left", fontweight="bold", fontsize=11.5)
    return file.getvalue()


def speed_against_quality(points: Mapping[str, tuple[float, float]], speed: str, quality: str) -> bytes:
    with _chart(3.4) as (axes, file):
        markers = itertools.cycle("osD^v")
        dots = [axes.plot(*point, next(markers), markersize=9)[0] for point in points.values()]
        axes.set(xlabel=speed, ylabel=quality)
        axes.margins(y=0.15)
        axes.set_xlim(0, 1.15 * max(x for x, _ in points.values()))
        _finish(axes, dots, list(points))
    return file.getvalue()


def by_frame(curves: Mapping[str, Sequence[float]], quality: str) -> bytes:
    """A dot marks each curve's lowest point."""
    with _chart(3.0) as (axes, file):
        lines = [axes.plot(y, marker="o", markevery=[y.index(min(y))], markersize=5)[0] for y in curves.values()]
        axes.set(xlabel="frame", ylabel=quality)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _finish(axes, lines, list(curves))
    return file.getvalue()


def by_block(curves: Mapping[str, Mapping[int, float]], measure: str) -> bytes:
    with _chart(3.0) as (axes, file):
        lines = [axes.plot(list(y), list(y.values()), marker=".")[0] for y in curves.values()]
        axes.set(xlabel="block", ylabel=measure, ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _finish(axes, lines, list(curves))
    return file.getvalue()


def _finish(axes: Axes, marks: Sequence[Any], names: Sequence[str]) -> None:
    axes.grid()
    axes.legend(marks, map(_label, names), loc="upper left", bbox_to_anchor=(1.01, 1), ncols=1 + len(names) // 13)


def _seconds(seconds: float) -> str:
    return f"{seconds:.{2 if seconds < 10 else 1}f}"


def _label(name: str) -> str:
    return plain(name if len(name) <= 48 else f"{name[:45]}...")


@contextmanager
def _chart(height: float, kind: str = "svg") -> Iterator[tuple[Axes, io.BytesIO]]:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure((WIDTH, height), layout="constrained"), io.BytesIO()
        yield figure.subplots(), file
        figure.savefig(file, format=kind, dpi=120, metadata={"Date": None})
