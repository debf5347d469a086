"""Draws the plan and its run as `report.html`, in one file with no scripts and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape

from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import Forecast, Memory, predicted_spans
from mpipe.planner.cost.simulate import Span
from mpipe.planner.plan import Plan
from mpipe.report.metrics import Curves
from mpipe.report.plan_table import describe_plan
from mpipe.utils.sizes import format_bytes

_WIDTH, _LEFT, _RIGHT, _ROW, _BAR = 960, 190, 800, 30, 22
_PLOT = _RIGHT - _LEFT
_MOST_SPANS, _MOST_POINTS = 400, 600
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_BLUE, _SKY, _GREEN, _ORANGE, _RED, _GREY = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#999"
_PURPLE = "#cc79a7"
_RESIDENCIES = {"resident": _BLUE, "optimizer": _GREEN, "streamed": _ORANGE}
_RESIDENCIES |= {"disk_optimizer": _SKY, "streamed_disk_optimizer": _PURPLE, "disk": _GREY}
_UNITS_LEGEND = {"resident": _BLUE, "optimizer state on the host": _GREEN, "streamed from the host": _ORANGE}
_DISK_LEGEND = {"optimizer state on the disk": _SKY, "that, and streamed": _PURPLE, "streamed from the disk": _GREY}
_KINDS = dict(zip(Memory._fields, (_BLUE, _SKY, _GREEN, _ORANGE, _GREY)))
_PASSES = {"forward": _SKY, "backward": _BLUE, "weights": _GREEN}
_CURVES = {"training": _BLUE, "validation": _RED}
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin: 1.4em 0 .3em } p { margin: .3em 0 }
svg { width: 100%; font-size: 13px } text { fill: currentColor } pre { overflow-x: auto; font-size: 12px }
i { display: inline-block; width: .8em; height: .8em; margin-right: .3em } span { margin-right: 1.2em; font-size: 13px }
"""


def render(
    title: str, forecast: Forecast, curves: Curves | None = None, measured: Sequence[Sequence[Span]] = ()
) -> str:
    """Returns the page. `measured` has one real update's passes, by rank."""
    plan, costs = forecast.plan, forecast.costs
    names = [f"{rank}: {device.label}" for rank, device in enumerate(costs.profile.devices)]
    *_, prediction = (text := describe_plan(forecast)).splitlines()
    summary = [text.partition("\n")[0], prediction]
    if latest := curves.latest if curves else {}:
        seconds, tokens = latest["seconds"], latest.get("all_tokens", latest["tokens"])
        rate = f"{tokens / seconds:,.0f} {costs.model.counted}/s"
        summary.append(f"Measured in update {latest['update']}: {rate}, {seconds:.3g} s.")
    parts = [
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>",
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
        *(f"<p>{escape(line)}</p>" for line in summary),
        _section(
            "Units",
            _UNITS_LEGEND | (_DISK_LEGEND if plan.uses_disk else {}) | {"recomputed": _RED},
            _units(plan, costs, names),
        ),
        _section("Memory", _KINDS | {"measured peak": _RED}, _memory(forecast, names, latest.get("peak_bytes"))),
        _section("One update", _PASSES, _timeline(predicted_spans(plan, costs), measured, forecast, names)),
        _section("Loss", _CURVES, _losses(curves)) if curves and curves.training else "",
        f"<h2>The plan</h2><pre>{escape(text)}</pre></html>\n",
    ]
    return "\n".join(parts)


def _units(plan: Plan, costs: Costs, names: Sequence[str]) -> str:
    order = {unit: index for index, unit in enumerate(costs.model.units)}
    step, shapes = _PLOT / len(order), list[str]()
    for _, stage, shard in plan.placements():
        for unit in stage.units:
            x, where, width = _LEFT + step * order[unit], stage.residency(shard).of(unit), step * 0.88
            shapes.append(_box(x, shard.rank * _ROW, width, _RESIDENCIES[where], f"{unit}: {where}"))
            if stage.recomputes(costs.model.units[unit]):
                label = f"{unit}: recomputed{', its input on the host' if unit in stage.offloaded_inputs else ''}"
                shapes.append(_box(x, shard.rank * _ROW + _BAR - 6, width, _RED, label, height=6))
    for rank, name in enumerate(names):
        own = [unit for _, stage, shard in plan.placements() if shard.rank == rank for unit in stage.units]
        shapes += _labels(rank, name, f"{len(own)} of {len(order)} units" if own else "left out")
    return _picture(len(names) * _ROW, shapes)


