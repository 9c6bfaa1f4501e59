"""A quadratic model of a loss around a point, built from fits along several directions."""

import math
from dataclasses import dataclass

import numpy as np

from lowlands.strategies.numdiff.finite_differences import (
    INITIAL_STEP,
    DirectionalQuadraticFit,
    FiniteDifferencePoint,
)

# For a Hessian scaled to a unit diagonal, an eigenvalue above this exceeds the finite-difference
# error. Smaller ones are estimated again along their eigenvectors.
MIN_RESOLVED_EIGENVALUE = 0.02


@dataclass
class QuadraticModel:
    """Fits along `directions`, and the Hessian in their steps, whose diagonal is 2 `curvatures`."""

    directions: np.ndarray  # (k, size)
    fits: list[DirectionalQuadraticFit]
    correlation: np.ndarray | None  # (k, k) with a unit diagonal; None if not estimated

    @property
    def displacements(self) -> np.ndarray:
        """The displacements (k, size) of one step along each direction."""
        return self.directions * np.array([[fit.step] for fit in self.fits])

    @property
    def is_rotated(self) -> bool:
        """Whether `directions` are eigenvectors instead of coordinate axes."""
        return bool(np.count_nonzero(self.directions) > len(self.directions))

    @property
    def curvatures(self) -> np.ndarray:
        """The quadratic term (k,) of each fit at one step."""
        return np.array([fit.curvature for fit in self.fits])

    @property
    def conjugate_directions(self) -> np.ndarray:
        """Mutually conjugate displacements (k, size), each of which increases the loss by 1."""
        assert self.correlation is not None
        eigenvalues, eigenvectors = np.linalg.eigh(self.correlation)
        return (eigenvectors / np.sqrt(eigenvalues)).T @ (
            self.displacements / np.sqrt(self.curvatures)[:, None]
        )

    def compute_newton_step(self) -> tuple[np.ndarray, float]:
        """Return the displacement to the model's minimum, and the predicted loss decrease."""
        assert self.correlation is not None
        sqrt_curvatures = np.sqrt(self.curvatures)
        slopes = np.array([fit.slope for fit in self.fits]) / sqrt_curvatures
        solution = np.linalg.solve(self.correlation, slopes)
        return -(solution / sqrt_curvatures / 2) @ self.displacements, float(slopes @ solution) / 4

    def rotate(
        self, point: FiniteDifferencePoint, eigenvalues: np.ndarray, eigenvectors: np.ndarray
    ) -> "QuadraticModel":
        """Refit along `eigenvectors`, lowest curvature first, up to the first non-smooth fit."""
        scales = np.sqrt(self.curvatures.min() / self.curvatures)
        displacements = eigenvectors.T @ (self.displacements * scales[:, None])
        lengths = np.abs(displacements / point.step_scale).max(1)
        directions = displacements / lengths[:, None]
        fits: list[DirectionalQuadraticFit] = []
        for direction, length, eigenvalue in zip(directions, lengths, eigenvalues, strict=True):
            step = min(length / math.sqrt(max(abs(eigenvalue), 1e-8)), max(length, INITIAL_STEP))
            # A curved valley appears positive definite at a small enough scale.
            fits.append(point.find_best_fit(direction, step, min_step=length / 10))
            if not fits[-1].is_smooth:
                break
        return QuadraticModel(directions[: len(fits)], fits, None)
