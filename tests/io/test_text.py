import csv
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pointup.cloud import PointCloud
from pointup.errors import ReadError
from pointup.io import registry

POINTS = [[1000.5, -2.25, 3], [4, 5.125, -0.5]]
CLEAN = "1000.5 -2.25 3\n4 5.125 -0.5\n"
COMMAS = CLEAN.replace(" ", ",")
GERMAN = CLEAN.replace(" ", ";").replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        COMMAS,
        GERMAN,
        CLEAN.replace(" ", ", "),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\t\t"),
        CLEAN.replace(" ", "|"),
        CLEAN.replace(" ", "   ").replace("\n", " \n  "),
        CLEAN.replace(".", ","),
        CLEAN.replace(".", ",").replace(" ", "\t"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n# a remark\n"),
        CLEAN.replace("-", "\N{MINUS SIGN}"),
        CLEAN.strip(),
        COMMAS.replace("\n", ",,\n,,,,\n"),
        "\ufeff" + CLEAN,
        "2\n" + CLEAN,
        "Scan of the north wall, 2nd floor\n\n" + CLEAN,
        "Höhe\n".encode("cp1252") + CLEAN.encode(),
        "\ufeffX,Y,Z\r\n" + COMMAS,
        "# the columns are x y z in metres\n" + CLEAN,
        "//X Y Z\n2\n" + CLEAN,
        "x (m) y (m) z (m)\n" + CLEAN,
        "sep=;\nEasting [m];Northing [m];Elevation [m]\n" + GERMAN,
        "Site 4,,\nx,y,z\n" + COMMAS + "x,y,z\n",
        '"x","y","z"\n"1000,5","-2,25","3"\n"4","5,125","-0,5"\n',
        "z,y,x\n3,-2.25,1.0005e3\n-.5,+5.125,4\n",
    ],
)
def test_text_variants_equal_clean_table(text, read_content):
    cloud = read_content("a.txt", text)
    assert_array_equal(cloud.points, POINTS)
    assert not cloud.attributes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "\n7 8\n", "line 4 has 2 values, not 3"),
        (CLEAN + "7 8 9 10\n", "line 3 has 4 values, not 3"),
        (CLEAN + "7 eight 9\n", "line 3, column 2: 'eight' is not a number"),
        ("(7) (8) 9\n" + CLEAN, r"line 1, column 1: '\(7\)'"),
        ("1,5,2,25,3,0\n", "commas in line 1 .* decimal marks"),
        ("x,y,z\n1,5,2,25,3,0\n", "line 2 has 6 values under 3 names"),
        ("x;y;z\n1,5;2;3\n1.000;2;3\n", "line 3.*thousands separators"),
        ("1,000\t2.5\t3\n", "thousands separator"),
        ("7 1.5 2 3\n8 4 5 6\n9 7 8 9\n", "--columns id,x,y,z"),
        ("north,east_,up\n" + COMMAS, "lack x, y or z; name them with --columns"),
        ("1 2\n3 4\n", "2 columns"),
        ("3\n" + CLEAN, "declares 3 points, and it holds 2"),
        ("1\n" + CLEAN, "declares 1 points, and it holds 2"),
        ("1\n2\n3\n", "no rows of x, y and z"),
        ("Dear reader\n", "no rows of x, y and z"),
        ('x,y,z,note\n1,2,3,"two\n4,5,6,lines\n', "line 2 has a quote"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        pytest.param("1 " * 60_000, "limit of 100,000 characters", id="long line"),
    ],
)
def test_text_rejects_ambiguous_table_with_cause(text, cause, read_content):
    with pytest.raises(ReadError, match=cause):
        read_content("a.txt", text)


@pytest.mark.parametrize("cell", ["", "nan", "inf", "n/a", "#DIV/0!"])
def test_text_counts_rows_with_missing_coordinate(cell, read_content):
    cloud = read_content("a.csv", f"x,y,z\n{cell},1,2\n{COMMAS}")
    assert_array_equal(cloud.points, POINTS)
    assert "1 of 3" in cloud.notes[0]


