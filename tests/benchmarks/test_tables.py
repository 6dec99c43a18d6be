"""Tasks from CSV files: what is read, and what is refused."""

import warnings

import numpy as np
import pytest

from gpm_tf.benchmarks import DataError, OwnData, TaskSequence
from tests.benchmarks import fakes
from tests.benchmarks.reading import everything

pytestmark = pytest.mark.filterwarnings("error")
CLEAN = "size,mass,label\n1.5,1200,thé\n2.25,900,oak\n-0.5,1000,thé\n3,700,oak\n"
EXPECTED = [([-0.5, 1000], "thé"), ([1.5, 1200], "thé"), ([2.25, 900], "oak"), ([3, 700], "oak")]


def examples(benchmark, index=0):
    names, task = benchmark.class_names(index), benchmark.load(index)
    parts = map(everything, (task.train, task.validation, benchmark.test_set(index)))
    return sorted((x.tolist(), names[y]) for part in parts for x, y in zip(*part, strict=True))


def read(data, text, encoding="utf-8", **settings):
    (data / "a.csv").write_bytes(text.encode(encoding))
    return examples(OwnData(data, standardise=False, **settings))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("label", "Label"),
        CLEAN.replace("1.5", '"1,5"').replace("2.25", '"2,25"').replace("-0.5", '"-0,5"'),
        "Trees of 2024,,\n,,\n" + CLEAN + "\n,,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("-0.5", "size,mass,label\n\N{MINUS SIGN}0.5"),
        "Trees\n" + CLEAN,
        "," * 9 + "\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace("size;mass", "Size, cm;Mass, kg"),
        CLEAN.replace(",", " "),
        '"' + CLEAN.replace(",", '";"').replace("\n", '"\n"')[:-1],
    ],
)
def test_a_table_as_people_save_it(data, text):
    assert read(data, text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "encoding", "message", "settings"),
    [
        (CLEAN, "cp1252", "encoding", {"csv_options": {"encoding": "cp1252"}}),
        (CLEAN, "utf-16", "encoding", {"csv_options": {"encoding": "utf-16"}}),
        ("Trees\n" * 20 + CLEAN, "utf-8", "skiprows", {"csv_options": {"skiprows": 20}}),
        (CLEAN + "By Ann\n", "utf-8", "row 6.*skipfooter", {"csv_options": {"skipfooter": 1}}),
        (CLEAN.replace("label", "kind"), "utf-8", "size, mass, kind", {"label_column": "kind"}),
        (CLEAN.replace("1200", '"1,200"'), "utf-8", "'1,200'", {"csv_options": {"thousands": ","}}),
        (
            CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
            "utf-8",
            r"row 2: the column 'mass' has numbers, but holds '1\.200'",
            {"csv_options": {"decimal": ",", "thousands": "."}},
        ),
        (
            CLEAN.replace("\n", ",$5\n").replace("label,$5", "label,price"),
            "utf-8",
            "ignore_columns",
            {"ignore_columns": ["Price"]},
        ),
    ],
)
def test_an_unusual_table_is_refused_until_it_is_described(data, text, encoding, message, settings):
    with pytest.raises(DataError, match=message):
        read(data, text, encoding)
    assert read(data, text, encoding, **settings) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Cannot read"),
        ("size,label\n", "needs rows"),
        ("size,label\n1,\n", "no row with both"),
        (CLEAN.replace("900,", ""), "row 3 has fewer cells"),
        (CLEAN.replace("2.25", "2,25"), "row 3 has more cells"),
        (CLEAN.replace("900", '"900'), "close every quote"),
        (CLEAN.replace("900", "inf"), "row 3.*'inf'"),
        (CLEAN.replace("mass", "Size"), "several columns named size"),
        (CLEAN + "6.25,3800,Total\n", "row 6 is a total"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(data, text, message):
    with pytest.raises(DataError, match=message):
        read(data, text)


def test_one_message_names_every_column_that_is_not_plain_numbers(data):
    text = "id,mass,power,year,age,label\n" + "".join(
        f"r{i},{60 + i} kg,{1900 + 2 * i},{2000 + i % 4},{i % 5},{i % 2}\n" for i in range(20)
    )
    text += "r20,7 kg,1950-2200,2015,?,0\nr21,7 kg,1950,2015/2016,-,1\n"
    with pytest.raises(DataError) as caught:
        read(data, text, ignore_columns=["id"])
    for part in (
        "row 2: the column 'mass' has numbers, but holds '60 kg'",
        "row 22: the column 'power' has numbers, but holds '1950-2200'",
        "row 23: the column 'year' has numbers, but holds '2015/2016'",
        "csv_options={'na_values': ['?', '-']}",
        "ignore_columns=['id', 'mass', 'power', 'year', 'age']",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize("separator", ";\t")
def test_a_point_that_may_separate_thousands_is_not_guessed(data, separator):
    text = "mass;label\n950;a\n1.250;a\n7;b\n8;b\n".replace(";", separator)
    with pytest.raises(DataError, match=r"row 3.*may be 1250 or 1\.25\."):
        read(data, text)
    assert ([1250], "a") in read(data, text, csv_options={"thousands": "."})
    assert ([1.25], "a") in read(data, text, csv_options={"decimal": "."})
    assert ([1.25], "a") in read(data, text.replace("7", "7.5"))


def test_row_names_without_a_cell_in_the_header_are_left_out(data):
    header, *lines = CLEAN.splitlines(keepends=True)
    with pytest.warns(UserWarning, match="column 1 has no name"):
        assert read(data, header + "".join(f"r{i},{x}" for i, x in enumerate(lines))) == EXPECTED


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("1.2 1.10 1.1", "1.1 1.10 1.2"),
        ("10 2.0 2 -1", "-1 2 10"),
        ("01 02", "1 2"),
        ("01 1", "1 01"),
        ("None Some", "None Some"),
    ],
)
def test_labels_are_names(data, labels, classes):
    warnings.filterwarnings("ignore", ".*look alike")
    read(data, "x,label\n" + "".join(f"0,{label}\n" for label in labels.split() * 2))
    assert OwnData(data).class_names(0) == classes.split()


