"""Numbers, dates and text as people write them. Arrow's regular expressions take linear time."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DECIMAL_MARKS = ("point", "comma")
# Every cell of training was like 8.000. Read as 8 or as 8000, they give the same bins and model.
EITHER_MARK = "either"
DATE_ORDERS = ("dmy", "mdy", "ymd")
DESCRIPTIONS = {
    "whole": "numbers as 1 234",
    "point": "numbers as 1,234.5",
    "comma": "numbers as 1.234,5",
    "date": "dates with a month's name, or the year first",
    "dmy": "dates as day, month, year",
    "mdy": "dates as month, day, year",
    "ymd": "dates as year, month, day",
}
# Among numbers and dates. Elsewhere NA may be North America.
MISSING_WORDS = ("na", "n/a", "#n/a", "nan", "null")
DAY = 86_400

_YEAR_2010 = 14_610 * DAY
# The calendar repeats after 400 years, and within a century after 28.
_CALENDAR_CYCLES = (146_097 * DAY, 7 * 1461 * DAY)
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
_DATE = (
    rf"^(?P<first>\d{{1,4}}|{MONTH})(?P<gap>[./ -]+)(?P<second>\d\d?|{MONTH})(?P<next>[.,/ -]+)"
    r"(?P<third>\d{1,4})(?:[t, ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?:\.\d+)?)?"
    r" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|(?P<ahead>[+-]\d\d)(?::?(?P<minutes>\d\d))?)?)?$"
)


def _written(point: str, comma: str) -> str:
    marks = rf"[ '\x{{2019}}{comma}]"
    # India groups by twos before the last three digits.
    twos = r"|[1-9]\d?(,\d\d)+,\d{3}" if comma == "," else ""
    digits = rf"(\d+|[1-9]\d{{0,2}}({marks}\d{{3}})+{twos})"
    body = rf"({digits}([{point}]\d*)?|[{point}]\d+)" if point else digits
    sign, money = r"[-+\x{2212}]?", r"\p{Sc} ?"
    amount = rf"({money}{body}|{body}([eE][+-]?\d+| ?[\p{{Sc}}%])?)"
    return rf"^({sign}{amount}|{money}{sign}{body}|\({amount}\))$"


NUMBERS = {
    "": r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$",
    "whole": _written("", ""),
    "point": _written(".", ","),
    "comma": _written(",", "."),
}


def holds(flags: pa.Array) -> np.ndarray:
    """False for null."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return holds(pc.match_substring_regex(text, pattern))


def is_plain_number(text: str) -> bool:
    return bool(re.match(NUMBERS[""], text, re.ASCII))


def only(array: pa.Array, kept: np.ndarray) -> pa.Array:
    """Null elsewhere."""
    return array if kept.all() else pc.if_else(kept, array, pa.scalar(None, array.type))


def tidy(text: pa.Array) -> pa.Array:
    """With single plain spaces, and accents joined to their letters."""
    if matches(text, r"[^ -~]|  ").any():
        spaces = r"[\s\v\p{Zs}\x{200b}\x{feff}]+"
        text = pc.replace_substring_regex(text, spaces, " ")
        # Arrow's own normalisation does not compose in every supported version.
        if (apart := matches(text, r"[\p{M}\x{1160}-\x{11ff}]")).any():
            joined = [
                unicodedata.normalize("NFC", cell) for cell in pc.filter(text, apart).to_pylist()
            ]
            text = pc.replace_with_mask(text, pa.array(apart), pa.array(joined))
    return pc.ascii_trim(text, " ")


def numbers(text: pa.Array, form: str) -> np.ndarray:
    """NaN where this format cannot read a cell. The empty one reads plain numbers."""
    is_plain = matches(text, NUMBERS[""])
    if not form or (form == "point" and is_plain.sum() == len(text) - text.null_count):
        text = pc.ascii_ltrim(only(text, is_plain), "+")
    else:
        text = only(text, matches(text, NUMBERS[form]))
        if form == "comma":
            text = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
        text = pc.replace_substring_regex(text, r"[(\x{2212}]", "-")
        text = pc.replace_substring_regex(pc.replace_substring(text, "%", "e-2"), r"[^\d.eE-]", "")
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)


def units(text: pa.Array) -> pa.Array:
    """Each cell's percent or currency sign, or the empty text."""
    if not matches(text, "[$%[:^ascii:]]").any():
        return pa.repeat("", len(text))
    return pc.extract_regex(text, r"(?P<unit>[\p{Sc}%])").flatten()[0].fill_null("")


