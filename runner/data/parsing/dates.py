"""Parse and rank dates that are written as text."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lowlands.strategies.common.errors import LowlandsError

MIN_YEAR_GAP = 10  # the gap among two-digit years that is needed to infer where they begin
# Parsing days as years scatters the rows over three decades. A two-digit year is rarely written
# first, so that order is accepted only if its time span is much shorter than the others', and is
# rejected if it is clearly longer.
YEAR_FIRST_ACCEPT_RATIO = 0.25  # its time span divided by that of the other orders
YEAR_FIRST_REJECT_RATIO = 1.25

_MERIDIEM = r"\s*[ap]\.?m\.?"
_ZONE = r"\s*(?:Z|UTC|GMT|[+-]\d\d:?\d\d)"
_TIME_OF_DAY = rf"\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?(?:{_MERIDIEM})?(?:{_ZONE})?|{_MERIDIEM})"
_DATE_AND_TIME = rf"(?is)^(?P<date>.*?)(?:(?:^|[ T,]+)(?P<time>{_TIME_OF_DAY}))?$"
_THREE_NUMBERS = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(.*)"
_NAMED_MONTH = r"^(.*[A-Za-z]{3}.*\D)(\d\d)$"  # followed by two digits
_MONTH_AND_NUMBER = r"[A-Za-z]+\.?[- ]\d\d"  # a year, or a day
# (pattern, replacement) for dates that lack separators or look like decimal fractions.
_COMPACT_DATE_FORMATS = (
    (r"^(0?[1-9]|1[0-2])[-/.]((?:19|20)\d\d)$", r"\2-\1-01"),
    (r"^(\d\d?)(\d\d)((?:19|20)\d\d)$", r"\1/\2/\3"),
    (r"^(\d\d)(\d\d)(\d\d)$", r"\1/\2/\3"),
    (r"^(\d\d?)([A-Za-z]{3})(\d\d|\d{4})$", r"\1-\2-\3"),
)
_LEAP_YEAR = 2000
_DEFAULT_DATE = "1970-01-01"  # for a time without a date


def _parse_timestamps(texts: pd.Series, date_format: str = "mixed") -> np.ndarray:
    """Parse `texts` as seconds since 1970, with NaN for a text that is not a date."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns about the format that it inferred
        dates = pd.to_datetime(texts, format=date_format, utc=True, errors="coerce")
    return (dates - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds().to_numpy(copy=True)


def _expand_years(years: pd.Series) -> pd.Series:
    """Expand two-digit `years`, assuming that they begin after the longest gap among them.

    If no gap reaches `MIN_YEAR_GAP`, they are replaced by "?", which fails to parse.
    """
    is_short = years.str.len() < 4
    short_years = np.unique(years[is_short].astype(int))
    if not len(short_years):
        return years
    gaps = np.diff(short_years, prepend=short_years[-1] - 100)
    first_year = short_years[gaps.argmax()]
    century = 1900 if first_year >= 50 else 2000  # matters only if four-digit years occur too
    full_years = century + first_year + (years.astype(int) - first_year) % 100
    return years.where(~is_short, full_years.astype("str") if gaps.max() >= MIN_YEAR_GAP else "?")


def _parse_named_month_dates(dates: pd.Series) -> np.ndarray:
    """Parse `dates` that are not three numbers to seconds; two trailing digits are the year."""
    parts = dates.str.extract(_NAMED_MONTH)
    is_short = parts[0].notna() & ~dates.str.contains(r"\d{4}")
    years = _expand_years(parts[1][is_short])
    return _parse_timestamps(dates.where(~is_short, parts[0] + years).replace("", _DEFAULT_DATE))


def _parse_in_all_orders(dates: pd.Series) -> dict[str, np.ndarray]:
    """Parse `dates` to seconds in each order of day, month and year that is valid for all."""
    if dates.str.fullmatch(_MONTH_AND_NUMBER).all():
        parses = {"my": _parse_named_month_dates(dates)}
        if dates.str[-2:].between("01", "31").all():
            parses["md"] = _parse_timestamps(dates.str.replace("-", " ") + f" {_LEAP_YEAR}")
        return {order: parsed for order, parsed in parses.items() if not np.isnan(parsed).any()}
    parts = dates.str.extract(_THREE_NUMBERS)
    is_other_format = parts[0].isna().to_numpy()
    timestamps = np.empty(len(dates))
    timestamps[is_other_format] = _parse_named_month_dates(dates[is_other_format])
    parts = parts[~is_other_format]
    if (parts[3] != "").any():
        return {}
    parses = {}
    for order in ("dmy", "mdy", "ymd"):
        day, month, year = (parts[order.index(letter)] for letter in "dmy")
        iso_dates = _expand_years(year) + "-" + month + "-" + day
        timestamps[~is_other_format] = _parse_timestamps(iso_dates, "%Y-%m-%d")
        if not np.isnan(timestamps).any():
            parses[order] = timestamps.copy()
    return parses


def _select_plausible_parses(parses: dict[str, np.ndarray]) -> list[np.ndarray]:
    year_last = [timestamps for order, timestamps in parses.items() if order != "ymd"]
    if year_last and "ymd" in parses:
        span = min(np.ptp(timestamps) for timestamps in year_last)
        if np.ptp(parses["ymd"]) < YEAR_FIRST_ACCEPT_RATIO * span:
            return [parses["ymd"]]
        if np.ptp(parses["ymd"]) > YEAR_FIRST_REJECT_RATIO * span:
            return year_last
    return list(parses.values())


def expand_compact_dates(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Add separators to dates such as 07.2015, 01072015 or 01Jul15.

    Return None if `cells` are not such dates.
    """
    if pc.all(pc.match_substring_regex(cells, r"^[1-9]\d{5}$")).as_py():
        return None  # without a leading zero, six digits are just as likely to be a count
    for pattern, replacement in _COMPACT_DATE_FORMATS:
        if pc.all(pc.match_substring_regex(cells, pattern)).as_py():
            dates = pc.replace_substring_regex(cells, pattern, replacement)
            return dates if _parse_in_all_orders(pc.unique(dates).to_pandas()) else None
    return None


def rank_dates(cells: pa.ChunkedArray, location: str) -> np.ndarray:
    """Return the ranks of the dates in `cells`.

    An ambiguous date such as 01/02/24 is parsed in the order that is valid for the whole column.
    `location` names the column in error messages.
    """
    if pc.all(pc.match_substring_regex(cells, r"^\d{4}-")).as_py():
        timestamps = _parse_timestamps(cells.to_pandas(), "ISO8601")
        if not np.isnan(timestamps).any():
            return pd.Series(timestamps).rank().to_numpy()
    parts = pc.extract_regex(cells, _DATE_AND_TIME)
    date_indices, dates = pd.factorize(pc.struct_field(parts, "date").to_pandas())
    time_indices, time_texts = pd.factorize(pc.struct_field(parts, "time").to_pandas())
    times = _parse_timestamps(f"{_DEFAULT_DATE} " + pd.Series(time_texts))[time_indices]
    rankings = [
        pd.Series(timestamps[date_indices] + times).rank().to_numpy()
        for timestamps in _select_plausible_parses(_parse_in_all_orders(pd.Series(dates)))
    ]
    advice = "write them as 2024-12-31, or use --split time if the rows are in order"
    if not rankings or np.isnan(times).any():
        raise LowlandsError(
            f"the dates in {location} have inconsistent formats, or lack their century; {advice}"
        )
    if not all(np.array_equal(rankings[0], ranking) for ranking in rankings):
        raise LowlandsError(f"the dates in {location} may be year, day or month first; {advice}")
    return rankings[0]
