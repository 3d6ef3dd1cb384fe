"""Draws panels side by side, as SVG to put in a page."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hotstage.tools.report.document import Plot

TARGET_LINE: dict[str, Any] = {"color": "#cf222e", "linestyle": "--", "linewidth": 1.2}


def draw(*panels: Callable[[Axes], None]) -> Plot:
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams["svg.fonttype"] = "none"
        matplotlib.rcParams["text.parse_math"] = False  # A name with dollar signs is no formula.
        figure = Figure(figsize=(11, 3.9), layout="constrained")
        for panel, axes in zip(
            panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True
        ):
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_axisbelow(True)
            axes.grid(color="#eaeef2")
            panel(axes)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    document = svg.getvalue()
    return Plot(document[document.index("<svg") :])
