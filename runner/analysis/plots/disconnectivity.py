"""The disconnectivity graph (Becker and Karplus, 1997): the tree of levels at which minima join."""

import math
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection

from lowlands.analysis.landscape import barriers
from lowlands.analysis.plots.style import (
    PALETTE,
    Figure,
    create_empty_figure,
    create_figure,
    set_data_unit_ticks,
    set_log_scale,
)
from lowlands.analysis.result_reader import ResultReader
from lowlands.strategies.saddles import graph

MAX_LABELLED_LEAVES = 50  # with more leaves, only the lowest is labelled
MAX_UNROTATED_LABELS = 20
# The loss axis is logarithmic if the median minimum is below both this fraction of the highest
# level and this multiple of the lowest minimum.
LOG_SCALE_MEDIAN_FRACTION = 0.15
LOG_SCALE_MEDIAN_RATIO = 100
TOP_MARGIN_FRACTION = 0.08  # of the axis height, above the highest saddle
CONNECTED_COLOUR = PALETTE[0]
DISCONNECTED_COLOUR = PALETTE[1]


def plot_disconnectivity_graph(
    reader: ResultReader, problem: str | None, minima_count: int | None
) -> Figure:
    """Plot the lowest `minima_count` minima, or those selected for `connect` if it is None."""
    if not barriers.is_connected(reader, problem):
        return create_empty_figure("No saddles are known; results.connect() finds them.")
    name = reader.resolve_problem_name(problem)
    if minima_count is None:
        ids = barriers.get_selected_minima(reader, name)
    else:
        ids = reader.minima.minimum[reader.minima.problem == name].head(minima_count).tolist()
    edges = barriers.get_saddle_edges(reader, name)
    losses = dict(zip(ids, reader.minima.loss[ids].tolist(), strict=True))
    merges = list(graph.iter_merge_events(edges, {k: k for k in ids}))

    # Attach branches on alternating sides, so that a funnel's lowest minimum is in the middle.
    leaves_by_root = {k: [k] for k in ids}
    for merge in merges:
        lower_leaves = leaves_by_root[merge.lower]
        higher_leaves = leaves_by_root.pop(merge.higher)
        is_left = lower_leaves.index(merge.lower) < len(lower_leaves) // 2
        leaves_by_root[merge.lower] = (
            higher_leaves + lower_leaves if is_left else lower_leaves + higher_leaves
        )
    x_positions = {
        k: x for x, k in enumerate(k for leaves in leaves_by_root.values() for k in leaves)
    }
    leaf_colours = {
        k: CONNECTED_COLOUR if root == ids[0] else DISCONNECTED_COLOUR
        for root, leaves in leaves_by_root.items()
        for k in leaves
    }

    lowest = losses[ids[0]]
    highest = max([*losses.values(), *(merge.edge.loss for merge in merges)])
    legend = {"connected to the lowest": CONNECTED_COLOUR, "not yet connected": DISCONNECTED_COLOUR}
    figure, (panel,) = create_figure("minima", "loss", legend if len(leaves_by_root) > 1 else None)
    set_data_unit_ticks(panel)
    median_loss = float(np.median(list(losses.values())))
    if median_loss < min(LOG_SCALE_MEDIAN_FRACTION * highest, LOG_SCALE_MEDIAN_RATIO * lowest):
        set_log_scale(panel, "y", lowest, highest)
    scale = panel.yaxis.get_transform()
    low, high = scale.transform([lowest, highest])
    padding = TOP_MARGIN_FRACTION * (high - low or abs(low) or 1.0)
    bottom, top = scale.inverted().transform(np.array([low - 1.3 * padding, high + padding]))

    lines = []
    for merge in merges:
        x = x_positions[merge.higher]
        level = merge.edge.loss
        lines.append([(x, losses[merge.higher]), (x, level), (x_positions[merge.lower], level)])
    top_levels = dict.fromkeys(leaves_by_root, -math.inf) | {
        merge.lower: merge.edge.loss for merge in merges
    }
    roots = [(x_positions[k], losses[k], max(top_levels[k], losses[k])) for k in leaves_by_root]
    lines += [[(x, loss), (x, end)] for x, loss, end in roots]
    segment_minima = [*(merge.higher for merge in merges), *leaves_by_root]
    line_width = min(1.2, 120 / len(ids))
    panel.add_collection(
        LineCollection(
            lines, colors=[leaf_colours[k] for k in segment_minima], linewidths=line_width
        )
    )
    root_extensions = [[(x, end), (x, top)] for x, _, end in roots]
    dotted_style: dict[str, Any] = {"linewidths": line_width, "linestyles": ":"}
    panel.add_collection(
        LineCollection(
            root_extensions, colors=[leaf_colours[k] for k in leaves_by_root], **dotted_style
        )
    )
    xs = [x_positions[k] for k in ids]
    panel.scatter(
        xs, list(losses.values()), 8 * line_width**2, [leaf_colours[k] for k in ids], zorder=3
    )
    label_style: dict[str, Any] = {"fontsize": 8, "ha": "center", "va": "top"}
    if MAX_UNROTATED_LABELS < len(ids) <= MAX_LABELLED_LEAVES:
        label_style |= {"fontsize": 5.5, "rotation": 90}
    for k in ids if len(ids) <= MAX_LABELLED_LEAVES else ids[:1]:
        panel.annotate(
            str(k), (x_positions[k], losses[k]), (0, -3), textcoords="offset points", **label_style
        )
    margin = 0.5 + 0.02 * len(ids)
    panel.set(xlim=(-margin, len(ids) - 1 + margin), ylim=(bottom, top), xticks=[])
    panel.spines["bottom"].set_visible(False)
    return figure
