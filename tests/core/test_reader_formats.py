import bz2
import gzip
import lzma
import zipfile
from compression import zstd
from datetime import date, datetime, time, timedelta

import h5py
import numpy as np
import polars as pl
import pytest
import scipy.io
from numpy.testing import assert_array_equal

from mbrl import InputError
from mbrl.readers.formats import decode_file, limits

NAMES = ["level", "valve"]
TEXT = "time,level,valve\n0,5000000.25,-0.5\n1,1.5,0.25\n2,2.5,1\n"
VALUES = [[0, 1, 2], [5000000.25, 1.5, 2.5], [-0.5, 0.25, 1]]
NAN = np.nan


@pytest.fixture
def decode(tmp_path):
    def decode(contents, column_names=NAMES, file_name="log.csv"):
        path = tmp_path / file_name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        (table,) = decode_file(path, column_names)
        return table

    return decode


@pytest.fixture
def read_seconds(decode):
    def read_seconds(cells, header="time", date_name=None):
        table = decode(f"{header};level\n" + "".join(f"{cell};1\n" for cell in cells))
        times = table.read_times("time", date_name)
        return ((times - times[0]) / np.timedelta64(1, "s")).tolist()

    return read_seconds


def read_columns(table):
    return [table.read_numbers(name).tolist() for name in table.column_names]


def get_invalid_rows(table):
    return {cause: rows.tolist() for cause, rows in table.invalid_rows.items()}


EQUIVALENT_TEXTS = {
    "pipes": TEXT.replace(",", "|"),
    "decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": TEXT.replace(",", "\t").replace(".", ","),
    "runs of spaces": "  " + TEXT.replace(",", "   ").replace("\n", " \n "),
    "savetxt": "# recorded on the second rig\n# " + TEXT.replace(",", " "),
    "all quoted": '"' + TEXT.replace(",", '" , "').replace("\n", '"\n"')[:-1],
    "title": 'sep=,\n"Rig 7,,\nRate,100\nOperator,Ann,Bob\n\n' + TEXT,
    "comments": TEXT.replace("\n1,", '\n# valve "B, replaced\n%note\n#Paused, 5 s\n1,'),
    "units row": TEXT.replace("valve\n", "valve\ns,m,1\n"),
    "trailing separators": TEXT.replace("\n", ",\n").replace("valve,", "valve"),
    "thousands separators": TEXT.replace("5000000.25", '"5,000,000.25"'),
    "zeros after the last line": TEXT + "\0" * 9,
    "no final newline": TEXT.rstrip(),
}


@pytest.mark.parametrize("column_names", [NAMES, []])
@pytest.mark.parametrize("form", EQUIVALENT_TEXTS)
def test_dialects_decode_identically(decode, form, column_names):
    table = decode(EQUIVALENT_TEXTS[form], column_names)
    assert table.column_names == ("time", "level", "valve")
    assert (read_columns(table), table.invalid_rows) == (VALUES, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_keep_names(decode, encoding):
    table = decode("Höhe (°C);Ventil €\r\n1,5;2\r\n".encode(encoding), [])
    assert (table.column_names, read_columns(table)) == (("Höhe (°C)", "Ventil €"), [[1.5], [2]])


@pytest.mark.parametrize(
    ("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)]
)
def test_compressed_text_decodes_within_the_size_limit(decode, monkeypatch, suffix, module):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    assert read_columns(decode(module.compress(TEXT.encode()), NAMES, f"a.CSV.{suffix}")) == VALUES
    with pytest.raises(InputError, match="the limit for one file"):
        decode(module.compress(TEXT.encode() * 100), NAMES, f"a.csv.{suffix}")


def test_zip_archive_with_one_table_decodes(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "log.csv.zip", "w") as archive:
        archive.writestr("log.csv", TEXT)
    assert read_columns(decode_file(path)[0]) == VALUES


@pytest.mark.parametrize(
    ("text", "units"),
    [
        ("t,level\n[ms],(m)\n0,1\n", {"t": "ms", "level": "m"}),
        ("t [ms] level (m) q[0]\n0 1 2\n", {"t [ms]": "ms", "level (m)": "m"}),
        ('"level\n(m)",valve\n1,2\n', {"level\n(m)": "m"}),
        ("%time,field.x\n1700000000000000000,1\n", {"%time": "ns"}),
    ],
)
def test_units_come_from_a_row_or_a_name(decode, text, units):
    table = decode(text, [])
    assert (table.units, len(table.row_numbers)) == (units, 1)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("date time level\n2024-01-31 12:00:00 7\n", ("date", "time", "level")),
        ("time level\n2024-01-31 12:00:00 7\n", ("time", "level")),
        ("valve opening  water level\n-1 7\n", ("valve opening", "water level")),
    ],
)
def test_space_separated_cells_may_contain_spaces(decode, text, names):
    table = decode(text, names[-1:])
    assert (table.column_names, table.read_numbers(names[-1]).tolist()) == (names, [7])


