"""Regular expressions for the spellings of a label.

They use only syntax that Python and ONNX's RE2 interpret identically, and no capturing groups.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

from lowlands.data.encoding.cell_transforms import MISSING_INDEX, make_lookup_key, normalize_text
from lowlands.data.parsing.cell_values import DEFAULT_MISSING_MARKERS

# As in str.split.
_WHITESPACE = "[\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_NUMBER = re.compile(r"([+-]?[0-9]{1,20}(?:[.,][0-9]{1,20})?) ?(%?)")
_AMBIGUOUS_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def parse_numeric_label(label: str, percent: bool = True) -> Decimal | None:
    """Parse `label` as a number, or return None; 1,000 is ambiguous, so it stays text."""
    match = _NUMBER.fullmatch(label)
    if not match or _AMBIGUOUS_THOUSANDS.fullmatch(label):
        return None
    value = Decimal(match[1].replace(",", "."))
    return value / 100 if percent and match[2] else value


def _build_alternation(patterns: Iterable[str]) -> str:
    choices = sorted(set(patterns))
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


def _build_text_pattern(text: str, ignore_case: bool) -> str:
    parts = []
    for letter in text:
        cases = [letter, letter.lower(), letter.upper(), letter.casefold()]
        forms = [
            re.escape(unicodedata.normalize(form, case))
            for case in (cases if ignore_case else [letter])
            for form in ("NFC", "NFD")
        ]
        parts.append(f"{_WHITESPACE}+" if letter == " " else _build_alternation(forms))
    return "".join(parts)


def _build_digits_pattern(value: Decimal) -> str:
    integer_part, _, fraction = f"{abs(value):f}".partition(".")
    fraction = fraction.rstrip("0")
    sign = "-" if value < 0 else r"\+?"
    return f"{sign}0*{integer_part}" + (f"[.,]{fraction}0*" if fraction else r"(?:\.0+|,00?)?")


def _build_number_pattern(value: Decimal, percent: bool) -> str:
    percent_digits = _build_digits_pattern(100 * value if percent else value)
    return _build_alternation([_build_digits_pattern(value), f"{percent_digits}{_WHITESPACE}*%"])


def _build_cell_pattern(patterns: Iterable[str]) -> str:
    return f"{_WHITESPACE}*{_build_alternation(patterns)}{_WHITESPACE}*"


def build_spelling_pattern(texts: Iterable[str], percent: bool = True) -> str:
    """Return a pattern for `texts` in any case and spacing, and for numbers in any notation."""
    patterns = []
    for text in map(normalize_text, texts):
        patterns.append(_build_text_pattern(text, ignore_case=True))
        if (value := parse_numeric_label(text, percent)) is not None:
            patterns.append(_build_number_pattern(value, percent))
    return _build_cell_pattern(patterns)


def _get_equivalence_key(text: str) -> Decimal | str:
    # 2,500 may equal 2,5.
    value = parse_numeric_label(text + "0" if _AMBIGUOUS_THOUSANDS.fullmatch(text) else text)
    return make_lookup_key(text) if value is None else value


def build_label_patterns(
    spellings: list[list[str]], missing_markers: Sequence[str]
) -> list[tuple[str, int]]:
    """Return (pattern, category index) pairs, in matching order.

    The user's `missing_markers` precede the labels, and the default markers follow them. Labels
    that could be confused, such as AA and Aa or 3.1 and 3.10, match only their exact `spellings`.
    """
    keys_by_label = [set(map(_get_equivalence_key, texts)) for texts in spellings]
    key_counts = Counter(key for keys in keys_by_label for key in keys)
    exact_patterns = []
    lenient_patterns = []
    for index, texts in enumerate(spellings):
        if any(key_counts[key] > 1 for key in keys_by_label[index]):
            patterns = [_build_text_pattern(text, ignore_case=False) for text in texts]
            exact_patterns.append((_build_cell_pattern(patterns), index))
        else:
            lenient_patterns.append((build_spelling_pattern(texts), index))
    marker_patterns = []
    if missing_markers:
        marker_patterns.append((build_spelling_pattern(missing_markers), MISSING_INDEX))
    default_marker_pattern = (build_spelling_pattern(DEFAULT_MISSING_MARKERS), MISSING_INDEX)
    return [*marker_patterns, *exact_patterns, *lenient_patterns, default_marker_pattern]


def build_training_lookup(
    spellings: list[list[str]], missing_markers: Sequence[str]
) -> dict[str, int]:
    """Map each of the training `spellings` to the index that `build_label_patterns` gives it.

    This lookup avoids trying every pattern.
    """
    lookup = {text: index for index, texts in enumerate(spellings) for text in texts}
    if missing_markers:
        is_missing_marker = re.compile(build_spelling_pattern(missing_markers)).fullmatch
        lookup |= dict.fromkeys(filter(is_missing_marker, lookup), MISSING_INDEX)
    return lookup


def build_key_patterns(
    keys: list[str], labels: list[str], missing_markers: Sequence[str]
) -> list[tuple[str, int]]:
    """Return the pairs of `build_label_patterns` for a column without stored spellings.

    In such a column every marker means a missing value, and 5% is 5.
    """
    missing_pattern = _build_cell_pattern(
        _build_text_pattern(normalize_text(marker), ignore_case=True)
        for marker in (*DEFAULT_MISSING_MARKERS, *missing_markers)
    )
    label_patterns = [
        build_spelling_pattern(texts, percent=False) for texts in zip(keys, labels, strict=True)
    ]
    return [
        (missing_pattern, MISSING_INDEX),
        *((pattern, index) for index, pattern in enumerate(label_patterns)),
    ]
