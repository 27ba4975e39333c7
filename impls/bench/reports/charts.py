"""Render charts as SVG text."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..harness.results import Report
from .formatting import format_duration

type Curves = dict[str, list[tuple[float, float]]]

# The Okabe-Ito palette, which is distinguishable with every type of color blindness.
_BACKEND_COLORS = {"numba": "#D55E00", "jax": "#0072B2", "numpy": "#009E73", "python": "#CC79A7"}
_PEER_COLORS = {
    "onnxruntime": "#E69F00",
    "jax.nn": "#56B4E9",
    "torch": "#777777",
    "scipy": "#882255",
}
_OTHER_COLORS = ("#332288", "#999933", "#44AA99")
_MAX_TICK_COUNT = 12
_RC_PARAMS = {"svg.fonttype": "none", "svg.hashsalt": "softmax", "text.parse_math": False}


def render_speed_chart(report: Report) -> str:
    curves: Curves = defaultdict(list)
    for comparison in report.sizes:
        for entry in comparison.entries:
            if entry.median:
                bandwidth = comparison.bytes_moved / entry.median / 1e9
                curves[entry.name].append((comparison.size, bandwidth))
    title = "Softmax speed against size"
    return _render_log_log_chart(curves, title, "logits, in float32 rows of 1000", "GB/s")


def render_error_chart(report: Report) -> str:
    curves = {
        curve.name: list(zip(curve.spreads, curve.errors, strict=True)) for curve in report.accuracy
    }
    title, x_label = "Softmax error against spread", "standard deviation of float32 logits"
    return _render_log_log_chart(curves, title, x_label, "worst error in ULP")


def _render_log_log_chart(curves: Curves, title: str, x_label: str, y_label: str) -> str:
    def draw_curves(axes: Axes) -> dict[str, Artist]:
        axes.set(title=title, xlabel=x_label, ylabel=y_label, xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, position: f"{value:,.10g}"))
        # The legend has the order of the curves' right ends.
        return {
            name: axes.plot(*zip(*curves[name], strict=True), **_get_line_style(name))[0]
            for name in sorted(curves, key=lambda name: -curves[name][-1][1])
        }

    return _render_svg(draw_curves)


def render_history_chart(
    title: str,
    unit: str,
    series_by_name: Mapping[str, Sequence[float | None]],
    commits: Sequence[str],
    step_links: Mapping[str, Mapping[int, str]],
) -> str:
    """`step_links` maps each name to the commit indices to circle, and each index to its URL."""

    def draw_series(axes: Axes) -> dict[str, Artist]:
        axes.set(title=title, xlim=(-0.5, len(commits) - 0.5))
        if unit == "seconds":
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_duration(value)))
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            top = max(1, *(value or 0 for series in series_by_name.values() for value in series))
            axes.set(ylabel=unit, ylim=(-0.05 * top, 1.1 * top))
        ticks = range(0, len(commits), math.ceil(len(commits) / _MAX_TICK_COUNT))
        axes.set_xticks(ticks, [commits[i][:8] for i in ticks], rotation=45, ha="right")
        lines: dict[str, Artist] = {}
        for name, series in series_by_name.items():
            points = {index: value for index, value in enumerate(series) if value is not None}
            lines[name] = axes.plot([*points], [*points.values()], **_get_line_style(name))[0]
            for index, url in step_links[name].items():
                # The faint fill makes the whole circle clickable.
                axes.plot(index, points[index], "ko", url=url, ms=14, mfc="#00000010", zorder=3)
        return lines

    return _render_svg(draw_series)


def _render_svg(draw: Callable[[Axes], dict[str, Artist]]) -> str:
    """`draw` returns the legend's lines by label."""
    with matplotlib.rc_context(_RC_PARAMS):  # type: ignore[arg-type]
        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.add_subplot()
        axes.set_prop_cycle(color=_OTHER_COLORS)
        lines = draw(axes)
        axes.grid(color="#e4e4e4")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend([*lines.values()], [*lines], loc="outside right center", frameon=False)
        buffer = io.StringIO()
        no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(buffer, format="svg", metadata=no_metadata)
    svg = buffer.getvalue().replace(' target="_blank"', "")  # links stay within the page
    return svg[svg.index("<svg") :]


def _get_line_style(name: str) -> dict[str, Any]:
    if name == "copy":
        return {"color": "black", "linestyle": "--", "linewidth": 1}
    if name in _BACKEND_COLORS:
        return {"color": _BACKEND_COLORS[name], "marker": "o", "markersize": 4, "linewidth": 2.2}
    return {"color": _PEER_COLORS.get(name), "marker": ".", "linewidth": 1}