@pytest.mark.parametrize("title", ["", "Step test\n"])
@pytest.mark.parametrize("separator", [",", " "])
def test_columns_without_a_header_are_named_by_index(decode, title, separator):
    table = decode(title + TEXT.partition("\n")[2].replace(",", separator), ["1"])
    assert (table.has_header, table.column_names) == (False, ("0", "1", "2"))
    assert read_columns(table) == VALUES


@pytest.mark.parametrize("header", ["0,1,2", ",0,1", "400,401,402"])
def test_header_may_consist_of_numbers(decode, header):
    name = header.split(",")[-1]
    assert decode(f"{header}\n0,0.5,1.5\n", [name]).read_numbers(name).tolist() == [1.5]


def test_first_cell_may_start_with_a_comment_marker(decode):
    table = decode("trial,level\n#run1,1\n#N/A,2\n# run2,3\n")
    assert table.read_numbers("level").tolist() == [1, 2]


def test_wide_table_decodes(decode):
    names = [f"spectrometer_bin_{index:05}" for index in range(9000)]
    table = decode("\t".join(names) + "\n" + "\t".join(map(str, range(9000))), names[-1:])
    assert table.read_numbers(names[-1]).tolist() == [8999]
    with pytest.raises(InputError, match="10,001 columns"):
        decode("level" + ",x" * 10_000)


def test_repeated_column_must_be_identical(decode):
    table = decode("level,valve,level,valve\n1,2,1,2\n3,4,3,5\n")
    assert table.read_numbers("level").tolist() == [1, 3]
    with pytest.raises(InputError, match="2 columns called 'valve'"):
        table.read_numbers("valve")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("5,50\n", "a row with missing cells"),
        ("5,50,12,0.25\n", "a row with extra cells"),
        ("time,level,valve\n", "a repeated header"),
        ("5,50", "a truncated last line"),
        ("5,50,0.2", "a truncated last line"),
        ("5,50,1e-", "a truncated last line"),
        ('5,50,"0.2', "a truncated last line"),
    ],
)
def test_damaged_row_is_marked_and_not_read(decode, line, cause):
    table = decode("time,level,valve\n" + "0,1,0.25\n" * 5 + line)
    assert (get_invalid_rows(table), table.describe_row(5)) == ({cause: [5]}, "line 7")
    assert_array_equal(table.read_numbers("level"), [1] * 5 + [NAN])
    assert table.read_labels("time").tolist() == [0] * 6


@pytest.mark.parametrize(
    ("header", "line"), [("level,valve,note", "1,5,2,"), ("level,valve", "2,")]
)
def test_shift_is_marked_where_rows_end_with_an_empty_cell(decode, header, line):
    table = decode(f"{header}\n1,2,\n{line}\n3,4,\n")
    assert_array_equal(table.read_numbers("level"), [1, NAN, 3])


def test_nanosecond_timestamps_stay_exact(decode):
    table = decode("time,level\n1700000000000000001,1\n1700000000000000002,2\n")
    assert table.read_times("time").tolist() == [1700000000000000001, 1700000000000000002]
    assert table.read_times("level") is None


