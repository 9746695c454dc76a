"""Files as Spark, Hive, PBXs, phones, tower databases and spreadsheets write them."""

import bz2
import io
import json
import lzma
import tarfile
import tomllib
import zipfile
from datetime import date, datetime, timedelta

import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from celltide.errors import CelltideError
from celltide.layout.migration import VERBATIM_IDS_KEY
from celltide.privacy.erasure_list import add_erased_pseudonyms
from celltide.records import CALL, DATA, MISSED
from celltide.settings import Settings
from streams.admin.load import load_table
from streams.jobs.quality.daily_stats import compute_daily_quality
from streams.runtime.ingest.pipeline import ingest_files
from streams.sources.aliases import resolve_aliases
from streams.sources.files import expand_paths, read_file
from streams.sources.formats import archives, lines
from streams.sources.inspection import describe_file
from streams.sources.parsed import IN, OUT
from streams.storage import reference_tables
from tests.support.engine_harness import create_namespace

EPOCH_S = 1_749_027_600  # 4 June 2025, 09:00 UTC, 11:00 in Rome
HEADER = "time,kind,caller,callee,duration\n"
ROME = Settings(timezone="Europe/Rome")


def read_records(path):
    return pl.concat(parsed.records for file in expand_paths([path]) for parsed in read_file(file, ROME, 2e9))


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def encode_parquet(columns, **options):
    pyarrow.parquet.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def inspect_text(tmp_path, text):
    """Return the report on `text`, and the format that it proposes."""
    report = list(describe_file(write_text(tmp_path / "cdr.csv", text), ROME, 2e9))
    draft = next(paragraph for paragraph in report if "[formats" in paragraph).partition("\n\n")[2]
    return "\n".join(report), tomllib.loads(draft)["formats"]["mine"]


def load_text(tmp_path, name, text, **settings):
    namespace = create_namespace(tmp_path / "db", **settings)
    messages = load_table(namespace, name, [write_text(tmp_path / "table", text)])[1]
    return reference_tables.read_table(namespace, name), " ".join(messages)


