"""Pictures of fields in one and two dimensions: a column for each, a row for each component."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure  # Not pyplot, which has global state and may open windows.
from numpy.typing import NDArray

Array = NDArray[Any]
MAX_COMPONENTS, MAX_FIELDS = 3, 6


def draw(
    points: Array, grid: Array | None, fields: Mapping[str, Array], labels: Iterable[str]
) -> bytes:
    shown = dict(list(fields.items())[:MAX_FIELDS])
    rows = min(MAX_COMPONENTS, max(values.shape[1] for values in shown.values()))
    figure = Figure(figsize=(4.2 * len(shown), 3.3 * rows))
    figure.subplots_adjust(0.06, 0.15 / rows, 0.96, 1 - 0.12 / rows, wspace=0.35, hspace=0.4)
    panels = figure.subplots(rows, len(shown), squeeze=False)
    for column, (name, values) in enumerate(shown.items()):
        for row, panel in enumerate(panels[:, column]):
            if row >= values.shape[1]:
                panel.remove()
                continue
            panel.set_title(name if values.shape[1] == 1 else f"{name}[{row}]", parse_math=False)
            for axis, label in zip((panel.xaxis, panel.yaxis), labels, strict=False):
                axis.set_label_text(label, parse_math=False)
            if points.shape[1] == 1:
                order = points[:, 0].argsort()
                panel.plot(points[order], values[order, row], "-" if len(points) > 50 else ".")
            else:
                _paint(panel, points, grid, values[:, row], _colours(name, shown, row))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=80)
    return buffer.getvalue()


def _colours(name: str, fields: Mapping[str, Array], component: int) -> dict[str, Any]:
    """Prediction and truth share a scale, and an error's is centred on 0."""
    alike = ("prediction", "truth", "target")
    group = [key for key in alike if key in fields] if name in alike else [name]
    values = np.concatenate([fields[key][:, component : component + 1].ravel() for key in group])
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return {}
    if name == "error":
        return {"cmap": "RdBu_r", "vmin": -abs(finite).max(), "vmax": abs(finite).max()}
    return {"vmin": finite.min(), "vmax": finite.max()}


def _paint(panel: Any, points: Array, grid: Array | None, values: Array, colours: Any) -> None:
    x, y = points.T
    if grid is None:
        size = min(30.0, 4e4 / len(points))
        image = panel.scatter(x, y, c=values, s=size, linewidths=0, **colours)
    else:
        image = panel.pcolormesh(x[grid[:, 0]], y[grid[0]], values[grid].T, **colours)
    panel.figure.colorbar(image, ax=panel)
