"""Operators on whole hidden units: reinitialisation, and pooled and aligned crossover.

They work on any objective that has a network, with a data-free fallback if it has no training rows.
"""

from collections.abc import Sequence

import numpy as np

from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.operators.context_protocol import OperatorContext
from lowlands.strategies.operators.layer_editor import LayerEditor, sample_hidden_layer

REMOVAL_RANK_EXPONENT = 2  # of the uniform sample that selects a rank; favours low saliency
RANDOM_OUTGOING_SCALE = 0.1  # of random initialisation, so a data-free unit perturbs the fit little


def get_layout(context: OperatorContext) -> Layout:
    """Return the layout of the objective's network."""
    assert context.objective.network
    return context.objective.network.layout


def reseed_units(
    context: OperatorContext, weights: np.ndarray, unit_count: int, candidate_count: int
) -> np.ndarray:
    """Replace `unit_count` hidden units, each by the best of `candidate_count` new ones.

    Units of low saliency are replaced more often.
    """
    if context.objective.rows is None:
        return _reseed_random_units(context, weights, unit_count)
    editor = LayerEditor(context, weights)
    templates = editor.incoming
    unit_count = min(unit_count, len(templates))
    editor.remove_units(unit_count, rank_exponent=REMOVAL_RANK_EXPONENT)
    for added_count in range(1, unit_count + 1):
        deltas = editor.compute_deltas()
        candidates = editor.sample_candidates(deltas, templates, candidate_count)
        editor.add_best_candidate(candidates, deltas)
        if editor.loss.is_sum_of_squares or added_count == unit_count:  # other refits cost far more
            editor.refit_output_layer()
    return editor.finalize_weights()


def remove_and_split_unit(context: OperatorContext, weights: np.ndarray) -> np.ndarray:
    """Remove a hidden unit, favouring low saliency, and split another into two similar ones."""
    if context.objective.rows is None:
        return _reseed_random_units(context, weights, 1)
    editor = LayerEditor(context, weights)
    if len(editor.incoming) > 1:
        editor.remove_units(1, rank_exponent=REMOVAL_RANK_EXPONENT)
        editor.split_unit(int(context.rng.integers(len(editor.incoming))))
    return editor.finalize_weights()


def _reseed_random_units(
    context: OperatorContext, weights: np.ndarray, unit_count: int
) -> np.ndarray:
    """Reinitialise `unit_count` random units of one layer, without using the training rows."""
    layout = get_layout(context)
    depth = sample_hidden_layer(context.rng, layout)
    units = context.rng.permutation(layout.hidden[depth])[:unit_count]
    (random_weights,) = context.objective.draw(context.rng, 1)
    incoming = layout.layer_indices[depth][units]
    outgoing = layout.layer_indices[depth + 1][:, units]
    weights = weights.copy()
    weights[incoming] = random_weights[incoming]
    weights[outgoing] = RANDOM_OUTGOING_SCALE * random_weights[outgoing]
    return weights


def apply_pooled_crossover(context: OperatorContext, parents: Sequence[np.ndarray]) -> np.ndarray:
    """Pool one layer's units from all `parents`, and prune the pool to the original width.

    Below the last hidden layer, no refit can evaluate another parent's unit. There, the first
    parent's least salient units are replaced by the pooled units that best match its deltas.
    """
    if context.objective.rows is None:
        return apply_aligned_crossover(context, parents)
    editor = LayerEditor(context, parents[0])
    aligned = [context.geometry.align_weights(parents[0], parent) for parent in parents[1:]]
    layer_indices = editor.layout.layer_indices[editor.depth]
    pooled_units = np.vstack([parent[layer_indices] for parent in aligned])
    if editor.is_last:
        editor.add_units(pooled_units, np.zeros((editor.layout.widths[-1], len(pooled_units))))
        editor.refit_output_layer()
        editor.remove_units(len(pooled_units))
        editor.refit_output_layer()
        return editor.finalize_weights()
    unit_count = int(context.rng.integers(1, max(len(editor.incoming) // 2, 1) + 1))
    editor.remove_units(unit_count)
    for _ in range(unit_count):
        editor.add_best_candidate(pooled_units, editor.compute_deltas())
    return editor.finalize_weights()


def apply_aligned_crossover(context: OperatorContext, parents: Sequence[np.ndarray]) -> np.ndarray:
    """Align `parents`, then take each hidden unit and its outgoing weights from a random one."""
    parent_indices = np.arange(len(parents))[None]
    return apply_aligned_crossover_batch(context, np.array(parents), parent_indices)[0]


def apply_aligned_crossover_batch(
    context: OperatorContext, weights: np.ndarray, parent_indices: np.ndarray
) -> np.ndarray:
    """Return an aligned crossover for each row of `parent_indices`, which index `weights`.

    Each hidden unit, with its outgoing weights, comes from a random parent. A pair of parents is
    aligned only once, however many children it has.
    """
    layout = get_layout(context)
    child_count, family_size = parent_indices.shape
    first_parents, other_parents = parent_indices[:, :1], parent_indices[:, 1:]
    pairs = np.stack(np.broadcast_arrays(first_parents, other_parents), -1).reshape(-1, 2)
    distinct_pairs, pair_indices = np.unique(pairs, axis=0, return_inverse=True)
    aligned = [context.geometry.align_weights(weights[a], weights[b]) for a, b in distinct_pairs]
    sources = np.vstack([weights, *aligned])
    aligned_rows = len(weights) + pair_indices.reshape(child_count, family_size - 1)
    source_rows = np.hstack([first_parents, aligned_rows])
    donors = np.zeros((child_count, layout.size), int)
    for depth, width in enumerate(layout.hidden):
        choices = context.rng.integers(family_size, size=(child_count, width))
        donors[:, layout.layer_indices[depth]] = choices[:, :, None]
        donors[:, layout.layer_indices[depth + 1][:, :-1]] = choices[:, None, :]
    return sources[np.take_along_axis(source_rows, donors, 1), np.arange(layout.size)]