@pytest.mark.parametrize("span_minutes", [15, 30, 60])
def test_coarse_totals_need_a_span_and_are_shared_by_overlap(read_content, span_minutes):
    text = "area,time,sms_in\n" + "".join(
        f"3,{EPOCH_S + n * span_minutes * 60},{span_minutes}\n" for n in range(4)
    )
    with pytest.raises(CelltideError, match=f"span_minutes = {span_minutes} "):
        read_content(text)
    totals = read_content(text, mapping={"span_minutes": span_minutes}).totals
    assert set(totals.group_by(pl.col("time") // 600).agg(pl.sum("sms_in"))["sms_in"]) == {10}


@pytest.mark.parametrize(("is_int96", "expected_s"), [(True, EPOCH_S), (False, EPOCH_S - 7200)])
def test_int96_is_utc_and_other_naive_timestamps_are_local(read_content, is_int96, expected_s):
    columns = {"time": [datetime(2025, 6, 4, 9)], "kind": ["data"], "caller": ["x"]}
    data = encode_parquet(columns, use_deprecated_int96_timestamps=is_int96)
    assert read_content(data).records["time"].item() == expected_s


@pytest.mark.parametrize(
    ("header", "value", "mapping"),
    [
        ("time", "2025-06-04 11:00:00 CEST", {}),
        ("time", "2025-06-04 9:00:00 AM UTC", {}),
        ("time", "2025-06-04 14:45:00 Asia/Kathmandu", {}),
        ("time", "2025-06-04T05:00:00-04:00[America/New_York]", {}),
        ("time,TimeZone", "2025-06-04 10:00:00,Europe/London", {}),
        ("time,utc_offset", "2025-06-04 14:45:00,+05:45", {}),
        ("time,tz", "2025-06-04 11:00:00,", {}),
        ("time,tz", f"{EPOCH_S},Asia/Tokyo", {}),
        ("time,tz", "2025-06-04T09:00:00Z,Pacific Time", {}),
        ("time,tz", "2025-06-04 11:00:00,UTC", {"columns": {"timezone": []}}),
        ("start_utc", "2025-06-04 09:00:00", {"columns": {"time": "start_utc"}}),
        ("Time (GMT+3)", "2025-06-04 12:00:00", {"columns": {"time": "Time (GMT+3)"}}),
        ("time", "20250604090000Z", {"time_format": "%Y%m%d%H%M%SZ"}),
        ("time", str(EPOCH_S), {"time_format": "%s"}),
        ("time", "04|06|2025 14:45 +0545", {"time_format": "%d|%m|%Y %H:%M %z"}),
        ("time", "Wed Jun 04 09:00:00 GMT 2025", {"time_format": "%a %b %d %H:%M:%S %Z %Y"}),
        ("time", "2025-06-04 14:45:00", {"timezone": "+05:45"}),
    ],
)
def test_stated_time_zone_is_applied(read_content, header, value, mapping):
    parsed = read_content(f"kind,caller,{header}\ndata,x,{value}\n", mapping=mapping)
    assert parsed.records["time"].item() == EPOCH_S


@pytest.mark.parametrize("suffix", [" IST,", ",-300", ",Pacific Time"])
def test_local_time_in_an_unknown_zone_is_rejected(read_content, suffix):
    with pytest.raises(CelltideError, match="time zone is not"):
        read_content(f"kind,caller,time,tz\ndata,x,2025-06-04 09:00:00{suffix}\n")


@pytest.mark.parametrize(
    "content",
    [
        f"time,caller\n{EPOCH_S},x\n".encode(),
        json.dumps({"time": EPOCH_S, "caller": "x"}).encode(),
        encode_parquet({"time": [EPOCH_S], "caller": ["x"]}),
    ],
    ids=["CSV", "JSON", "Parquet"],
)
def test_partition_directories_are_columns(tmp_path, content):
    path = tmp_path / "set/kind=data/Cell=a%3A1/id=__HIVE_DEFAULT_PARTITION__/caller=y/000000_0"
    write_text(path, "").write_bytes(content)
    assert read_records(tmp_path / "set").select("kind", "cell", "id", "caller").rows() == [
        (DATA, "a:1", None, "x")
    ]


@pytest.mark.parametrize("mode", ["zip", "w", "w:gz", "w:bz2", "w:xz", "w:zst"])
def test_archive_is_read_like_a_directory(tmp_path, mode):
    members = {
        "day/kind=data/a.csv.bz2": bz2.compress(f"time,caller\n{EPOCH_S},a\n".encode()),
        "day/b.csv.xz": lzma.compress(f"{HEADER}{EPOCH_S},call,b,z,9\n".encode()),
        "c.parquet": encode_parquet({"time": [EPOCH_S], "kind": ["data"], "caller": ["c"]}),
        "__MACOSX/._c.parquet": b"\0\5\26\7",
    }
    path = tmp_path / "export"
    with zipfile.ZipFile(path, "w") if mode == "zip" else tarfile.open(path, mode) as archive:
        for name, data in members.items():
            if mode == "zip":
                archive.writestr(name, data)
            else:
                (entry := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    assert read_records(path)["caller"].to_list() == ["a", "b", "c"]


def test_oversized_or_truncated_archive_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_IN_MEMORY_BYTES", 1000)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", "\n" * 1_000_000)
    with pytest.raises(CelltideError, match="200 times its size"):
        expand_paths([path])
    (tmp_path / "b.zip").write_bytes(path.read_bytes()[:-30])
    with pytest.raises(CelltideError, match=r"archive .* truncated"):
        expand_paths([tmp_path / "b.zip"])


def test_sightings_get_a_mapping_and_match_no_headerless_format(read_content, tmp_path):
    text = "subscriber_id,event_datetime,event_date,tower_id\n" + "".join(
        f"8880000000{n},2025-06-04 11:0{n}:00,2025-06-04,5{n}\n" for n in range(2)
    )
    records = read_content(text, mapping=inspect_text(tmp_path, text)[1]).records
    assert records.select("kind", "caller", "cell").rows() == [
        (DATA, "88800000000", "50"),
        (DATA, "88800000001", "51"),
    ]


def test_file_without_a_header_gets_a_proposed_one(read_content, tmp_path):
    text = "PBX report\n2025-06-04;11:00:00;201;305;7;7;ANSWERED\n2025-06-04;11:09:00;201;306;0;0;BUSY\n"
    report, mapping = inspect_text(tmp_path, text)
    assert "no header" in report
    records = read_content(text, mapping=mapping).records
    assert records.select("time", "kind", "callee", "duration").rows() == [
        (EPOCH_S, CALL, "305", 7),
        (EPOCH_S + 540, MISSED, "306", 0),
    ]


@pytest.mark.parametrize("country", [None, "US"])
def test_placeholders_for_withheld_numbers_are_null(read_content, country):
    callers = ["-1", "-3", "-2.0", "+7378742833", "+266696687", "sip:Restricted", "No Caller ID"]
    callers += ["Anonymous <sip:anonymous@10.0.0.1>;tag=9", "sip:x@anonymous.invalid", "%2B8656696"]
    text = HEADER + "".join(f"{EPOCH_S},call,{caller},z,5\n" for caller in [*callers, "-15"])
    assert read_content(text, country=country).records["caller"].to_list() == [None] * len(callers) + ["-15"]


def test_wrapped_numbers_are_one_subscriber_unless_the_store_keeps_them_apart(tmp_path):
    forms = ["tel:+1-202-555-0123;ext=4", "Bo <sips:2025550123@a.example;user=phone>", "%2b12025550123"]
    forms += ["12,025,550,123", "'+12025550123", '="2025550123"', "\u202a+1 202\u2011555\u20110123\u202c"]
    ids, namespace = pl.Series([*forms, "sip:101@a.example"]), create_namespace(tmp_path / "db", country="US")
    assert resolve_aliases(namespace, ids).to_list() == ["+12025550123"] * len(forms) + [ids[-1]]
    namespace.meta[VERBATIM_IDS_KEY] = True
    assert resolve_aliases(namespace, ids).equals(ids)


def test_a_wrapped_number_on_the_erasure_list_stays_erased(tmp_path):
    namespace = create_namespace(tmp_path / "db", country="US", shards=1)
    add_erased_pseudonyms(namespace, [namespace.secret.compute_pseudonym("tel:+12025550123")])
    callers = ["tel:+12025550123", "tel:+12025550124", "sip:+12025550124@a.example"]
    path = write_text(tmp_path / "a.csv", HEADER + "".join(f"{EPOCH_S},call,{id},z,5\n" for id in callers))
    counts = ingest_files(namespace, [path])["records"]
    assert (counts["counted"], counts["duplicate"]) == (1, 1)


def format_asterisk_row(start, billsec, call_number, is_custom=False):
    fields = ["", "300", "700", "in", "300", "SIP/a-1", "SIP/b-2", "Dial", "", f"2025-06-04 {start}", "", ""]
    fields += [billsec, billsec, "ANSWERED" if billsec else "NO ANSWER", "DOCUMENTATION"]
    if is_custom:
        fields = [fields[4], *fields[1:4], *fields[5:], ""]
    return ",".join(map(str, [*fields, f"pbx-{EPOCH_S}.{call_number}" if call_number else "", ""])) + "\n"


@pytest.mark.parametrize("block_bytes", [1, 10_000])
def test_attempts_of_one_call_become_copies_of_one_record(read_content, monkeypatch, block_bytes):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 200)
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    rows = [("11:00:00", 0, 1), ("11:00:20", 30, 1), ("11:01:00", 0, 2), ("11:01:15", 0, 2)]
    records = read_content("".join(format_asterisk_row(*row) for row in rows), format="asterisk").records
    assert records.select(pl.col("time") - EPOCH_S, "kind", "duration").rows() == (
        [(20, CALL, 30)] * 2 + [(60, MISSED, 0)] * 2
    )


def test_asterisk_zone_comes_from_uniqueid_or_the_format(read_content):
    for start in ("09:00:00", "11:00:00"):
        assert read_content(format_asterisk_row(start, 5, 1), format="asterisk").records["time"][0] == EPOCH_S
    for row in (format_asterisk_row("09:00:00", 5, None), format_asterisk_row("05:00:00", 5, 1)):
        with pytest.raises(CelltideError, match="usegmtime"):
            read_content(row, format="asterisk")
    parsed = read_content(row, mapping={"like": "asterisk", "timezone": "America/New_York"})
    assert parsed.records["time"].item() == EPOCH_S


def test_cdr_custom_is_named_in_the_error_and_has_a_format(read_content):
    row = format_asterisk_row("11:00:00", 5, 1, is_custom=True)
    with pytest.raises(CelltideError, match="cdr_custom orders its columns differently"):
        read_content(row, format="asterisk")
    assert read_content(row, format="asterisk-custom").records.select("time", "duration").rows() == [
        (EPOCH_S, 5)
    ]


def test_closed_hours_and_weekends_are_no_gaps_but_a_lost_day_is(tmp_path):
    start = datetime(2025, 6, 2, 8)  # a Monday
    times = [start + timedelta(day, 60 * minute) for day in (0, 1, 2, 3, 4, 7, 9) for minute in range(600)]
    path = write_text(
        tmp_path / "a.csv", "time,kind,caller\n" + "".join(f"{time},data,x\n" for time in times)
    )
    ingest_files(namespace := create_namespace(tmp_path / "db", shards=1), [path])
    assert [day["gap_minutes"] for day in compute_daily_quality(namespace).values()] == [0] * 8 + [600, 0]


@pytest.mark.parametrize(
    "row", ['INTEGER,VARCHAR(9),"VARCHAR(50)",UNIQUEIDENTIFIER,int', "----,--,--,--,---"]
)
def test_row_of_column_types_is_no_record(read_content, row):
    assert len(read_content(f"{HEADER}{row}\n")) == 0
    parsed = read_content(f"{HEADER}{row}\n{EPOCH_S},call,a,b,3\n")
    assert (len(parsed), parsed.records["position"].item()) == (1, 3)


def test_path_enters_lists(read_content):
    legs = [{"party": {"number": "a"}}, {"party": {"number": "b"}}]
    mapping = {"columns": {"caller": "legs.0.party.number", "callee": "legs.-1.party.number"}}
    row = {"time": EPOCH_S, "kind": "sms", "legs": legs}
    for content in (json.dumps(row), encode_parquet({key: [value] for key, value in row.items()})):
        assert read_content(content, mapping=mapping).records.select("caller", "callee").rows() == [
            ("a", "b")
        ]


def test_flowkit_calls_with_start_time_and_empty_fields(read_content):
    rows = ["1,a,b,,2000.0", "1,b,a,True,2000.0", "2,a,c,,", "2,c,a,,"]
    text = "id,msisdn,msisdn_counterpart,outgoing,duration,start_time\n"
    records = read_content(text + "".join(f"{row},{EPOCH_S}\n" for row in rows), format="flowkit").records
    assert records.select("direction", "caller", "duration").rows() == [
        (IN, "b", 2000),
        (OUT, "b", 2000),
        (OUT, "a", 0),
        (IN, "a", 0),
    ]


def test_areas_are_named_by_the_finest_unique_name(tmp_path):
    ring = [[9, 45], [9.1, 45], [9.1, 45.1], [9, 45]]
    features = [
        {
            "properties": {"AREA": 1.5 + n, "ADM0_EN": "Land", "ADM1_EN": f"R{n}", "ADM2_EN": name},
            "geometry": {"type": "Polygon", "coordinates": [ring]},
        }
        for n, name in enumerate(["Eastby", "Westby"])
    ]
    table, messages = load_text(tmp_path, "grid", json.dumps({"features": features}))
    assert table["area"].to_list() == ["Eastby", "Westby"] and "adm2_en" in messages


@pytest.mark.parametrize(("second_id", "expected"), [(4, ["222 10 31 4", "222 10 32 4"]), (5, ["4", "5"])])
def test_cell_ids_are_qualified_if_they_repeat_across_location_areas(tmp_path, second_id, expected):
    text = f"mcc,mnc,lac,cid,lat,lon\n222,10,31,4,45.4,9.1\n222,10,32,{second_id},45.5,9.2\n"
    assert sorted(load_text(tmp_path, "cells", text)[0]["cell"]) == expected


def test_an_invalid_label_leaves_the_others(tmp_path):
    table, messages = load_text(tmp_path, "labels", "subscriber,age,gender\na1,41,declined\nb2,old,m\n")
    assert set(table.select("age", "gender").rows()) == {(41, None), (None, "male")}
    assert "(line 2): gender" in messages and "(line 3): age" in messages


def test_serial_and_zoned_birth_dates(tmp_path):
    formats = {"sheet": {"time_origin": "1899-12-30", "time_unit": "days"}}
    text = "subscriber,birth_date\na1,25569\nb2,1960-05-01\nc3,1999-12-31T23:00:00Z\nd4,20000.0\n"
    table = load_text(tmp_path, "labels", text, format="sheet", formats=formats)[0]
    assert sorted(table["birth_date"]) == [
        date(1954, 10, 3),
        date(1960, 5, 1),
        date(1970, 1, 1),
        date(2000, 1, 1),
    ]


@pytest.mark.parametrize("zone", ["Europe/Rome", "Asia/Kolkata", "Asia/Kathmandu", "Pacific/Chatham"])
def test_quality_lists_the_same_days_at_any_utc_offset(tmp_path, zone):
    times = ["2025-06-02 00:02", "2025-06-02 23:58", "2025-06-03 00:01", "2025-06-04 00:03"]
    path = write_text(
        tmp_path / "a.csv", "time,kind,caller\n" + "".join(f"{time},data,x\n" for time in times)
    )
    ingest_files(namespace := create_namespace(tmp_path / "db", shards=1, timezone=zone), [path])
    assert [(day["date"], day["data"]) for day in compute_daily_quality(namespace).values()] == [
        ("2025-06-02", 2),
        ("2025-06-03", 1),
        ("2025-06-04", 1),
    ]