def test_accepted_short_row_is_read(decode):
    table = decode("level,valve\n1,0\n2\n3,0\n4,0\n5\n")
    table.accept_short_rows(np.arange(5) == 4)
    assert_array_equal(table.read_numbers("level"), [1, NAN, 3, 4, 5])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("12 rpm", "line 4, column 'level': '12 rpm' is not a number"),
        ('12"', "line 4, column 'level': '12\"' is not a number"),
        ('"1,234"', "line 4, column 'level': '1,234' can be read in more than one way"),
        ('"12', "line 4, has a stray quote"),
    ],
)
def test_inexact_cell_is_refused_with_its_line(decode, cell, message):
    with pytest.raises(InputError, match=message):
        decode(f'level,note\n0.5,"a\nb"\n{cell},c\n2,d\n').read_numbers("level")


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%dT%H:%M:%S.%f+01:00",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y%m%dT%H%M%SZ",
        "%Y-%m-%d_%H-%M-%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%y %I:%M:%S %p",
        "%y-%m-%d %H:%M:%S",
        "%d.%m.%Y, %H:%M:%S,000",
        "%d-%b-%Y %H:%M:%S",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%B %d, %Y %I:%M:%S %p",
        "%H:%M:%S",
        "%I:%M:%S %p",
    ],
)
def test_time_formats_continue_across_midnight(read_seconds, time_format):
    times = [datetime(2024, 3, 4, 23, 59) + timedelta(seconds=30 * index) for index in range(4)]
    assert read_seconds(x.strftime(time_format) for x in times) == [0, 30, 60, 90]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["59:59.5", "00:00", "00:00.5"], [0, 0.5, 1]),
        (["08:00", "08:15"], [0, 900]),
        (["0 days 23:00:00", "1 days 00:00:00"], [0, 3600]),
        (["PT0S", "PT1M0.5S"], [0, 60.5]),
        (["0:00:00", "0:00:01", "0:00:00"], [0, 1, 0]),
        (["30-SEP-2024 23:59", "01-OCT-2024 00:00"], [0, 60]),
        (["12/01/24", "13/01/24"], [0, 86400]),
    ],
)
def test_clocks_and_durations_convert(read_seconds, cells, expected):
    assert read_seconds(cells) == expected


def test_date_column_is_added_to_the_time_of_day(read_seconds):
    cells = ["04/03/2024;23:59:58", ";23:59:59", "05/03/2024;00:00:00", "06/03/2024;00:00:01"]
    assert read_seconds(cells, "date;time", "date") == [0, 1, 2, 86403]


def test_dates_that_may_be_daily_or_monthly_are_refused(read_seconds):
    with pytest.raises(InputError, match=r"line 3.*'02/02/2024' may have the day or the month"):
        read_seconds(["01/02/2024", "02/02/2024", "03/02/2024"])


def test_parquet_keeps_precision_lists_structs_and_times(tmp_path):
    columns = {
        "q": [[5000000.25, 1.0], None],
        "pose": [{"x": 1.0}, {"x": 2.0}],
        "date": [date(2024, 3, 4), date(2024, 3, 5)],
        "time": [time(23, 59, 59), time(0)],
    }
    pl.DataFrame(columns).write_parquet(tmp_path / "log.parquet")
    (table,) = decode_file(tmp_path / "log.parquet")
    assert_array_equal(table.read_numbers("q"), [[5000000.25, 1], [NAN, NAN]])
    assert table.read_numbers("pose.x").tolist() == [1, 2]
    expected = np.array(["2024-03-04T23:59:59", "2024-03-05"], "datetime64[ns]")
    assert_array_equal(table.read_times("time", "date"), expected)


def write_workbook(path, sheets):
    """Write a minimal XLSX file with the rows of each of `sheets`, by name."""
    schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def format_cell(reference, value):
        if isinstance(value, str):
            return f'<c r="{reference}" t="inlineStr"><is><t>{value}</t></is></c>'
        return f'<c r="{reference}"><v>{value!r}</v></c>'

    with zipfile.ZipFile(path, "w") as archive:
        entries = links = ""
        for index, (name, rows) in enumerate(sheets.items(), 1):
            entries += f'<sheet name="{name}" sheetId="{index}" r:id="r{index}"/>'
            links += f'<Relationship Id="r{index}" Type="{schema}/worksheet" '
            links += f'Target="worksheets/{index}.xml"/>'
            data = "".join(
                f'<row r="{number}">'
                + "".join(format_cell(f"{'ABC'[i]}{number}", x) for i, x in enumerate(row))
                + "</row>"
                for number, row in enumerate(rows, 1)
            )
            sheet = f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            archive.writestr(f"xl/worksheets/{index}.xml", sheet)
        workbook = f'<workbook xmlns:r="{schema}"><sheets>{entries}</sheets></workbook>'
        archive.writestr("xl/workbook.xml", workbook)
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root = f'<Relationship Id="r" Type="{schema}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")