def test_text_keeps_strings_and_dialect(read_content, write_cloud):
    text = "Point ID;X;Y;Z;Code\nP1;1000,5;-2,25;3;oak, old\nP2;4;5,125;-0,5;\nTotal;1004,5;2,875;2,5;\n"
    cloud = read_content("a.csv", text)
    assert_array_equal(cloud.points, POINTS)
    assert write_cloud(".csv", cloud)[0].read_text().splitlines()[:2] == [
        '"Point ID";X;Y;Z;Code',
        "P1;1000,5;-2,25;3;oak, old",
    ]


def test_text_consecutive_tabs_under_names_are_empty_cell(read_content):
    cloud = read_content("a.txt", "id\tnote\tx\ty\tz\n1\t\t1000.5\t-2.25\t3\n2\told oak\t4\t5.125\t-0.5\n")
    assert_array_equal(cloud.points, POINTS)
    assert list(cloud.attributes["note"]) == ["", "old oak"]


def test_text_keeps_nanosecond_timestamps(read_content):
    assert read_content("a.csv", "x,y,z,t\n1,2,3,1700000000123456789\n").attributes["t"] == [
        1700000000123456789
    ]


def test_text_longitude_latitude_imply_geographic_crs(read_content):
    cloud = read_content("a.csv", "Latitude,Longitude,Altitude\n60.5,10.25,3\n")
    assert_array_equal(cloud.points, [[10.25, 60.5, 3]])
    assert cloud.crs.startswith("GEOGCS")


def test_columns_option_names_numeric_table(read_content, write_cloud, add_generated_points):
    cloud = read_content("a.xyz", "7 1.5 2 3\n8 4 5 6\n9 7 8 9\n", columns="id,y,x,z")
    assert_array_equal(cloud.points[0], [2, 1.5, 3])
    path, _ = write_cloud(".xyz", add_generated_points(cloud))
    assert_array_equal(np.loadtxt(path)[0], [7, 1.5, 2, 3])
    assert_array_equal(registry.read(path).points[:3], cloud.points)
    with pytest.raises(ReadError, match="has 3 columns, and --columns names 4"):
        read_content("b.xyz", CLEAN, columns="x,y,z,intensity")


def test_columns_option_names_table_with_strings(read_content):
    cloud = read_content(
        "a.csv", "P1,1,2,3,oak,a,b\nP2,4,5,6, old ash,c,d\n", columns="id,x,y,z,kind,from,to"
    )
    assert_array_equal(cloud.points, [[1, 2, 3], [4, 5, 6]])
    assert list(cloud.attributes["kind"]) == ["oak", "old ash"]


def test_pts_reads_several_scans(read_content, write_cloud):
    cloud = read_content("a.pts", "1\n1 2 3 90 200 10 10\n1\n4 5 6 80 10 200 30\n")
    assert_array_equal(cloud.attributes["intensity"], [90, 80])
    assert write_cloud(".pts", cloud)[0].read_text() == "2\n1 2 3 90 200 10 10\n4 5 6 80 10 200 30\n"


def test_text_with_names_gains_synthetic_column(read_content, write_cloud, add_generated_points):
    path, _ = write_cloud(".txt", add_generated_points(read_content("a.txt", "X,Y,Z\n" + COMMAS)))
    assert path.read_text().startswith("X,Y,Z,synthetic\n1000.5,-2.25,3,0\n")


@pytest.mark.parametrize(
    "cells",
    [
        [b"007", b"010"],
        [b"7"] * 300 + [b"007"],
        [b"1700000000123456789", b""],
        [b"18446744073709551615", b"1"],
        [b"1700000000.123456789", b"NA"],
        [b"1.290", b"1e5", b"+5", b"1.10", b"1.1"],
        [b"B\xe4ume", b"\x8f\x5c\x95\xb6", b"oak "],
        [b'"a;b"', b'"two\nlines"', b'"5"" pipe"'],
    ],
    ids=lambda cells: repr(cells[-1]),
)
@pytest.mark.parametrize("coordinates", [b"1.500;2;-3.0e0", b"1,500;2,25;-3"])
def test_text_keeps_cells_as_typed(cells, coordinates, read_content, write_cloud, add_generated_points):
    expected = b"x;y;z;H\xf6he\n" + b"".join(coordinates + b";" + cell + b"\n" for cell in cells)
    cloud = read_content("a.csv", expected)
    assert write_cloud(".csv", cloud)[0].read_bytes() == expected
    dense_rows = write_cloud(".csv", add_generated_points(cloud))[0].read_bytes()
    assert all(coordinates + b";" + cell + b";0\n" in dense_rows for cell in cells)