def times(text: pa.Array, forms: Sequence[str]) -> tuple[list[np.ndarray], np.ndarray]:
    """For each format the seconds from 1970 to the clock as it is written, and then its offset.

    NaN is what a format cannot read, or no offset. The empty format reads ISO dates.
    """
    if matches(text, _ISO + "$").sum() == len(text) - text.null_count:
        with suppress(pa.ArrowInvalid):
            return [seconds(text.cast(pa.timestamp("us")))] * len(forms), np.full(len(text), np.nan)
    found = pc.extract_regex(pc.ascii_lower(text), _DATE)
    parts = {field.name: part for field, part in zip(found.type, found.flatten(), strict=True)}
    hour, minute, second = (np.nan_to_num(_field(parts[n])) for n in ("hour", "minute", "seconds"))
    is_clock = (hour <= 24) & (minute < 60) & (second <= 60)
    hour = np.where(matches(parts["half"], "m"), hour % 12 + 12 * matches(parts["half"], "p"), hour)
    clock = np.where(is_clock, 3600 * hour + 60 * minute + second, np.nan)
    ahead = np.nan_to_num(_field(parts["ahead"]))
    offsets = np.copysign(3600 * abs(ahead) + 60 * np.nan_to_num(_field(parts["minutes"])), ahead)
    three = [parts[name] for name in ("first", "second", "third")]
    is_named = [matches(part, "[a-z]") for part in three[:2]]
    lengths = np.array([pc.binary_length(part).fill_null(0) for part in three])
    values = np.array([_field(part) for part in three])
    has_one_mark = holds(pc.equal(parts["gap"], parts["next"])) & matches(parts["gap"], "^[./-]$")
    clock[~(has_one_mark | is_named[0] | is_named[1])] = np.nan
    by_order = {order: _days(values, lengths, order) for order in DATE_ORDERS}
    evident = [is_named[0], lengths[0] == 4, is_named[1]]
    choices = [by_order[order] for order in ("mdy", "ymd", "dmy")]
    read = [DAY * np.select(evident, choices, by_order.get(form, np.nan)) + clock for form in forms]
    if "" in forms:
        read[forms.index("")][~matches(text, _ISO + r" ?(Z|[+-]\d\d(:?\d\d)?)?$")] = np.nan
    return read, np.where(matches(parts["zone"], "."), offsets, np.nan)


def _field(part: pa.Array) -> np.ndarray:
    """Digits or a month's name as a number."""
    digits = pc.ascii_ltrim(only(part, matches(part, r"\d")), "+").cast(pa.float64())
    months = pc.index_in(pc.utf8_slice_codeunits(part, 0, 3), pa.array(_MONTHS))
    return pc.coalesce(digits, pc.add(months, 1.0)).to_numpy(zero_copy_only=False)


def _days(values: np.ndarray, lengths: np.ndarray, order: str) -> np.ndarray:
    year, month, day = (np.nan_to_num(values[order.index(letter)]).astype(int) for letter in "ymd")
    digits = lengths[order.index("y")]
    # Two digits are a year from 1969 to 2068, as in POSIX.
    year = np.where(digits == 2, year + np.where(year >= 69, 1900, 2000), year)
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    first, after = ((months + step).astype("M8[D]").astype(int) for step in (0, 1))
    is_valid = np.isin(digits, (2, 4)) & (lengths[order.index("d")] <= 2)
    is_valid &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= after - first)
    return np.where(is_valid, first + day - 1, np.nan)


def seconds(array: pa.Array) -> np.ndarray:
    """Whole seconds from 1970 to each date or timestamp, and NaN for null."""
    moments = array.to_numpy(zero_copy_only=False).astype("M8[s]")
    return np.where(np.isnat(moments), np.nan, moments.astype(np.int64))


def written(moments: np.ndarray) -> pa.Array:
    """Seconds from 1970 as ISO text, without the time if that is midnight."""
    whole = pa.array(np.nan_to_num(moments).astype(np.int64), mask=np.isnan(moments))
    return pc.replace_substring(whole.cast(pa.timestamp("s")).cast(pa.string()), " 00:00:00", "")


def zone_offsets(instants: np.ndarray, zone: str) -> np.ndarray | int:
    """In seconds. `zone` is Spark's name of a region, or of an offset such as GMT+8."""
    if match := re.fullmatch(r"Z|Etc/UTC|(?:GMT|UTC?)?(?:([+-])(\d\d?):?(\d\d)?)?", zone):
        sign, hours, minutes = match.groups("0")
        return 3600 * int(sign + hours) + 60 * int(sign + minutes)
    whole = np.nan_to_num(instants).astype(np.int64)
    # Arrow knows no summer time after 2037, but the calendar repeats.
    for cycle in _CALENDAR_CYCLES:
        whole = np.minimum(whole, _YEAR_2010 + (whole - _YEAR_2010) % cycle)
    return seconds(pc.local_timestamp(pa.array(whole, pa.timestamp("s", zone)))) - whole


def instants(clocks: np.ndarray, zone: str) -> np.ndarray:
    """As in Spark, a time that the clocks skip or repeat has the offset from before the change."""
    before, after = (zone_offsets(clocks + shift, zone) for shift in (-DAY, DAY))
    fits = [zone_offsets(clocks - offsets, zone) == offsets for offsets in (before, after)]
    return clocks - np.where(np.greater(fits[1], fits[0]), after, before)


def plain(text: pa.Array, form: str) -> pa.Array:
    """As plain numbers, ISO dates or, for any other format, tidy text. Bad cells stay."""
    text = tidy(text.cast(pa.string()))
    if form in NUMBERS:
        read = pa.array(numbers(text, form), from_pandas=True).cast(pa.string())
    elif form in DESCRIPTIONS:
        read = written(times(text, [form])[0][0])
    else:
        return text
    return pc.coalesce(read, text)