def test_workbook_gives_exact_numbers_for_each_sheet(tmp_path):
    rows = [[], ["Rig 7"], NAMES, ["m", "%"], [1.2345678912345e-11, 1], [], [2, "0.5"]]
    write_workbook(path := tmp_path / "log.xlsx", {"A": rows, "B": [], "C": [*rows, [3, "open"]]})
    first, second = decode_file(path, NAMES)
    assert (first.name, first.units) == ("A", {"level": "m", "valve": "%"})
    assert read_columns(first) == [[1.2345678912345e-11, 2], [1, 0.5]]
    with pytest.raises(InputError, match="C, row 8, column 'valve': 'open' is not a number"):
        second.read_numbers("valve")


def test_npz_loads_only_the_arrays_that_are_read(tmp_path):
    np.savez(tmp_path / "log.npz", x=np.float64([[0.1, 2]]), ids=["b", "a", "b"], info=[{}])
    (table,) = decode_file(tmp_path / "log.npz")
    assert (table.get_shape("x"), table.read_numbers("x").tolist()) == ((1, 2), [[0.1, 2]])
    assert table.read_labels("ids").tolist() == [0, 1, 0]
    with pytest.raises(InputError, match=r"log\.npz.*Object arrays cannot be loaded"):
        table.read_numbers("info")


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_matlab_vectors_matrices_and_structs_decode(tmp_path, version):
    path, matrix = tmp_path / "log.mat", np.arange(6.0).reshape(3, 2)
    if version == "5":
        scipy.io.savemat(path, {"t": [0, 1, 2], "rig": {"y": matrix}}, do_compression=True)
    else:
        with h5py.File(path, "w", userblock_size=512) as file:
            file.update({"t": [[0], [1], [2]], "rig/y": matrix.T})
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")
    root, group = decode_file(path)
    assert root.read_numbers("t").tolist() == [0, 1, 2]
    assert_array_equal(root.read_numbers("rig/y"), matrix)
    assert (group.name, group.get_shape("y")) == ("rig", (3, 2))


def test_matlab_struct_array_gives_one_group_for_each_element(tmp_path):
    trials = np.array([([1.0, 2.0],), ([3.0, 4.0, 5.0],)], [("y", object)])
    scipy.io.savemat(tmp_path / "log.mat", {"trials": trials})
    groups = {table.name: read_columns(table) for table in decode_file(tmp_path / "log.mat")[2:]}
    assert groups == {"trials/1": [[1, 2]], "trials/2": [[3, 4, 5]]}


@pytest.mark.parametrize("suffix", ["npz", "mat", "xlsx"])
def test_size_limit_applies_to_decompressed_data(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    path, arrays = tmp_path / f"log.{suffix}", {"level": np.zeros(10_000)}
    if suffix == "mat":
        scipy.io.savemat(path, arrays, do_compression=True)
    else:
        with path.open("wb") as file:
            np.savez_compressed(file, **arrays)
    with pytest.raises(InputError, match="the limit for one file"):
        decode_file(path)[0].read_numbers("level")


def test_hdf5_groups_and_links_inside_the_file_decode(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = [9.0]
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update({"demo_10/x": [1.0], "demo_2/x": [2.0]})
        file["demo_2"].attrs["rate"] = 20
        file["hard"], file["soft"] = file["demo_2/x"], h5py.SoftLink("/demo_10/x")
        file["cycle"], file["demo_2/parent"] = h5py.SoftLink("/cycle"), file["/"]
        file["external"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
        file["indirect"] = h5py.SoftLink("/external/x")
        file["records"] = np.array([(3.0, 4)], [("a", "f8"), ("b", "i4")])
    root, *groups = decode_file(tmp_path / "log.h5")
    assert [group.name for group in groups] == ["demo_2", "demo_10", "records"]
    assert (read_columns(groups[0]), groups[0].metadata) == ([[2]], {"rate": 20})
    assert [root.read_numbers(name)[0] for name in ("hard", "soft", "records/b")] == [2, 1, 4]
    for name in ("external", "indirect", "cycle"):
        with pytest.raises(InputError, match=f"'{name}' is virtual or external"):
            root.read_numbers(name)


def test_hdf5_rows_that_were_never_written_are_marked(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.create_dataset("level", (12, 2), "f4", chunks=(4, 1))[:6] = 1
        file.create_dataset("reward", (12,), "f4", chunks=(4,))[:6] = 0
        file.create_dataset("done", (12,), bool, chunks=(2,))[5] = True
    (table,) = decode_file(tmp_path / "log.h5")
    assert table.read_numbers("done").nonzero()[0].tolist() == [5]
    assert_array_equal(table.read_numbers("reward"), [0] * 6 + [NAN] * 6)
    assert get_invalid_rows(table) == {"unwritten rows": list(range(6, 12))}