def test_a_quantity_is_not_taken_for_classes(data):
    counts = 22 + 7 * (np.arange(731) % 696)
    message = "696 values in 731 examples.*look like a quantity"
    with pytest.raises(DataError, match=message):
        read(data, "x,label\n" + "".join(f"{i % 9},{count}\n" for i, count in enumerate(counts)))
    x = np.zeros((731, 1))
    for task in (x, counts / 10), {"train": (x, counts), "test": (x, counts + 1)}:
        with pytest.raises(DataError, match=message):
            TaskSequence([task]).specs()
    one_shot = {"train": (x, counts), "test": (x[:9], counts[:9])}
    assert TaskSequence([one_shot]).specs()[0].classes == 696


@pytest.mark.parametrize("gap", ["", "NA", "nan", "#N/A"])
def test_a_row_without_a_label_or_without_inputs_is_left_out(data, gap):
    with pytest.warns(UserWarning, match="have no label, and are left out: 6"):
        assert read(data, CLEAN + f"1,1,{gap}\n") == EXPECTED
    with pytest.warns(UserWarning, match="nothing but a label, and are left out: 6"):
        assert read(data, CLEAN + f"{gap},{gap},A note\n") == EXPECTED


def test_what_counts_as_a_gap_can_be_set(data):
    found = read(data, CLEAN + "1,1,NA\n", csv_options={"keep_default_na": False})
    assert ([1, 1], "NA") in found
    with pytest.raises(DataError, match=r"(?s)row 3.*'na_values': \['\?'\]"):
        read(data, CLEAN.replace("900", "?"))
    found = read(data, CLEAN.replace("900", "?"), csv_options={"na_values": ["?"]})
    assert ([2.25, 0, 1], "oak") in found


def test_an_index_column_is_left_out_or_pointed_at(data):
    numbered = "".join(f"{i},{i % 3},{i % 2}\n" for i in range(10))
    with pytest.warns(UserWarning, match="column 1 has no name"):
        assert len(read(data, ",x,label\n" + numbered)[0][0]) == 1
    with pytest.warns(UserWarning, match="'id' counts the rows"):
        read(data, "id,x,label\n" + numbered)


@pytest.mark.parametrize("label", ["Oak", "oak.", "\uff4fak", "oak\u200b"])
def test_a_label_that_only_looks_like_another_is_pointed_at(data, label):
    with pytest.warns(UserWarning, match="look alike|invisible"):
        read(data, CLEAN + f"1,1,{label}\n")


@pytest.mark.parametrize(("first", "later"), [("oak", "Oak"), ("1.1", "1.10")])
def test_a_class_that_another_task_spells_differently_is_pointed_at(data, first, later):
    for name, label in (("1", first), ("2", later)):
        text = CLEAN.replace("oak", label).replace("thé", "7")
        (data / f"{name}.csv").write_text(text)
    benchmark = OwnData(data, class_incremental=True, min_category_rows=1)
    with pytest.warns(UserWarning, match=f"'{first}', '{later}' look alike"):
        benchmark.prepare()
    assert benchmark.class_names(1) == [later]
    with pytest.warns(UserWarning), pytest.raises(DataError, match="set `class_incremental`"):
        OwnData(data, shared_head=True).prepare()


def test_tasks_of_any_kind_mix_and_columns_are_matched_by_name(data):
    x, y = zip(*EXPECTED, strict=True)
    np.savez(data / "1.npz", x=x, y=y)
    (data / "2.csv").write_text(CLEAN, encoding="utf-8")
    (data / "3").mkdir()
    swapped = [f"{name},{row[1]},{row[0]}\n" for row, name in EXPECTED]
    for name, part in (("train", swapped[1:]), ("test", swapped[:1])):
        (data / "3" / f"{name}.csv").write_bytes("".join(["label,Mass,size\n", *part]).encode())
    benchmark = OwnData(data, standardise=False)
    assert [examples(benchmark, index) for index in range(3)] == [EXPECTED] * 3
    assert len(benchmark.test_set(2)) == 1 and benchmark.specs()[0].columns == ("size", "mass")
    with pytest.raises(DataError, match="one task and not a folder of tasks"):
        OwnData(data / "3").specs()
    (data / "4.csv").write_text(CLEAN.replace("mass", "age"), encoding="utf-8")
    with pytest.raises(DataError, match="differ in the columns age, mass"):
        OwnData(data).specs()


def test_a_file_that_is_no_task_is_named(data):
    fakes.write_own_data(data, [2])
    for name in ("2.xlsx", "labels.csv", "README.md"):
        (data / name).write_text("x")
    with pytest.warns(UserWarning, match=r"not read as tasks: 2\.xlsx, labels\.csv\."):
        assert len(OwnData(data).specs()) == 1
