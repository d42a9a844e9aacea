"""However a time is written, it gives the hour of the week and the day of Python's calendar."""

import random
from datetime import datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
import torch

from recsys_tools.data.chunks import CellError
from recsys_tools.data.times import NO_TIME, parse_hours, serial_day
from recsys_tools.errors import UserError
from recsys_tools.scoring.refusals import Refusal, Refusals
from recsys_tools.scoring.torch_times import hour_of_week, hours_of_numbers, hours_of_text

from .click_files import as_text, read, write
from .serving import padded

RNG = random.Random(0)
TIMES = [datetime.fromtimestamp(RNG.randrange(10**9, 2 * 10**9), timezone.utc) for _ in range(200)]
TIMES += [datetime(2028, 2, 29, hour, 0, 0, tzinfo=timezone.utc) for hour in (0, 12, 23)]
HOURS = [24 * time.weekday() + time.hour for time in TIMES]
SINCE_1970 = [time.timestamp() // 3600 for time in TIMES]
INDIA, HAWAII = timezone(timedelta(hours=5, minutes=30)), timezone(timedelta(hours=-10))
SPREADSHEETS_DAY_0 = datetime(1899, 12, 30, tzinfo=timezone.utc)
ISO = {
    "plain": lambda time: f"{time:%Y-%m-%d %H:%M:%S}",
    "minutes": lambda time: f"{time:%Y-%m-%d %H:%M}",
    "zulu": lambda time: f"{time:%Y-%m-%dT%H:%M:%S}.250Z",
    "east": lambda time: time.astimezone(INDIA).isoformat(),
    "west": lambda time: time.astimezone(HAWAII).isoformat(timespec="minutes"),
}
UNIX = {
    "seconds": lambda time: f"{time.timestamp():.0f}",
    "fractions": lambda time: f"{time.timestamp() + 0.25}",
    "milliseconds": lambda time: f"{time.timestamp():.0f}123",
    "nanoseconds": lambda time: f"{time.timestamp():.0f}123456789",
    "a spreadsheet's": lambda time: f"{(time - SPREADSHEETS_DAY_0) / timedelta(days=1):.6f}",
}
OTHERS = {
    "slashes": lambda time: f" {time:%Y/%m/%d %H:%M:%S} UTC",
    "a short offset": lambda time: f"{time.astimezone(HAWAII):%Y-%m-%d %H:%M:%S}-10",
    "British": lambda time: f"{time:%d/%m/%Y %H:%M}",
    "German": lambda time: f"{time:%d.%m.%Y %H:%M:%S}",
    "American": lambda time: f"{time.month}/{time.day}/{time:%y %-I:%M:%S %p}",
    "a month's name": lambda time: f"{time:%d-%b-%Y %H:%M}".upper(),
    "prose": lambda time: f"{time:%B %-d, %Y, %I:%M%p}",
    "a weekday": lambda time: f"{time:%A, %B %-dth, %Y at %-I:%M} {'ap'[time.hour // 12]}.m.",
    "mail": lambda time: f"{time.astimezone(INDIA):%a, %d %b %Y %H:%M:%S %z}",
    "Apache": lambda time: f"{time.astimezone(HAWAII):%d/%b/%Y:%H:%M:%S %z}",
    "ctime": lambda time: time.ctime(),
    "Twitter": lambda time: f"{time.astimezone(HAWAII):%a %b %d %H:%M:%S %z %Y}",
    "JavaScript": lambda time: f"{time.astimezone(INDIA):%a %b %d %Y %T GMT%z} (India Time)",
    "Go": lambda time: f"{time.astimezone(HAWAII):%F %T.123 %z} HST",
    "Java": lambda time: f"{time.astimezone(INDIA).isoformat()}[Asia/Kolkata]",
    "Oracle": lambda time: f"{time:%d-%b-%y %I.%M.%S.000000 %p}".upper(),
    "a zone's name": lambda time: f"{time:%F %T} CET",
    "one digit of offset": lambda time: f"{time + timedelta(hours=2):%F %T} UTC+2",
    "no separators": lambda time: f"{time:%Y%m%dT%H%M%SZ}",
    "none in the date": lambda time: f"{time:%Y%m%d %T}",
    "points": lambda time: f"{time:%Y.%m.%d %H:%M}",
    "dashes": lambda time: f"{time:%d-%m-%y %H:%M}",
    "a partition's": lambda time: f"{time:%F-%H}",
    "an hour": lambda time: f"{time:%F %H}",
    "a file's": lambda time: f"{time:%F_%T}",
    "Chinese": lambda time: f"{time:%Y年%m月%d日 %H:%M}",
}
DIGITS = {
    "YYYYMMDDHH": lambda time: f"{time:%Y%m%d%H}",
    "YYYYMMDDHHMM": lambda time: f"{time:%Y%m%d%H%M}",
    "YYYYMMDDHHMMSS": lambda time: f"{time:%Y%m%d%H%M%S}",
    "YYMMDDHH": lambda time: f"{time:%y%m%d%H}",
}
SPELLINGS = ISO | UNIX | OTHERS | DIGITS


def read_rows(tmp_path, cells, name="timestamp", **settings):
    rows = [[str(n % 2), cell, "abc"[n % 3]] for n, cell in enumerate(cells)]
    path = write(tmp_path / "a.tsv", as_text([["label", name, "city"], *rows], "\t"))
    return read(path, **settings)


def read_times(*arguments, **settings):
    schema, rows = read_rows(*arguments, **settings)
    return schema, [row["times"][0] for row in rows if "times" in row]


@pytest.mark.parametrize("form", SPELLINGS)
def test_every_spelling_gives_the_calendars_hour_and_day(form, tmp_path):
    cells = [*map(SPELLINGS[form], TIMES), "", "NA", "0"]
    schema, rows = read_rows(tmp_path, cells)
    assert [row["times"][0] for row in rows] == [*HOURS, *[NO_TIME] * 3]
    days = [(time - SPREADSHEETS_DAY_0).days for time in TIMES]
    assert [row["dense"][0] for row in rows] == [*days, *[None] * 3]
    stored = form if form in DIGITS else "Unix" if form in UNIX else "ISO 8601"
    assert (schema.inputs, schema.time_forms) == (["timestamp", "city"], {"timestamp": stored})


def test_times_within_a_year_give_no_day_whatever_their_placeholders(tmp_path):
    cells = [f"{datetime(2027, 1, 1) + timedelta(days=day):%F}" for day in range(360)]
    schema = read_rows(tmp_path, ["1970-01-01", *cells, "9999-12-31"])[0]
    assert (schema.times, schema.dense) == (["timestamp"], [])


def test_a_placeholder_is_a_missing_day_in_the_exported_program_too(tmp_path):
    cells = ["0001-01-01", "1900-01-01", "9999-12-31", "1901-01-01", "1965-03-04 23:00"]
    days = [None, None, None, 367, (datetime(1965, 3, 4) - datetime(1899, 12, 30)).days]
    rows = read_rows(tmp_path, [*cells, *map(ISO["plain"], TIMES)])[1]
    assert [row["dense"][0] for row in rows[:5]] == days
    hours = hours_of_text(padded([[[cell]] for cell in cells])[:, 0], Refusals(torch.tensor(0)))
    np.testing.assert_equal(serial_day(hours)[:, 0].numpy(), np.array(days, float))


def test_a_date_or_a_clock_alone(tmp_path):
    days = [datetime(2027, 1, 4) + timedelta(days=day) for day in range(40)]
    cells = [f"{day:%Y%m%d}" for day in days]
    assert read_times(tmp_path, cells, "dt")[1] == [24 * (day % 7) for day in range(40)]
    assert "signup_date" in read_times(tmp_path, [*cells * 2, "20190105"], "signup_date")[0].dense
    cells = [f"{time:%T}" for time in TIMES]
    assert read_times(tmp_path, cells, "Time")[1] == exported(cells)[0] == [h % 24 for h in HOURS]
    assert read_times(tmp_path, cells * 2, "watch_time")[0].categorical == ["city", "watch_time"]


@pytest.mark.parametrize(
    "cell", ["2027.1.{}", "2027-01-17-00{:02}", "1/2/{:02}", "20270117-{:02}x"]
)
def test_an_id_that_starts_like_a_date_stays_an_id(cell, tmp_path):
    cells = [cell.format(1 + number % 27) for number in range(200)]
    assert read_times(tmp_path, cells, "version")[0].categorical == ["city", "version"]


def test_parquets_types_and_dates_alone():
    for kind in (pa.timestamp("ns"), pa.timestamp("ms", "Asia/Tokyo")):
        hours = parse_hours(pa.array([*TIMES, None], kind), ".", None)
        np.testing.assert_equal(hours, [*SINCE_1970, np.nan])
    days, midnights = [time.date() for time in TIMES], [hour // 24 * 24 for hour in SINCE_1970]
    for column in (pa.array(days), pa.array(map(str, days)).dictionary_encode()):
        assert parse_hours(column, ".", None).tolist() == midnights


def test_the_order_of_day_and_month_is_shown_given_or_asked_for(tmp_path):
    cells = ["03/04/2027 10:00"] * 30  # A Saturday in April, or a Thursday in March.
    with pytest.raises(UserError, match=r"line 2: .* could have its day or its month first; pass"):
        read_times(tmp_path, cells)
    assert read_times(tmp_path, cells, day_first=False)[1][0] == 3 * 24 + 10
    schema, hours = read_times(tmp_path, [*cells, "13/04/2027"])
    assert (schema.day_first, hours[0]) == (True, 5 * 24 + 10)
    with pytest.raises(UserError, match=r"line 32: .* does not have its day first"):
        read_times(tmp_path, [*cells, "04/13/2027"], day_first=True)


def test_numbers_are_times_only_by_their_name_or_a_flag(tmp_path):
    cells = [*map(UNIX["seconds"], TIMES)]
    assert read_times(tmp_path, cells, "phone")[0].times == []
    assert read_times(tmp_path, [cell[:4] for cell in cells], "watch_time")[0].times == []
    assert read_times(tmp_path, cells, "phone", time=["phone"])[1] == HOURS
    for name in ("created_at", "created", "request_ts", "event_ms", "timestamp:float", "column_2"):
        assert read_times(tmp_path, cells, name)[1] == HOURS
    assert read_times(tmp_path, cells[:20] * 10, "column_2")[0].times == []
    assert read_times(tmp_path, cells, "items")[0].times == []
    for name, times in (("column_2", []), ("latency_ms", []), ("ts", ["ts"])):
        assert read_times(tmp_path, map(UNIX["a spreadsheet's"], TIMES), name)[0].times == times


def test_a_cell_that_is_no_time_is_named(tmp_path):
    for cell in ("2027-02-30", "2027-01-05 25:00", "soon"):
        cells = [*map(ISO["plain"], TIMES), cell]
        assert "unknown form" in read_times(tmp_path, cells)[0].ignored["timestamp"]
        with pytest.raises(UserError, match=f"line 205: column 'timestamp': '{cell}' is not a"):
            read_times(tmp_path, cells, time=["timestamp"])


def test_a_time_that_only_a_click_has_gives_the_label_away(tmp_path):
    cells = [ISO["plain"](time) * (n % 2) for n, time in enumerate(TIMES)]
    assert read_times(tmp_path, cells)[0].ignored == {"timestamp": "gives the label away"}


def exported(cells):
    refusals = Refusals(torch.tensor(0))
    hours = hours_of_text(padded([[[cell]] for cell in cells])[:, 0], refusals)
    return hour_of_week(hours)[:, 0].tolist(), [None, *Refusal][refusals.code]


def test_the_exported_program_reads_iso_and_unix_times_and_refuses_others():
    cells = [spell(time) for spell in ISO.values() for time in TIMES]
    cells += ["", "0000-00-00 00:00:00", "2027-01-05"]
    assert exported(cells) == ([*HOURS * len(ISO), NO_TIME, NO_TIME, 24], None)
    for spell in (*OTHERS.values(), *UNIX.values(), lambda time: f"{time:%Y-%m-%d %I:%M %p}"):
        assert exported([spell(TIMES[0])])[1] is Refusal.TIME
    assert exported(["2027-02-29"])[1] is exported(["2027-12-32"])[1] is Refusal.TIME
    for form, spell in (UNIX | DIGITS).items():
        numbers = [*(float(spell(time)) for time in TIMES), 0, np.nan]
        assert exported_numbers(numbers, form) == ([*HOURS, NO_TIME, NO_TIME], None)


def exported_numbers(numbers, form):
    refusals = Refusals(torch.tensor(0))
    hours = hours_of_numbers(torch.tensor(numbers, dtype=torch.float64), form, refusals)
    return hour_of_week(hours).tolist(), [None, *Refusal][refusals.code]


@pytest.mark.parametrize("number", [2027022910, 2027013124, 2027130100, 1800201600, 20270131])
def test_a_number_of_another_form_than_its_columns_is_refused(number):
    with pytest.raises(CellError, match=f"{number} is no time of the form YYYYMMDDHH"):
        parse_hours(pa.array([2027123123, number]), ".", None, "YYYYMMDDHH")
    assert exported_numbers([2027123123], "YYYYMMDDHH") == ([4 * 24 + 23], None)
    assert exported_numbers([number], "YYYYMMDDHH")[1] is Refusal.DIGIT_TIME


@pytest.mark.parametrize("number", [3600, 27013123, 20270131, 202701312359, 20270131235959])
def test_a_number_that_is_no_unix_time_is_refused(number, tmp_path):
    with pytest.raises(UserError, match=f"line 205: column 'timestamp': {number} is no Unix time"):
        read_times(tmp_path, [*map(UNIX["seconds"], TIMES), str(number)], time=["timestamp"])
    assert exported_numbers([number], "Unix")[1] is Refusal.UNIX_TIME
