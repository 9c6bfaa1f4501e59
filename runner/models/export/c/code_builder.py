"""Build a C function's statements and constants, and count its operations and memory."""

import contextlib
import re
import textwrap
from collections.abc import Iterator

import numpy as np

INDENT = "    "
LINE_WIDTH = 100
C_TYPES: dict[type, str] = {
    np.float32: "float",
    np.float64: "double",
    np.bool_: "int",
    np.uint8: "unsigned char",
    np.uint16: "unsigned short",
    np.uint32: "unsigned",
}


def format_literal(value: np.generic) -> str:
    """Return the shortest C literal that reproduces the bits of `value`."""
    if np.isnan(value):
        return "NAN"
    if np.isinf(value):
        return "INFINITY" if float(value) > 0 else "-INFINITY"
    return f"{value!s}f" if isinstance(value, np.float32) else str(value)


def escape_c_comment(text: str) -> str:
    """Escape `text` so that it cannot end a C comment.

    The result is printable ASCII, with JSON escapes for all other characters.
    """

    def escape_match(match: re.Match[str]) -> str:
        digits = match[0].encode("utf-16-be", "surrogatepass").hex()
        return "".join(f"\\u{code_unit}" for code_unit in textwrap.wrap(digits, 4))

    return re.sub(r"[^ -~]|(?<=\*)/|/(?=\*)|(?<=\?)\?", escape_match, text)


def _format_initializer(values: np.ndarray, indent: str) -> str:
    inner_indent = indent + INDENT
    if values.ndim > 1:
        rows = "".join(
            f"{inner_indent}{_format_initializer(row, inner_indent)},\n" for row in values
        )
        return f"{{\n{rows}{indent}}}"
    items = [format_literal(value) for value in values]
    items_per_line = (LINE_WIDTH - len(inner_indent)) // (max(map(len, items)) + len(", "))
    lines = [
        ", ".join(items[start : start + items_per_line])
        for start in range(0, len(items), items_per_line)
    ]
    return "{" + f",\n{indent} ".join(lines) + "}"


class CCodeBuilder:
    """A builder of one C function.

    Operations are counted by pattern matching, so a statement must surround `*` and `/` with spaces
    exactly where they multiply or divide.
    """

    def __init__(self) -> None:
        self.multiplication_count = 0  # per call, including divisions
        self._constants: dict[str, np.ndarray] = {}
        self._stack_arrays: dict[str, np.ndarray] = {}
        self._statements: list[str] = []
        self._scalar_count = 0
        self._indent_level = 1
        self._execution_count = 1

    @property
    def constant_bytes(self) -> int:
        return sum(values.nbytes for values in self._constants.values())

    @property
    def stack_bytes(self) -> int:
        return sum(values.nbytes for values in self._stack_arrays.values())

    def add_statements(self, *statements: str) -> None:
        for statement in statements:
            operators = re.findall(r" [*/]=? ", statement)
            self.multiplication_count += self._execution_count * len(operators)
            self._statements.append(INDENT * self._indent_level + statement)

    def add_comment(self, text: str) -> None:
        self._statements += ["", f"{INDENT * self._indent_level}/* {escape_c_comment(text)} */"]

    @contextlib.contextmanager
    def open_loop(self, count: int, index: str = "i") -> Iterator[str]:
        """Open a loop of `count` iterations and yield `index`, or for one a block and "0"."""
        header = f"for (int {index} = 0; {index} < {count}; {index}++) " if count > 1 else ""
        self.add_statements(header + "{")
        self._indent_level += 1
        self._execution_count *= count
        yield index if count > 1 else "0"
        self._execution_count //= count
        self._indent_level -= 1
        self.add_statements("}")

    def declare_scalar(self, stem: str, dtype: type, value: str) -> str:
        """Declare a variable with the initial `value`, and return its unique name."""
        self._scalar_count += 1
        name = f"{stem}{self._scalar_count}"
        self.add_statements(f"{C_TYPES[dtype]} {name} = {value};")
        return name

    def declare_array(self, name: str, size: int, dtype: type) -> str:
        """Declare the stack array `name`, and return `name`.

        Repeated declarations share one array of the largest `size`.
        """
        self._stack_arrays[name] = np.empty(max(size, len(self._stack_arrays.get(name, ()))), dtype)
        return name

    def declare_constant(self, stem: str, values: np.ndarray) -> str:
        """Declare a constant array of `values`, and return its name; equal arrays are reused."""
        for existing_name, existing_values in self._constants.items():
            if existing_values.dtype == values.dtype and np.array_equal(existing_values, values):
                return existing_name
        name = f"{stem}_{len(self._constants)}"
        self._constants[name] = values
        return name

    def format_element(self, values: np.ndarray) -> str:
        """Return a C expression for `values[i]`; a literal if all are equal."""
        if len(values) == 1 or (values == values[0]).all():
            return format_literal(values[0])
        return f"{self.declare_constant('coefficients', values)}[i]"

    def format_index(self, indices: np.ndarray) -> str:
        """Return a C expression for `indices[i]`; consecutive indices need no array."""
        if len(indices) == 1:
            return str(indices[0])
        if (np.diff(indices) == 1).all():
            return f"{indices[0]} + i" if indices[0] else "i"
        narrow_indices = indices.astype(np.min_scalar_type(indices.max()))
        return f"{self.declare_constant('indices', narrow_indices)}[i]"

    def format_constants(self) -> str:
        """Return the definitions of the constant arrays."""
        definitions = []
        for name, values in self._constants.items():
            shape = "".join(f"[{size}]" for size in values.shape)
            declaration = f"static const {C_TYPES[values.dtype.type]} {name}{shape}"
            indent = INDENT if values.ndim == 1 else ""
            separator = f"\n{indent}" if indent else " "
            definitions.append(
                f"{declaration} ={separator}{_format_initializer(values, indent)};\n"
            )
        return "".join(definitions)

    def format_body(self) -> str:
        """Return the function's body, including its braces."""
        arrays = [
            f"{INDENT}{C_TYPES[values.dtype.type]} {name}[{len(values)}];"
            for name, values in self._stack_arrays.items()
        ]
        return "\n".join(["{", *arrays, *self._statements, "}\n"])
