"""Times for the exported program, in torch's operators. It restates `data/times.py`.

Of the ways to write a time as text, it reads only ISO 8601's.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsys_tools.data.times import (
    ANY_MONDAY,
    DAY_SECONDS,
    DIGIT_FORMS,
    HOUR_OF_EPOCH,
    HOURS,
    NO_TIME,
    POSSIBLE_SECONDS,
    POSSIBLE_STAMPS,
    SERIAL_DAY_OF_EPOCH,
    SERIAL_DAYS,
    UNIT_LIMITS,
)
from recsys_tools.scoring.refusals import Refusal, Refusals

_FORM = "0000-00-00 00:00"  # Seconds may follow, and then Z or an offset such as +02:00.
_DATE_BYTES, _OFFSET_BYTES = 10, 6
_DAYS_TO_EPOCH = 719_469  # From the last day of February in the year 0.


def hour_of_week(hours: Tensor) -> Tensor:
    """Return the hours since Monday's midnight, or `NO_TIME` for a missing time."""
    return ((hours + HOUR_OF_EPOCH) % NO_TIME).nan_to_num(NO_TIME).long()


def hours_of_numbers(numbers: Tensor, form: str, refusals: Refusals) -> Tensor:
    """Return the hours since 1970, or NaN, of float64 numbers whose column has this `form`."""
    is_unix = form not in DIGIT_FORMS
    hours = _unix_hours(numbers, refusals) if is_unix else _digit_hours(numbers, form, refusals)
    return hours.double().where(numbers > 0, torch.nan)


def _digit_hours(numbers: Tensor, form: str, refusals: Refusals) -> Tensor:
    divisor, century = DIGIT_FORMS[form]
    stamps = (numbers.nan_to_num().clamp(0, 1e15) * 100).long() // divisor + century
    month, day, hour = (stamps // 10**place % 100 for place in (4, 2, 0))
    days, is_date = _days(stamps // 10**6, month, day)
    is_possible = (stamps >= POSSIBLE_STAMPS[0]) & (stamps < POSSIBLE_STAMPS[1]) & (hour < HOURS)
    refusals.add((numbers > 0) & ~(is_date & is_possible), Refusal.DIGIT_TIME)
    return HOURS * days + hour


def _unix_hours(numbers: Tensor, refusals: Refusals) -> Tensor:
    thousands = torch.bucketize(numbers.contiguous(), numbers.new_tensor(UNIT_LIMITS), right=True)
    seconds = torch.where(
        (numbers >= SERIAL_DAYS[0]) & (numbers < SERIAL_DAYS[1]),
        ((numbers - SERIAL_DAY_OF_EPOCH) * DAY_SECONDS).round(),
        numbers / 1000.0 ** thousands.double(),
    )
    is_possible = (seconds >= POSSIBLE_SECONDS[0]) & (seconds < POSSIBLE_SECONDS[1])
    refusals.add((numbers > 0) & ~is_possible, Refusal.UNIX_TIME)
    return (seconds / 3600).floor()


def hours_of_text(text: Tensor, refusals: Refusals) -> Tensor:
    """Return the hours since 1970, or NaN, of uint8 `[batch, columns, bytes]` padded with zeros."""
    text = pad(text, (0, len(_FORM))).long()
    monday = text.new_tensor(list(f"{ANY_MONDAY} ".encode())).expand(*text.shape[:-1], -1)
    is_clock = text[..., 2, None] == ord(":")
    text = torch.cat([monday, text], -1).where(is_clock, pad(text, (0, _DATE_BYTES + 1)))
    positions = torch.arange(text.shape[-1], device=text.device)
    lengths = (text != 0).sum(-1, keepdim=True)
    head = text.index_select(-1, torch.arange(len(_FORM), device=text.device))
    head = head.masked_fill(head == ord("T"), ord(" "))
    last = torch.arange(-_OFFSET_BYTES, 0, device=text.device)
    tail = text.gather(-1, (lengths + last).clamp(min=0))

    has_clock = lengths[..., 0] > _DATE_BYTES
    signs = (tail[..., 0] == ord("+")).long() - (tail[..., 0] == ord("-")).long()
    signs = signs * (lengths[..., 0] >= len(_FORM) + _OFFSET_BYTES) * _fits(tail[..., 1:], "00:00")
    in_seconds = (positions >= len(_FORM)) & (
        positions < lengths - _OFFSET_BYTES * signs.abs()[..., None]
    )
    is_plain = _is_digit(text) | torch.isin(text, text.new_tensor(list(b":.Z")))
    has_form = _fits(head[..., :_DATE_BYTES], _FORM[:_DATE_BYTES]) & (
        ~has_clock | _fits(head, _FORM)
    )

    year, month, day = (_number(head, *span) for span in ((0, 4), (5, 7), (8, 10)))
    hour, minute = (_number(head, *span) * has_clock for span in ((11, 13), (14, 16)))
    is_missing = (lengths[..., 0] == 0) | has_form & (year + month + day == 0)
    is_valid = has_form & (is_plain | ~in_seconds).all(-1) & (hour <= HOURS) & (minute < 60)
    days, is_date = _days(year, month, day)
    refusals.add(~(is_valid & is_date) & ~is_missing, Refusal.TIME)
    minutes = 60 * (HOURS * days + hour) + minute
    minutes -= signs * (60 * _number(tail, 1, 3) + _number(tail, 4, 6))
    return (minutes // 60).double().masked_fill(is_missing, torch.nan)


def _days(year: Tensor, month: Tensor, day: Tensor) -> tuple[Tensor, Tensor]:
    """Return the days from 1970 to each date, and whether the calendar has it."""

    def before(month: Tensor) -> Tensor:
        # Years that start in March have their leap day last.
        years, months = year - (month < 3).long(), (month + 9) % 12
        leap_days = years // 4 - years // 100 + years // 400
        return 365 * years + leap_days + (153 * months + 2) // 5 - _DAYS_TO_EPOCH

    days = before(month) + day
    return days, (month >= 1) & (month <= 12) & (day >= 1) & (days <= before(month + 1))


def _is_digit(text: Tensor) -> Tensor:
    return (text >= ord("0")) & (text <= ord("9"))


def _fits(text: Tensor, form: str) -> Tensor:
    """Return whether each cell is `form`, in which a zero stands for any digit."""
    return (
        text.masked_fill(_is_digit(text), ord("0")) == text.new_tensor(list(form.encode()))
    ).all(-1)


def _number(text: Tensor, start: int, stop: int) -> Tensor:
    places = text.new_tensor([10**power for power in reversed(range(stop - start))])
    return ((text[..., start:stop] - ord("0")) * places).sum(-1)
