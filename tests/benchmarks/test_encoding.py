"""How a table's text, gaps and numbers become inputs, in training and in the export."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from gpm_tf.benchmarks import DataError, OwnData, TaskSequence
from gpm_tf.methods.parts import serving
from gpm_tf.runner import labels
from gpm_tf.training import Trainer
from tests.benchmarks.reading import everything, rows, task_rows

FIRST = """"Weight, kg",side,ripe,meter,label
1,north,yes,9000000001,a
2,north,no,9000000002,a
NA,café,yes,9000000003,a
4,,no,9000000004,b
5,north,no,9000000005,b
6,NA,no,9000000006,b
"""
LATER = FIRST.replace("north", "west").replace("9000000002", "").replace("6,NA", "600,NA")


def own(data, *texts, **settings):
    for index, text in enumerate(texts):
        (data / f"{index}.csv").write_text(text, encoding="utf-8")
    return OwnData(data, **settings)


def inputs(benchmark, index):
    task = benchmark.load(index)
    sets = task.train, task.validation, benchmark.test_set(index)
    return sorted(x for part in sets for x in everything(part)[0].tolist())


def exported(spec, path):
    """Exports a model that returns its inputs."""
    serving.export(
        keras.Sequential([keras.Input(spec.input_shape), keras.layers.Identity()]), spec, path
    )
    return tf.saved_model.load(str(path))


def test_text_is_one_hot_and_a_gap_sets_a_flag(data):
    benchmark = own(
        data, FIRST, standardise=False, ignore_columns=["meter", "ripe"], min_category_rows=1
    )
    north, gap, cafe = np.eye(14)[:3].tolist()
    expected = [[0, 1, *cafe], [1, 0, *north], [2, 0, *north], [4, 0, *gap]]
    assert inputs(benchmark, 0)[:4] == expected
    assert benchmark.specs()[0].input_shape == (16,)


def test_a_later_task_brings_values_and_leaves_the_first_as_it_was(data):
    alone, both = own(data, FIRST, LATER, tasks=1), OwnData(data)
    assert both.specs()[0].encoding.columns[1].values == ("north", "", "café", "west")
    assert (task_rows(alone, 0), alone.fingerprint(0)) == (task_rows(both, 0), both.fingerprint(0))
    before = both.fingerprint(1)
    assert own(data, FIRST, LATER.replace("west", "east")).fingerprint(1) != before


def test_the_export_does_to_a_raw_row_what_training_did(data, tmp_path):
    benchmark = own(data, FIRST, LATER, min_category_rows=1)
    spec = benchmark.specs()[0]
    served = exported(spec, tmp_path / "export")
    for index in range(2):
        table = pd.read_csv(data / f"{index}.csv").drop(columns="label")
        assert sorted(spec.encoding(table).tolist()) == inputs(benchmark, index)
        raw = table.fillna({"side": ""}).to_dict("list")
        np.testing.assert_allclose(served.serve(raw), spec.encoding(table), atol=1e-6)
    raw = {"Weight, kg": [1] * 6, "ripe": ["no"] * 6, "meter": [9000000001] * 6}
    raw["side"] = ["café", " cafe\u0301\xa0", "", "NA", "up", "down"]
    found = served.serve(raw).numpy()
    np.testing.assert_allclose(found, spec.encoding(raw), atol=1e-6)
    assert np.unique(found, axis=0, return_counts=True)[1].tolist() == [2, 2, 2]


def cycled(**columns):
    """Returns a table of 60 distinct rows, in which each column goes round its cells."""
    columns = {"x": np.arange(60) / 8, **columns, "label": "ab"}
    table = {name: np.resize(list(cells), 60) for name, cells in columns.items()}
    return pd.DataFrame(table).to_csv(index=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype_backend": "numpy_nullable"}, {"dtype": str, "keep_default_na": False}],
)
def test_a_frame_from_pandas_is_encoded_as_its_file_was(data, options):
    text = cycled(
        zip=["01234", "90210", "00501"],
        area=["07", "", "1.50", "NA"],
        pool=["None", "small", "large"],
        sold=["TRUE", "FALSE"],
        let=["TRUE", "", "FALSE"],
        age=["1", "?", "3", "4"],
    )
    settings = {"text_columns": ["zip", "area", "sold"], "csv_options": {"na_values": ["?"]}}
    benchmark = own(data, text, **settings)
    frame = pd.read_csv(data / "0.csv", **options).rename(columns={"zip": " ZIP"})
    assert sorted(benchmark.specs()[0].encoding(frame).tolist()) == inputs(benchmark, 0)


@pytest.mark.filterwarnings("error")
def test_a_gap_beside_the_text_none_is_a_gap(data):
    encoding = own(data, cycled(pool=["None", "small"])).specs()[0].encoding
    found = encoding({"x": [1, 1], "pool": ["None", np.nan]})
    assert found[:, 1:].sum(axis=1).tolist() == [1, 0]


@pytest.mark.parametrize("cells", [["None", "", "small"], ["01", "1", "2"]])
def test_values_that_pandas_has_merged_are_pointed_at_with_a_way_to_keep_them(data, cells):
    benchmark = own(data, cycled(pool=cells), text_columns=["pool"])
    encoding = benchmark.specs()[0].encoding
    with pytest.warns(
        UserWarning, match="pandas reads .* alike.*dtype={'pool': str}, keep_default_na=False"
    ):
        encoding(pd.read_csv(data / "0.csv"))
    frame = pd.read_csv(data / "0.csv", dtype={"pool": str}, keep_default_na=False)
    assert sorted(encoding(frame).tolist()) == inputs(benchmark, 0)
    with pytest.raises(ValueError, match="'x' takes numbers, but holds '1,5'"):
        encoding({"x": ["1,5"], "pool": ["2"]})


def test_no_file_of_an_export_names_a_category_of_few_distinct_rows(data, tmp_path):
    towns = ["Onlyville"] + ["Fourbury"] * 4 + ["Fiveham"] * 5 + ["Manyton"] * 50
    text = cycled(town=towns, code=[f"secret{i}" for i in range(20)])
    text += "9.5,Copyford,secret0,a\n" * 50
    benchmark = own(data, text)
    with pytest.warns(UserWarning, match="fewer than 5 distinct rows have .*'Copyford' in 'town'"):
        (spec,) = benchmark.specs()
    served = exported(spec, export := tmp_path / "export")
    labels.write(export, [spec], [["a", "b"]])
    stored = b"".join(path.read_bytes() for path in export.rglob("*") if path.is_file())
    names = "Onlyville", "Fourbury", "Copyford", "secret", "Fiveham", "Manyton"
    assert [name for name in names if name.encode() in stored] == ["Fiveham", "Manyton"]
    about = json.loads((export / labels.FILE).read_text())
    assert about["text_values"]["town"] == [None, "Manyton", "Fiveham", None, None]
    frame = pd.read_csv(data / "0.csv").drop(columns="label")
    assert sorted(spec.encoding(frame).tolist()) == inputs(benchmark, 0)
    np.testing.assert_allclose(served.serve(frame.to_dict("list")), spec.encoding(frame), atol=1e-6)
    assert spec.encoding(frame)[:, 1:].sum(axis=1).tolist() == [0] * 5 + [1] * 55 + [0] * 50
    assert not spec.encoding({"x": [1], "town": [None], "code": [7]})[:, 1:].any()


def test_a_rare_category_gains_its_input_from_the_task_in_which_it_is_common(data):
    first, later = cycled(town=["new"] + ["old"] * 59), cycled(town=["new"])
    alone, both = own(data, first, later, tasks=1), OwnData(data)
    assert both.specs()[0].encoding.columns[1].public_values == ["old", "new"]
    assert task_rows(alone, 0) == task_rows(both, 0)
    assert [np.sum(inputs(both, index), axis=0)[2] for index in (0, 1)] == [0, 60]


@pytest.mark.filterwarnings("error")
def test_equal_rows_all_count_in_a_table_that_has_few_possible_rows(data):
    text = "deck,label\n" + "upper,a\nlower,b\n" * 5
    assert own(data, text).specs()[0].encoding.columns[0].public_values == ["lower", "upper"]


def test_a_class_of_few_rows_is_pointed_at(data):
    with pytest.warns(UserWarning, match="fewer than 5 rows: c. The export names them"):
        own(data, cycled() + "1,c\n").prepare()


def test_the_export_of_numbers_takes_an_array_or_names(data, tmp_path):
    text = "größe,1st,label\n1,5,a\n,6,a\n3,7,a\n4,9,b\n5,8,b\n6,3,b\n"
    spec = own(data, text).specs()[0]
    table = {"größe": [np.nan, 900], "1st": [4, 5]}
    array = tf.constant([[np.nan, 4], [900, 5]], tf.float32)
    found = exported(spec, tmp_path / "export").serve(array)
    np.testing.assert_allclose(found, spec.encoding(table), atol=1e-5)
    by_name = tf.saved_model.load(str(tmp_path / "export/by_name"))
    np.testing.assert_allclose(by_name.serve(table), found, atol=1e-5)


def test_measurements_with_units_and_dates_do_not_pass_for_categories(data):
    def table(cell):
        return "x,y,label\n" + "".join(f"{i % 3},{cell(i)},{i % 2}\n" for i in range(40))

    with pytest.raises(DataError, match="'y' has numbers, but holds '0 mm'"):
        own(data, table(lambda i: f"{i % 12} mm")).specs()
    assert own(data, table(lambda i: f"{i % 2} months")).specs()[0].input_shape == (13,)
    with pytest.warns(UserWarning, match="'y' has dates or times"):
        assert own(data, table(lambda i: f"2024-01-1{i % 2}")).specs()[0].input_shape == (1,)


def test_numbers_can_be_categories_and_names_are_left_out(data):
    text = "zip,name,label\n" + "".join(f"0{i % 3},n{i},{i % 2}\n" for i in range(30))
    with pytest.warns(UserWarning, match="'name' has another text in most rows"):
        spec = own(data, text, text_columns=["ZIP"]).specs()[0]
    assert [column.values for column in spec.encoding.columns] == [("00", "01", "02"), ()]
    with pytest.raises(DataError, match="`text_columns` names town"):
        OwnData(data, text_columns=["town"]).specs()


@pytest.mark.parametrize(
    ("sides", "message"),
    [(["North"], "'north', 'North' look alike"), ("abcdefghijklm", "not told apart: 'l', 'm'")],
)
def test_later_values_that_may_mislead_are_pointed_at(data, sides, message):
    with pytest.warns(UserWarning, match=message):
        own(data, FIRST, FIRST + "".join(f"1,{side},no,1,a\n" for side in sides)).prepare()


def test_an_array_cannot_join_tables_with_text(data):
    np.savez(data / "1.npz", x=np.eye(4), y=[0, 0, 1, 1])
    with pytest.raises(DataError, match=r"lacks the text.*ripe, side"):
        own(data, FIRST).specs()


def test_a_table_is_scaled_by_the_training_rows_of_its_first_task(rng):
    x, y = rng.normal(3, 1, (100, 3)) * (0.1, 1000, 0) + (0, 0, 0.1), np.arange(100) % 2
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


@pytest.mark.parametrize("kind", ["csv", "npz", "arrays"])
def test_the_last_digits_of_a_large_number_count(data, tmp_path, kind):
    x, y = 10**12 + 2 * np.arange(20)[:, None], np.arange(20) % 2
    if kind == "npz":
        np.savez(data / "0.npz", x=x, y=y)
    elif kind == "csv":
        own(data, pd.DataFrame({"meter": x[:, 0], "label": y}).to_csv(index=False))
    benchmark = TaskSequence([(x, y)]) if kind == "arrays" else OwnData(data)
    found = inputs(benchmark, 0)
    assert np.diff(found, axis=0).min() > 0.1
    if kind == "npz":
        served = exported(benchmark.specs()[0], tmp_path / "export")
        np.testing.assert_allclose(served.serve(x), found, atol=1e-6)


def test_a_column_that_moves_far_cannot_drown_the_others(rng):
    x, y = rng.normal((0, 20), (1, 0.01), (100, 2)), np.arange(100) % 2
    benchmark = TaskSequence([(x, y), (np.add(x, (0, 5)), y)], standardise=True)
    with pytest.warns(UserWarning, match=r"In task task_1.*nearly lost: 2\."):
        benchmark.prepare()
    moved = everything(benchmark.load(1).train)[0][:, 1]
    assert 5 < moved.min() < moved.max() < 12


def test_the_scaling_does_not_hold_the_values_of_a_few_rows(data):
    def fitted(secret):
        frame = pd.DataFrame({"pay": np.arange(60) % 50, "debt": 0, "lone": np.nan, "label": "a"})
        frame.loc[::2, "label"] = "b"
        frame.loc[0, ["pay", "debt", "lone"]] = secret
        (data / "0").mkdir(exist_ok=True)
        frame.to_csv(data / "0/test.csv", index=False)
        frame.loc[[*range(60), *[0] * 3]].to_csv(data / "0/train.csv", index=False)
        return OwnData(data, validation_share=0).specs()[0].scaling

    scaling, pay = fitted(81234), np.arange(1, 60) % 50
    assert scaling == fitted(97531)
    np.testing.assert_allclose(scaling.mean, [pay.mean(), 0, 0])
    np.testing.assert_allclose(scaling.std, [pay.std(), 1, 1e5])


def test_a_stored_run_with_a_rare_category_and_an_outlier_keeps_its_fingerprint_and_scaling(data):
    stored = "eba877b07ea401eb"
    benchmark = own(data, cycled(town=["Onlyville"] + ["old"] * 59, debt=[0] * 58 + [900] * 2))
    assert benchmark.specs()[0].scaling.mean[1] == 0
    benchmark.follow(stored)
    (spec,) = benchmark.specs()
    assert benchmark.fingerprint(0) == stored and spec.scaling.mean[1] == pytest.approx(1800 / 44)
    assert spec.encoding.columns[1].public_values == ["old", None]


@pytest.mark.parametrize("standardise", [None, True])
def test_a_run_of_release_0_1_keeps_its_fingerprint_and_scaling(data, standardise):
    stored = "5b91a6911f874fdf"
    text = "a,meter,label\n" + "".join(
        f"{i % 4},{9 * 10**9 + i % 5},{i % 2}.50\n" for i in range(12)
    )
    benchmark = own(data, text, standardise=standardise)
    assert benchmark.specs()[0].scaling.std[1] < 2 and benchmark.fingerprint(0) != stored
    benchmark.follow(stored)
    assert benchmark.fingerprint(0) == stored
    scaled = benchmark.specs()[0].encoding({"a": [1000], "meter": [9 * 10**9 + 4]})
    np.testing.assert_allclose(scaled, [[893.086, 0.0]], atol=1e-3)


@pytest.mark.parametrize(("shape", "steps", "passes"), [((3,), 1, 1), ((3,), 9, 4), ((2, 2), 9, 1)])
def test_an_epoch_passes_over_a_small_table_until_it_has_its_steps(rng, shape, steps, passes):
    tasks = TaskSequence([(rng.normal(size=(14, *shape)), np.arange(14) % 2)])
    trainer = Trainer(batch_size=4, table_steps=steps)
    order = trainer._shuffled(tasks.load(0), 4, np.random.RandomState(0))
    assert np.bincount(order).tolist() == [passes] * 10