def _memory(forecast: Forecast, names: Sequence[str], peaks: Sequence[int | None] | None) -> str:
    scale = _PLOT / max(max(each.budget_bytes, each.peak_bytes, 1) for each in forecast.ranks)
    shapes = []
    for rank, (name, each) in enumerate(zip(names, forecast.ranks)):
        x, y = float(_LEFT), rank * _ROW
        shapes.append(_box(x, y, each.budget_bytes * scale, "#8883", f"budget: {format_bytes(each.budget_bytes)}"))
        for kind, size in each.memory._asdict().items():
            shapes.append(_box(x, y, size * scale, _KINDS[kind], f"{kind}: {format_bytes(size)}"))
            x += size * scale
        if peaks and (peak := peaks[rank]):
            shapes.append(_box(_LEFT + peak * scale - 1.5, y, 3, _RED, f"measured peak: {format_bytes(peak)}"))
        shapes += _labels(rank, name, f"{format_bytes(each.peak_bytes)} of {format_bytes(each.budget_bytes)}")
    return _picture(len(names) * _ROW, shapes)


def _timeline(
    predicted: Sequence[Sequence[Span]], measured: Sequence[Sequence[Span]], forecast: Forecast, names: Sequence[str]
) -> str:
    rows = [
        (name, source, by_rank[rank])
        for rank, name in enumerate(names)
        for source, by_rank in (("predicted", predicted), ("measured", measured))
        if by_rank and by_rank[rank]
    ]
    end = max([forecast.seconds_per_update, *(spans[-1].stop for _, _, spans in rows)])
    end = min([end, *(spans[_MOST_SPANS].start for _, _, spans in rows if len(spans) > _MOST_SPANS)])
    scale, shapes = _PLOT / end, list[str]()
    for row, (name, source, spans) in enumerate(rows):
        for span in (span for span in spans if span.start < end):
            kind, seconds = span.op.name.lower(), span.stop - span.start
            width, tip = (min(span.stop, end) - span.start) * scale, f"{kind} {span.group + 1}: {1000 * seconds:.3g} ms"
            shapes.append(_box(_LEFT + span.start * scale, row * _ROW, width, _PASSES[kind], tip))
        shapes += _labels(row, name, source)
    for tick in range(5):
        shapes.append(_text(_LEFT + _PLOT * tick / 4, len(rows) * _ROW + 10, f"{end * tick / 4:.3g} s", "middle"))
    return _picture(len(rows) * _ROW + 16, shapes)


def _losses(curves: Curves) -> str:
    height, group = 220, -(-len(curves.training) // _MOST_POINTS)
    runs = (curves.training[start : start + group] for start in range(0, len(curves.training), group))
    training = [(run[-1][0], sum(loss for _, loss in run) / len(run)) for run in runs]
    (_, last), (low, high) = ((min(axis), max(axis)) for axis in zip(*training, *curves.validation))

    def place(update: float, loss: float) -> tuple[float, float]:
        return _LEFT + _PLOT * update / last, 10 + (height - 40) * (high - loss) / (high - low or 1)

    points = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in training)
    shapes = [f'<polyline points="{points}" fill="none" stroke="{_BLUE}" stroke-width="1.5"/>']
    for update, loss in curves.validation[:: -(-len(curves.validation) // _MOST_POINTS) or 1]:
        x, y = place(update, loss)
        tip = f"<title>{update}: {loss:.4f}</title>"
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{_RED}">{tip}</circle>')
    for loss in {low, (low + high) / 2, high}:
        y = place(0, loss)[1]
        shapes += [_box(_LEFT, y, _PLOT, "#8884", "", height=1), _text(_LEFT - 10, y + 4, f"{loss:.3f}", "end")]
    for update in {0, last // 2, last}:
        shapes.append(_text(place(update, low)[0], height - 8, f"update {update:,}", "middle"))
    return _picture(height, shapes)


def _section(heading: str, legend: dict[str, str], picture: str) -> str:
    keys = "".join(f'<span><i style="background:{colour}"></i>{name}</span>' for name, colour in legend.items())
    return f"<h2>{heading}</h2><p>{keys}</p>{picture}"


def _picture(height: int, shapes: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img">{"".join(shapes)}</svg>'


def _box(x: float, y: float, width: float, colour: str, tip: str, height: float = _BAR) -> str:
    place = f'x="{x:.2f}" y="{y:.1f}" width="{width:.2f}" height="{height}"'
    return f'<rect {place} fill="{colour}"><title>{escape(tip)}</title></rect>'


def _labels(row: int, before: str, after: str) -> list[str]:
    return [_text(_LEFT - 10, row * _ROW + 16, before[:26], "end"), _text(_RIGHT + 10, row * _ROW + 16, after, "start")]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