def test_text_writes_values_edited_in_place(read_content, write_cloud):
    cloud = read_content("a.csv", "x,y,z\nnan,0,0\n1.50,2.50,3.50\n4.50,5.50,6.50\n")
    cloud.points[0, 2] += 1
    assert write_cloud(".csv", cloud)[0].read_text() == "x,y,z\n1.50,2.50,4.5\n4.50,5.50,6.50\n"


def test_text_keeps_zero_padded_codes_in_other_formats(read_content, write_cloud):
    path, _ = write_cloud(".npz", read_content("a.csv", "x,y,z,code\n1,2,3,007\n4,5,6,12\n"))
    assert registry.read(path).attributes["code"].tolist() == ["007", "12"]


def test_text_memory_follows_file_size(read_content, write_cloud):
    text = "x,y,z,remark\n1,2,3," + "a" * 5000 + "\n" + "1.5,2.5,3.5,ok\n" * 5000
    tracemalloc.start()
    cloud = read_content("a.csv", text)
    notes = [write_cloud(suffix, cloud)[1] for suffix in (".csv", ".npz")]
    peak_size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_size < 100 * len(text)  # padding every cell would take 1,250 times the file
    assert notes == ["", "dropped, as this .npz file cannot store them: remark"]


def test_text_escapes_formulas_and_not_numbers(write_cloud):
    cells = ["=1+2", "@SUM(A1)", "+cmd", "-2+3", " =1", "-2.5", "-", "a=b"]
    path, notes = write_cloud(".csv", PointCloud(np.zeros((8, 3)), {"=label": np.array(cells)}))
    actual = [row[3] for row in csv.reader(path.read_text().splitlines())]
    assert actual == ["'=label", *("'" + cell for cell in cells[:5]), *cells[5:]]
    assert "formula" in notes


@pytest.mark.parametrize(
    "row", ['"1,000.5",-2.25,3', "1.000,5;-2,25;3", "1'000.5;-2.25;3", "1 000,5;-2,25;3"]
)
def test_text_reads_unambiguous_thousands_separators(row, read_content):
    assert_array_equal(read_content("a.csv", row).points, POINTS[:1])


@pytest.mark.parametrize("prefix", ["Points_m_XYZ:", "Points:", "Points_"])
def test_text_reads_paraview_names(prefix, read_content):
    text = f'"laser_id","{prefix}0","{prefix}1","{prefix}2"\n7,1000.5,-2.25,3\n'
    assert_array_equal(read_content("a.csv", text).points, POINTS[:1])


def test_text_rows_may_omit_trailing_words(read_content):
    cloud = read_content("a.csv", "x,y,z,classification\n1000.5,-2.25,3,ground\n4,5.125,-0.5\n")
    assert cloud.attributes["classification"].tolist() == ["ground", ""]


@pytest.mark.parametrize("line", ["# P2,1,2,3", "Total,1,2,3", "id,x,y,z", ",,,"])
def test_text_skips_irregular_line_beyond_sample(line, read_content):
    assert len(read_content("a.csv", "id,x,y,z\n" + "P1,1.5,2,3\n" * 300 + line + "\n")) == 300


@pytest.mark.parametrize("value", ["1e30", "-3.4028235e38"])
def test_text_drops_no_data_rows(value, read_content):
    cloud = read_content("a.xyz", f"1 1 {value}\n{CLEAN}")
    assert_array_equal(cloud.points, POINTS)
    assert "1 of 3" in cloud.notes[0]


def test_text_delimiter_is_not_taken_from_a_text_cell(read_content):
    cloud = read_content("a.csv", "x,y,z,tags\n1,2,3,a;b;c\n")
    assert cloud.attributes["tags"].tolist() == ["a;b;c"]


def test_text_reports_comments_among_points(read_content):
    cloud = read_content("a.csv", "id,x,y,z\nA,1,2,3\n#2,4,5,6\n#3,7,8,9\n")
    assert (len(cloud), len(cloud.notes)) == (1, 1)


def test_text_reads_fraction_after_many_integers(read_content):
    cloud = read_content("a.xyz", "1 2 0\n" * 300 + "1 2 0.5\n")
    assert cloud.points[-1].tolist() == [1, 2, 0.5]
