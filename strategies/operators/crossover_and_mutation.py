"""An individual's chromosomes, and gene-wise crossover and mutation.

A row of genes holds the weights, then a slope for each hidden unit, then a mask bit for each
connection. The last two are present only if the strategy enables them.
"""

import numpy as np

from lowlands.strategies.objectives.base import Objective

FLIP_PROBABILITY = 0.5  # that a mutation also flips a mask bit; the others change only weights


class Genome:
    """The layout of the chromosomes in a row of genes, and the conversion to and from weights."""

    def __init__(self, objective: Objective, slopes: bool = False, masks: bool = False) -> None:
        self.objective = objective
        self.size = objective.size
        layer_indices = objective.network.layout.layer_indices if objective.network else []
        hidden_layers = layer_indices[:-1] if slopes else []
        self._unit_indices = [unit for indices in hidden_layers for unit in indices]
        connections = [indices[:, :-1].ravel() for indices in layer_indices] if masks else []
        self._connection_indices = np.concatenate(connections) if connections else np.empty(0, int)
        # The remaining genes are mask bits.
        self.real_gene_count = self.size + len(self._unit_indices)
        self.length = self.real_gene_count + len(self._connection_indices)
        spans = (
            (0, self.size),
            (self.size, self.real_gene_count),
            (self.real_gene_count, self.length),
        )
        self.chromosomes = [(start, stop) for start, stop in spans if stop > start]

    def encode_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the genes of `weights` (k, size): slopes of 1, and mask bits 0 at zero weights."""
        slopes = np.ones((len(weights), len(self._unit_indices)))
        return np.hstack([weights, slopes, weights[:, self._connection_indices] != 0])

    def decode_genes(self, genes: np.ndarray) -> np.ndarray:
        """Return the weights (k, size) that are evaluated and stored for `genes`."""
        if self.length == self.size:
            return genes
        weights = genes[:, : self.size].copy()
        weights[:, self._connection_indices] *= genes[:, self.real_gene_count :]
        for offset, unit in enumerate(self._unit_indices):
            weights[:, unit] *= genes[:, self.size + offset, None]
        return weights

    def get_pinned_mask(self, genes: np.ndarray) -> np.ndarray | None:
        """Return the mask (..., size) of the weights that `genes` (..., length) fix at zero."""
        if not len(self._connection_indices):
            return None
        pinned = np.zeros((*genes.shape[:-1], self.size), bool)
        pinned[..., self._connection_indices] = genes[..., self.real_gene_count :] == 0
        return pinned

    def apply_one_point_crossover(
        self, rng: np.random.Generator, genes: np.ndarray, parent_indices: np.ndarray
    ) -> np.ndarray:
        """Return one child for each row of `parent_indices`.

        In every chromosome, each parent after the first supplies the genes from a random cut point
        k onwards, where 1 < k < length.
        """
        children = genes[parent_indices[:, 0]]
        columns = np.arange(self.length)
        for start, stop in self.chromosomes:
            shape = len(parent_indices), parent_indices.shape[1] - 1
            cut_points = start + (rng.integers(2, stop - start, shape) if stop - start > 2 else 1)
            cut_points = np.sort(np.broadcast_to(cut_points, shape), axis=1)
            for parents, cut_point in zip(parent_indices.T[1:], cut_points.T, strict=True):
                is_after_cut = columns[start:stop] >= cut_point[:, None]
                np.copyto(children[:, start:stop], genes[parents, start:stop], where=is_after_cut)
        return children

    def mutate_real_genes(
        self,
        rng: np.random.Generator,
        genes: np.ndarray,
        rows: np.ndarray,
        step: float,
        gene_count: int,
    ) -> None:
        """Add Gaussian noise to `gene_count` random real genes of each of `rows`, in place."""
        columns = rng.integers(self.real_gene_count, size=(len(rows), gene_count))
        noise = step * rng.standard_normal(columns.shape)
        objective = self.objective
        if objective.bounds is None and objective.get_step_scale(genes[0, : self.size]) is None:
            genes[rows[:, None], columns] += noise
        else:
            displacements = np.zeros((len(rows), self.size))
            np.put_along_axis(displacements, columns, noise, axis=1)
            genes[rows] = objective.nudge(genes[rows], displacements)

    def flip_mask_bits(self, rng: np.random.Generator, genes: np.ndarray, rows: np.ndarray) -> None:
        """Flip a random mask bit of each of `rows` with probability FLIP_PROBABILITY, in place."""
        if len(self._connection_indices):
            rows = rows[rng.random(len(rows)) < FLIP_PROBABILITY]
            columns = rng.integers(self.real_gene_count, self.length, size=len(rows))
            genes[rows, columns] = 1 - genes[rows, columns]
