"""Export a model as one C99 file: the header comment, the constants and the functions."""

import json
import re
import unicodedata

import numpy as np

from lowlands.data.encoding.column_encoders import CategoricalEncoder, ColumnEncoder
from lowlands.data.encoding.table_encoder import TableEncoder
from lowlands.models.export.c.code_builder import CCodeBuilder, escape_c_comment
from lowlands.models.export.c.function_body import CFunctionWriter
from lowlands.models.export.inference import build_inference_graph
from lowlands.models.export.precision_check import TOLERANCE, PrecisionReport
from lowlands.strategies.networks.ensemble import Ensemble

PREAMBLE = """#include <math.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "NaN marks a missing input: compile without -ffast-math and -ffinite-math-only"
#endif
"""


def make_c_identifier(stem: str) -> str:
    """Convert the file name `stem` to a valid prefix of C identifiers."""
    letters = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    name = "_".join(re.findall(r"\w+", letters)).lstrip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def _quote_text(value: object) -> str:
    return json.dumps(str(value))


def _describe_column(column: ColumnEncoder) -> list[str]:
    if isinstance(column, CategoricalEncoder):
        labels = [
            f"    {index} = {_quote_text(label)}" for index, label in enumerate(column.labels)
        ]
        return [f"{_quote_text(column.name)}, the index of its label:", *labels]
    unit = f" in {_quote_text(column.unit)}" if column.unit else ""
    if not column.has_range:
        return [_quote_text(column.name)]
    return [f"{_quote_text(column.name)}{unit}, trained on {column.low:.10g} to {column.high:.10g}"]


def _format_array_entries(array_name: str, entries: list[list[str]]) -> list[str]:
    lines = []
    for index, (first_line, *other_lines) in enumerate(entries):
        lines += [f"{array_name}[{index}]  {first_line}", *other_lines]
    return lines


def _describe_interface(encoder: TableEncoder, has_uncertainty: bool) -> list[str]:
    lines = _format_array_entries("inputs", [_describe_column(column) for column in encoder.inputs])
    lines.append("NaN is a missing value.")
    if codes := {code for rule in encoder.get_input_rules() for code in rule.get("codes", [])}:
        lines.append(f"In numeric inputs, so is {' or '.join(map(str, sorted(codes)))}.")
    if any(isinstance(column, CategoricalEncoder) for column in encoder.inputs):
        lines.append("An index that is not listed is treated as a label unseen in training.")
    outputs = [_describe_column(column) for column in encoder.targets]
    if classes := encoder.classes:
        name = _quote_text(classes.name)
        outputs = [
            [f"the probability that {name} is {_quote_text(label)}"] for label in classes.labels
        ]
    lines += ["", *_format_array_entries("outputs", outputs)]
    if has_uncertainty:
        lines.append("deviations[i] is the predictive standard deviation of outputs[i].")
    return lines


def _describe_accuracy(report: PrecisionReport) -> list[str]:
    lines = ["In NumPy, the same arithmetic", *str(report).replace("; ", ";\n").split("\n")]
    lines[-1] += "."
    if report.cause:
        lines += [f"WARNING: that is over {TOLERANCE:g}, because", f"{report.cause}."]
    if report.float64_components:
        lines.append(
            "Those components use double, which must have 64 bits; all other code uses float."
        )
    return lines


@np.errstate(all="ignore")  # the precision report reveals a weight that overflows float32
def generate_c_source(
    stem: str, encoder: TableEncoder, ensemble: Ensemble, report: PrecisionReport
) -> bytes:
    """Return the C source of the file `stem`.c.

    User-supplied column names and labels appear only in its header comment.
    """
    name = make_c_identifier(stem)
    graph = build_inference_graph(
        encoder, ensemble, np.float32, ensemble.has_uncertainty, report.float64_components
    )
    builder = CCodeBuilder()
    writer = CFunctionWriter(builder, graph.roots)
    writer.store_node(graph.outputs, "outputs")
    cost_text = f"{builder.multiplication_count:,} per call"
    predict_signature = f"void {name}_predict(const float *inputs, float *outputs)"
    signatures = [predict_signature]
    functions = [f"{predict_signature}\n{builder.format_body()}"]
    if graph.stds:
        builder.add_comment("Predictive standard deviations.")
        builder.add_statements("if (!deviations) return;")
        writer.store_node(graph.stds, "deviations")
        cost_text += f", or {builder.multiplication_count:,} with standard deviations"
        std_signature = (
            f"void {name}_predict_std(const float *inputs, float *outputs, float *deviations)"
        )
        signatures.append(std_signature)
        functions = [
            f"{std_signature}\n{builder.format_body()}",
            f"{predict_signature}\n{{\n    {name}_predict_std(inputs, outputs, 0);\n}}\n",
        ]
    network_count = ensemble.network_count
    prototypes = [f"{signature};" for signature in signatures]
    lines = [
        f"A model of {network_count:,} network(s), written by Lowlands. C99; link with -lm.",
        "",
        *prototypes,
        "",
        *_describe_interface(encoder, ensemble.has_uncertainty),
        "",
        f"Constants: {builder.constant_bytes:,} bytes of arrays, besides the code.",
        f"Stack: {builder.stack_bytes:,} bytes of arrays, besides scalars and the calls to math.h.",
        f"Multiplications and divisions: {cost_text}, outside math.h.",
        "It allocates nothing and keeps no state.",
        "",
        *_describe_accuracy(report),
    ]
    comment = "".join(f" * {escape_c_comment(line)}".rstrip() + "\n" for line in lines)
    sections = [
        f"/*\n{comment} */\n",
        PREAMBLE,
        "\n".join(prototypes) + "\n",
        builder.format_constants(),
    ]
    return "\n".join([*sections, *functions]).encode("ascii")
