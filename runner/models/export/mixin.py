"""The methods of `Model` that write it to a file."""

import os
from pathlib import Path
from typing import Literal

import numpy as np

from lowlands.data.encoding.table_encoder import TableEncoder
from lowlands.models.export.inference import build_inference_graph
from lowlands.models.export.precision_check import PrecisionReport, measure_float32_error
from lowlands.models.predictive_distribution import check_has_uncertainty
from lowlands.models.serialization import serialize_model
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.networks.ensemble import Ensemble
from lowlands.utils.storage import write_file_atomically


def check_output_path(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raise `LowlandsError` if `path` exists and `overwrite` is false."""
    if not overwrite and os.path.lexists(os.path.expanduser(path)):
        raise LowlandsError(
            f"{path} exists; choose another name, or replace it with --overwrite (overwrite=True)"
        )


class ModelExportMixin:
    """The export methods of `Model`. Each writes its file atomically."""

    encoder: TableEncoder
    ensemble: Ensemble
    training_rows: np.ndarray | None

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a model file, which `load_model` reads in every later release.

        The file contains no training rows.

        Args:
            path: The output file.
            overwrite: Replace the file if it exists.

        Example:
            >>> model.save("concrete.lowlands")
        """
        check_output_path(path, overwrite)
        write_file_atomically(path, serialize_model(self.encoder, self.ensemble))

    def to_c(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> PrecisionReport:
        """Write one C99 file in float32, which needs only math.h and allocates no memory.

        `NAME.c` defines `NAME_predict`, and also `NAME_predict_std` if the model has prediction
        intervals. Its header comment lists the inputs and outputs.

        Args:
            path: The output file.
            overwrite: Replace the file if it exists.

        Returns:
            The export's largest difference from `predict`: `absolute`, and `relative` to the
            target's standard deviation. If `relative` exceeds 1e-4, a warning gives the cause.

        Example:
            >>> difference = model.to_c("concrete.c")
            >>> difference.relative < 1e-4
            True
        """
        from lowlands.models.export.c.source_file import generate_c_source

        check_output_path(path, overwrite)
        report = measure_float32_error(
            self.encoder, self.ensemble, self.training_rows, self.ensemble.has_uncertainty
        )
        write_file_atomically(
            path, generate_c_source(Path(path).stem, self.encoder, self.ensemble, report)
        )
        report.warn_if_large(path)
        return report

    def to_onnx(
        self,
        path: str | os.PathLike[str],
        *,
        precision: Literal["float64", "float32"] = "float64",
        with_std: bool = False,
        overwrite: bool = False,
    ) -> PrecisionReport | None:
        """Write an ONNX model that includes imputation, encoding and scaling.

        Args:
            path: The output file.
            precision: The floating-point type of the inputs, outputs and arithmetic.
            with_std: Add the output `deviation`, the standard deviation that `return_std` returns.
            overwrite: Replace the file if it exists.

        Returns:
            For float32, the largest difference from `predict`, as in `to_c`; otherwise None.

        Example:
            >>> difference = model.to_onnx("concrete.onnx", precision="float32", with_std=True)
        """
        from lowlands.models.export.onnx import generate_onnx_model

        if precision not in ("float64", "float32"):
            raise LowlandsError(f'precision should be "float64" or "float32"; got {precision!r}')
        if with_std:
            check_has_uncertainty(self.ensemble)
        check_output_path(path, overwrite)
        report = None
        if precision == "float32":
            report = measure_float32_error(
                self.encoder, self.ensemble, self.training_rows, with_std
            )
        dtype = np.dtype(precision).type
        float64_indices = report.float64_components if report else ()
        graph = build_inference_graph(self.encoder, self.ensemble, dtype, with_std, float64_indices)
        write_file_atomically(path, generate_onnx_model(self.encoder, graph))
        if report:
            report.warn_if_large(path)
        return report

    def to_numpy(
        self, path: str | os.PathLike[str], *, with_std: bool = False, overwrite: bool = False
    ) -> None:
        """Write a Python module with `predict` and `predict_proba` that needs only NumPy.

        Args:
            path: The output file.
            with_std: Include the variance model, so that the functions accept `return_std=True`.
            overwrite: Replace the file if it exists.

        Example:
            >>> model.to_numpy("concrete_model.py")
        """
        from lowlands.models.export.numpy_module import generate_numpy_module

        if with_std:
            check_has_uncertainty(self.ensemble)
        check_output_path(path, overwrite)
        graph = build_inference_graph(self.encoder, self.ensemble, np.float64, with_std)
        write_file_atomically(path, generate_numpy_module(self.encoder, graph))
