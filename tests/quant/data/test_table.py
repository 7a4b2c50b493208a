import csv
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.data import describe
from quant.data.feeding import open_samples
from tests.quant.data.helpers import opened, refusal, stacked, taking

VALUES = np.array([[1.5, -2, 1200.25], [0.125, 4, 5], [7, 8.5, -9]], np.float32)
CLEAN = "1.5,-2,1200.25\n0.125,4,5\n7,8.5,-9\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
MODEL = taking(1, 3)


def written(folder, text, encoding="utf-8"):
    (folder / "upload").write_bytes(text.encode(encoding))
    return folder / "upload"


def each_line(pattern):
    return "".join(pattern.format(line, n) + "\n" for n, line in enumerate(CLEAN.split()))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace(",", ", "),
        "# a b c\n" + CLEAN.replace(",", "  "),
        "sep=;\n" + EUROPEAN,
        "Run 7, May 2024;;\n\nTemp, °C;b;c\nm/s;g;g\n" + EUROPEAN.replace("1200", "1.200"),
        "Exported,2024\nx,y,z\n" + CLEAN,
        "Measurements\n" + EUROPEAN.replace(";", "\t").replace("1200", "1\u00a0200"),
        CLEAN.replace("1200.25", '"1,200.25"').replace("-", "\u2212"),
        "0,1,2\n" + CLEAN.replace("7,", "7.0,"),
        ",0,1,2\n" + each_line("{1},{0}"),
        ",a,b,c\n" + each_line("{1},{0}"),
        "time,x,y,z\n" + each_line("{1},{0}"),
        "when,a,b,c,note\n" + each_line("2024-01-0{1} 10:00,{0},a; b"),
        each_line(",{0},"),
        "a,b,c\n" + CLEAN.replace("7,", "a,b,c\n# a pause\n7,"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    assert_array_equal(stacked(written(tmp_path, text), MODEL), VALUES)


def test_a_sample_that_happens_to_count_up_is_kept(tmp_path):
    assert len(opened(written(tmp_path, "1;2;3\n0,5;1,5;2,5\n"), MODEL)) == 2


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    assert_array_equal(stacked(written(tmp_path, "°C;é;ü\n" + EUROPEAN, encoding), MODEL), VALUES)


@pytest.mark.parametrize("seed", range(60))
def test_any_dialect_gives_the_numbers_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = random.normal(0, 10 ** random.uniform(-6, 6), random.integers(2, [90, 9]))
    delimiter, mark = random.choice([",.", ",,", ";.", ";,", "\t.", "\t,", "|."])
    text = io.StringIO()
    quoting = random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]).item()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([["Log of 3 May"], []] * random.integers(2))
    writer.writerows([[f"f{n}" for n in range(values.shape[1])]] * random.integers(2))
    writer.writerows([repr(value).replace(".", mark) for value in row] for row in values.tolist())
    read = stacked(written(tmp_path, text.getvalue()), taking(1, values.shape[1]))
    assert_array_equal(read, values.astype(np.float32))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1.234;2;3\n4;5.678;6\n", ["Line 1", "'1.234'", "decimals or thousands"]),
        ('"1,234",2,3\n4,5,6\n', ["Line 1", "decimals or thousands"]),
        ("0,5;2;3\n4;0.5;6\n", ["Line 2", "'0.5'", "decimal mark"]),
        ("0,1,2\n3,4,5\n6,7,8\n", ["Line 1", "header or a sample"]),
        ("1,5,2,5,3,5\n4,5,5,5,6,5\n", ["needs 3", "has 6", "Decimal commas"]),
        (CLEAN.replace("1.5", "n/a"), ["Line 1", "'n/a'", "column 1"]),
        ("a,b,c\n" + CLEAN.replace("8.5", ""), ["Line 4", "nothing", "column 'b'"]),
        (CLEAN.replace("8.5", "NaN"), ["Line 3", "'NaN'"]),
        (CLEAN.replace("7,", "#N/A,"), ["Line 3", "#N/A"]),
        (CLEAN + "1,2\n", ["Line 4", "2 filled cells"]),
        (CLEAN + '1,"2,3\n', ["quotes"]),
        (each_line("{0},{1}"), ["needs 3", "has 4", "'label'"]),
        ("a,b,label\n" + CLEAN, ["has 2", "labels in 'label'"]),
        (each_line("s{1},{0}") + "Total,1,2,3\n", ["Line 4", "'Total'"]),
        ("f1,f2,f3\n", ["no rows of numbers"]),
    ],
)
def test_what_is_ambiguous_or_bad_is_refused_with_its_cause(tmp_path, text, words):
    message = refusal(written(tmp_path, text), MODEL)
    assert all(word in message for word in words), message


@pytest.mark.parametrize("header", ["a,b,c,y", "x,y,z,Label", "a,b,c,target", "0,1,2,label"])
def test_a_label_column(tmp_path, header):
    path = written(tmp_path, f"{header}\n" + each_line("{0},{1}"))
    assert_array_equal(stacked(path, MODEL), VALUES)
    assert opened(path, MODEL).labels.tolist() == [0, 1, 2]
    assert (describe(path).format, describe(path).samples) == ("csv", 3)


def test_the_header_says_which_input_a_column_feeds(tmp_path):
    model = taking(speed=(1, 1), place=(1, 2))
    sample = opened(written(tmp_path, "place_1,Speed,place_0\n" + CLEAN), model)[0]
    assert [values.tolist() for values in sample] == [[[-2]], [[1200.25, 1.5]]]
    assert "speed_0" in refusal(written(tmp_path, CLEAN), model)


def test_rows_take_the_inputs_shape_and_pixels_need_preprocess(tmp_path):
    path = written(tmp_path, "9,8,7,6,5,4,3,2,1\n" * 2)
    assert stacked(path, taking(1, -1, 3))[0].tolist() == [[9, 8, 7], [6, 5, 4], [3, 2, 1]]
    assert "needs_preprocess" in refusal(path, taking(1, 3, 3, 1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Wind,label,temp,rain\n3,1,1,2", [1, 2, 3]),
        ("rain,station,wind,temp\n2,77,3,1", [1, 2, 3]),
        ("t,r,w\n1,2,3", [1, 2, 3]),
        ("temp,rain_mm,wind\n1,2,3", [1, 2, 3]),
        ("1.0,2.0,3.0", [1, 2, 3]),
        ("rain,temp,speed\n2,1,3", None),
    ],
)
def test_evaluation_columns_follow_the_calibration_header(tmp_path, text, expected):
    first, second, model = tmp_path / "first.csv", tmp_path / "second.csv", taking(1, 3)
    first.write_text("temp,rain,wind\n5,6,7")
    second.write_text(text)
    arguments = second, model, Recipe(), "eval_data", open_samples(first, model, Recipe())
    if expected:
        assert open_samples(*arguments)[0][0][0].tolist() == [expected]
    else:
        with pytest.raises(InputError, match="no columns of numbers called 'wind'"):
            open_samples(*arguments)
