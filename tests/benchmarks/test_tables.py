"""Tasks from CSV files, and the scaling of tables."""

import numpy as np
import pytest

from gpm_tf.benchmarks import DataError, OwnData, TaskSequence
from tests.benchmarks import fakes
from tests.benchmarks.reading import everything, rows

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
    ],
)
def test_a_table_as_people_save_it(data, text):
    assert read(data, text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "encoding", "message", "settings"),
    [
        (CLEAN, "cp1252", "encoding", {"csv_options": {"encoding": "cp1252"}}),
        (CLEAN, "utf-16", "encoding", {"csv_options": {"encoding": "utf-16"}}),
        ("Trees\n" + CLEAN, "utf-8", "skiprows", {"csv_options": {"skiprows": 1}}),
        (CLEAN.replace("label", "kind"), "utf-8", "size, mass, kind", {"label_column": "kind"}),
        (CLEAN.replace("1200", '"1,200"'), "utf-8", "'1,200'", {"csv_options": {"thousands": ","}}),
        (
            CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
            "utf-8",
            r"row 2: the column 'mass' holds '1\.200'",
            {"csv_options": {"decimal": ",", "thousands": "."}},
        ),
        (CLEAN.replace("\n", ",note\n"), "utf-8", "ignore_columns", {"ignore_columns": ["Note"]}),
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
        (CLEAN.replace("900", ""), "row 3: the column 'mass' is empty"),
        (CLEAN.replace("900", "inf"), "row 3.*'inf'"),
        (CLEAN.replace("900,oak", "900,"), "row 3 has no label"),
        (CLEAN.replace("mass", "Size"), "several columns named size"),
        (CLEAN + "6.25,3800,Total\n", "row 6 is a total"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(data, text, message):
    with pytest.raises(DataError, match=message):
        read(data, text)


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


def test_a_table_is_scaled_by_the_training_rows_of_its_first_task(rng):
    x, y = rng.normal(3, 1, (100, 3)) * (0.1, 1000, 0), np.arange(100) % 2
    benchmark = TaskSequence([(x, y), (2 * x, y)])
    with pytest.warns(UserWarning, match="all tasks are standardised"):
        benchmark.prepare()
    scaled, _ = everything(benchmark.load(0).train)
    np.testing.assert_allclose([scaled.mean(0), scaled.std(0)], [[0, 0, 0], [1, 1, 0]], atol=1e-5)
    assert everything(benchmark.load(1).train)[0][:, :2].mean() > 2
    assert rows(benchmark.test_set(0)) == rows(TaskSequence([(x, y)]).test_set(0))
    assert TaskSequence([(x / 100, y)]).specs()[0].scaling is not None
    assert TaskSequence([(x / 1000, y)]).specs()[0].scaling is None
    assert TaskSequence([(x / 1000, y)], standardise=True).specs()[0].scaling is not None
    assert TaskSequence([(x, y)], standardise=False).fingerprint(0) != benchmark.fingerprint(0)
