"""Group a column's spellings into labels, and identify those that mean a missing value."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from lowlands.data.encoding.cell_transforms import MISSING_INDEX, make_lookup_key
from lowlands.data.parsing.cell_values import DEFAULT_MISSING_MARKERS
from lowlands.data.parsing.label_patterns import build_spelling_pattern, parse_numeric_label

MAX_SHORT_LABEL_LENGTH = 2  # in a label of at most this many letters, case may be significant
_MINUS_SIGNS = ("-", "--", "\u2013")
_AMBIGUOUS_MARKERS = ("na", ".", *_MINUS_SIGNS)  # missing-value markers that are also common labels
_UPPERCASE_CODE = re.compile(r"(?!(YES|NO|TRUE|FALSE)$)[A-Z]{2,5}")  # such as EU or APAC
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_ALLELES = re.compile(r"(?:([a-z])/?\1)+")


class LabelSet(NamedTuple):
    """The labels of a column, in sorted order."""

    label_indices: np.ndarray  # for each text; MISSING_INDEX if it means a missing value
    keys: list[str]
    spellings: list[list[str]]
    warning_messages: list[str]  # each is to be prefixed with the column's name


def _find_markers_used_as_labels(texts: list[str], is_target: bool) -> set[str]:
    """Return the keys of the default missing-value markers that resemble the other `texts`."""
    missing_markers = {make_lookup_key(text) for text in texts} & set(DEFAULT_MISSING_MARKERS)
    if not missing_markers:
        return set()
    others = [text for text in texts if make_lookup_key(text) not in missing_markers]
    if all(parse_numeric_label(text) is not None for text in others):
        return set()
    if is_target and len(missing_markers) == len(set(map(make_lookup_key, others))) == 1:
        # A checkbox column: the marker must be the second class, or there is only one.
        return missing_markers
    label_markers = set()
    if "Na" in texts or ("NA" in texts and all(map(_UPPERCASE_CODE.fullmatch, others))):
        label_markers.add("na")
    if any(not text.strip("+-/0 ") for text in others if "+" in text):
        label_markers.update(_MINUS_SIGNS)
    # If missing values are empty cells, one other marker may have its own meaning. An extra input
    # is harmless.
    if "" in missing_markers and len(missing_markers) == 2 and not is_target:
        label_markers.update(_AMBIGUOUS_MARKERS)
    return label_markers & missing_markers


def _is_case_significant(variants: dict[str, list[str]], has_missing: bool) -> bool:
    """Return whether case distinguishes labels in `variants`, as in AA and Aa, or mW and MW."""
    for folded, texts in variants.items():
        if len(texts) == 1:
            continue
        mixed_case = [text for text in texts if not (text.islower() or text.isupper())]
        if mixed_case and _ALLELES.fullmatch(folded):
            return True
        is_only_label = len(variants) == 1 and not has_missing
        starts_lowercase = any(text[0].islower() for text in mixed_case)
        if len(folded) <= MAX_SHORT_LABEL_LENGTH and (is_only_label or starts_lowercase):
            return True
    return False


def _normalize_label(folded: str) -> str:
    """Convert full-width characters in `folded` to ASCII, and drop a full stop after a word."""
    normalized = folded.translate(_FULL_WIDTH_TO_ASCII)
    has_full_stop = normalized.endswith(".") and normalized[-2:-1].isalpha()
    return normalized[:-1] if has_full_stop else normalized


def _make_numeric_key(text: str) -> str:
    """Return the key of a numeric label: 1.0 is 1 and 5% is 0.05, but 3.10 and 01 are kept."""
    if text.endswith("%") and (value := parse_numeric_label(text)) is not None:
        return f"{value.normalize():f}"
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) if text.endswith("0") else text


def _make_sort_key(label: str) -> tuple[bool, float, str, str]:
    value = parse_numeric_label(label)
    return value is None, float(value or 0), label.casefold(), label


def find_labels(
    texts: list[str],
    missing_markers: Sequence[str],
    *,
    verbatim: bool = False,
    is_target: bool = False,
    known_labels: Collection[str] | None = None,
) -> LabelSet:
    """Group a column's distinct, normalised `texts` into labels.

    Args:
        texts: The empty string represents an empty cell.
        missing_markers: The user's missing-value markers. An empty one disables the defaults.
        verbatim: Do not merge spellings.
        is_target: The labels are classes, so a row without one is dropped.
        known_labels: The training labels, which determine whether a default marker is a label.
    """
    present = texts
    if missing_markers:
        is_missing_marker = re.compile(build_spelling_pattern(missing_markers)).fullmatch
        present = [text for text in texts if not is_missing_marker(text)]
    if known_labels is not None:
        label_markers = set(map(make_lookup_key, known_labels))
    elif "" in missing_markers:
        label_markers = set(DEFAULT_MISSING_MARKERS)
    else:
        label_markers = _find_markers_used_as_labels(present, is_target)
    variants: dict[str, list[str]] = {}
    for text in present:
        variants.setdefault(make_lookup_key(text), []).append(text)
    missing_spellings = {
        marker: variants.pop(marker)[0]
        for marker in set(DEFAULT_MISSING_MARKERS) - label_markers
        if marker in variants
    }
    has_missing = bool(missing_spellings) or len(present) < len(texts)
    keeps_case = verbatim or _is_case_significant(variants, has_missing)
    groups: dict[str, list[str]] = {}
    for folded, spellings in variants.items():
        for text in spellings:
            label = text if keeps_case else _normalize_label(folded)
            groups.setdefault(label if verbatim else _make_numeric_key(label), []).append(text)
    keys = sorted(groups, key=_make_sort_key)
    index_by_text = {text: index for index, label in enumerate(keys) for text in groups[label]}
    label_indices = np.array([index_by_text.get(text, MISSING_INDEX) for text in texts], int)
    warning_messages = [] if keeps_case else _get_case_warnings(variants)
    if is_target and any(parse_numeric_label(label) is None for label in keys):
        warning_messages += _get_marker_warnings(missing_spellings, "" in groups)
    return LabelSet(label_indices, keys, [groups[label] for label in keys], warning_messages)


def _get_case_warnings(variants: dict[str, list[str]]) -> list[str]:
    merged = [texts for texts in variants.values() if len(texts) > 1]
    if not merged or any(len(texts[0]) > MAX_SHORT_LABEL_LENGTH for texts in merged):
        return []
    first, second = merged[0][:2]
    return [
        f'has "{first}" and "{second}", merged into one label; --categorical keeps them distinct'
    ]


def _get_marker_warnings(missing_spellings: dict[str, str], has_empty_class: bool) -> list[str]:
    if has_empty_class:
        return ['has one label, so its empty cells are the other class; --missing "" drops them']
    return [
        f'has "{text}", treated as missing, so those rows are dropped; --missing "" makes it a '
        "class"
        for marker, text in sorted(missing_spellings.items())
        if marker in _AMBIGUOUS_MARKERS
    ]
