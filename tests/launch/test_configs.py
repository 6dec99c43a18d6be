import codecs
import errno
import io
import itertools
import json
import re

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

from gpm_tf import runner
from gpm_tf.reports import text
from gpm_tf.runner.settings import settings_of
from launch import console, experiment, gin_files
from tests.benchmarks import fakes
from tests.runner.tiny import eagerly

BENCHMARKS = sorted(path.name for path in gin_files.SHIPPED.glob("*.gin"))
METHODS = sorted(path.stem for path in gin_files.SHIPPED.glob("methods/*.gin"))
QUICK = "gin_configs/quickstart.gin"


def parts(*files, bindings=(), **flags):
    names = {name: ("Trainer." if name == "epochs" else "Experiment.") + name for name in flags}
    experiment.configure(list(map(str, files)), bindings, {names[k]: v for k, v in flags.items()})
    return experiment.build()


def pairings():
    """Each file at least once, and a method's with each benchmark that it has lines for."""
    found = set(zip(itertools.cycle(BENCHMARKS), METHODS))
    for method in METHODS:
        lines = (gin_files.SHIPPED / f"methods/{method}.gin").read_text()
        found |= {(f"{name}.gin", method) for name in re.findall(r"^(\w+)/", lines, re.M)}
    assert {name for name, _ in found} == set(BENCHMARKS)
    return sorted(found)


@pytest.mark.parametrize(("name", "method"), pairings())
def test_every_shipped_config_builds_and_its_saved_form_is_the_same_job(
    tmp_path, monkeypatch, name, method
):
    monkeypatch.chdir(tmp_path)
    first = parts(f"gin_configs/{name}", f"gin_configs/methods/{method}.gin", seed=3, epochs=2)
    assert (first.method.name, first.benchmark.seed, first.trainer.epochs) == (method, 3, 2)
    (tmp_path / "saved.gin").write_text(gin.config_str())
    assert settings_of(**vars(parts("saved.gin"))) == settings_of(**vars(first))


@pytest.mark.parametrize(
    ("name", "write", "layers"),
    [
        ("pmnist", fakes.write_mnist, 3),
        ("cifar100", fakes.write_cifar100, 5),
        ("cifar100_superclass", fakes.write_cifar100, 4),
        ("five_datasets", fakes.write_five_datasets, 20),
        ("own_data", fakes.write_own_data, 5),
    ],
)
def test_each_benchmark_runs_on_small_files(tmp_path, name, write, layers):
    narrow = ["LeNet.widths=[4,4,8,8]", "AlexNet.widths=[4,4,4,8,8]", "ResNet18.widths=[2,2,2,2]"]
    flags = {"data_dir": str(write(tmp_path / "data")), "tasks": 2, "epochs": 1}
    built = parts(f"gin_configs/{name}.gin", bindings=[*narrow, "Trainer.batch_size=99"], **flags)
    built.method.export = lambda path: None
    with eagerly():
        results = runner.run(**vars(built), output_dir=tmp_path / "run", progress=False)
    assert len(results.accuracy_matrix) == 2 and min(results.ranks[-1].values()) > 0
    assert len(results.ranks[-1]) == layers


def test_own_tables_learn_and_their_export_takes_raw_rows_and_names_the_classes(tmp_path, rng):
    (tmp_path / "data").mkdir()
    y = np.arange(150) % 3
    x = (rng.normal(size=(150, 3)) / 5 + np.eye(3)[y] + 5) * (0.01, 1, 1000)
    names = np.array(["Ash", "Elm", "Oak"])
    lines = [f"{a},{b},{c},{name}\n" for (a, b, c), name in zip(x, names[y], strict=True)]
    (tmp_path / "data/trees.csv").write_text("".join(["a,b,c,label\n", *lines]))
    data = str(tmp_path / "data")
    built = parts(
        "gin_configs/own_data.gin", bindings=["Trainer.xla=False"], data_dir=data, epochs=5
    )
    results = runner.run(**vars(built), output_dir=tmp_path / "run", progress=False)
    assert results.acc > 90 and "Ash, Elm, Oak" in text.describe(results)
    export = tmp_path / "run/saved_model"
    about = json.loads((export / "assets.extra/tasks.json").read_text())
    assert about["class_names"] == results.class_names == [list(names)]
    assert about["columns"] == ["a", "b", "c"]
    served = tf.saved_model.load(str(export))
    assert np.mean(np.argmax(served.serve_task_0(x.astype("f4")), axis=1) == y) > 0.9


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("pmnist", "pmnist-gpm-seed0-2cac61"),
        ("own_data", "own_data-gpm-seed0-1971a6"),
        ("best/miniimagenet", "miniimagenet-anchored-seed0-461021"),
    ],
)
def test_a_command_keeps_the_folder_that_release_0_1_gave_it(name, folder):
    upgrade_steps = ["Anchored.rehearse=False"] + ["GPM.threshold=0.97"] * (name == "own_data")
    built = parts(f"gin_configs/{name}.gin", bindings=upgrade_steps)
    assert built.default_folder().name == folder


def test_a_binding_switches_to_adam():
    bindings = [
        "Trainer.optimizer=@keras.optimizers.Adam",
        "Adam.beta_1=0.5",
        "Trainer.learning_rate=1",
    ]
    built = parts(QUICK, bindings=bindings)
    optimizer = built.trainer.new_optimizer()
    assert isinstance(optimizer, keras.optimizers.Adam) and optimizer.beta_1 == 0.5
    assert settings_of(**vars(built))["trainer.optimizer.beta_1"] == 0.5


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Trainer.epoch=3", "parameter named 'epoch'(.|\n)*epochs"),
        ("Traner.epochs=3", "Traner"),
        ("Trainer.epochs=three", "Write a binding like"),
        ("Trainer.epochs=[3", "Write a binding like"),
        ("Trainer.epochs=0", "above 0"),
        ("Trainer.optimizer=@Adam()", "without parentheses"),
        ("Experiment.method=@methods.Nothing", "Nothing"),
        ("Experiment.method='gpm'", "must refer to a Method"),
        ("Experiment.benchmark=None", "No benchmark"),
        ("GPM.statistics='batch'", "test_batch"),
    ],
)
def test_a_typo_is_named(binding, message):
    with pytest.raises(ValueError, match=message):
        parts(QUICK, bindings=[binding])


def test_a_wrong_threshold_fails_before_data_is_looked_for(tmp_path):
    built = parts("gin_configs/miniimagenet.gin", bindings=["GPM.threshold=98.5"])
    with pytest.raises(ValueError, match=r"\(0, 1\]"):
        runner.run(**vars(built), output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
    ],
)
def test_files_as_editors_save_them(tmp_path, save):
    (tmp_path / "my run.gin").write_bytes(save(f'include "{QUICK}"\n# Café\nTrainer.epochs = 7'))
    assert parts(tmp_path / "my run.gin").trainer.epochs == 7


def test_includes_resolve_beside_their_file_and_errors_give_the_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cifar100.gin").write_text("Trainer.batch_size = 1")
    assert parts("gin_configs/cifar100_short.gin").trainer.batch_size == 64
    (tmp_path / "a.gin").write_text('include "b.gin"')
    (tmp_path / "b.gin").write_text('include "a.gin"')
    with pytest.raises(ValueError, match=r"a\.gin includes b\.gin includes a\.gin"):
        parts("a.gin")
    (tmp_path / "b.gin").write_text(f'include "{QUICK}"\n\nTrainer.epochs 3')
    with pytest.raises(ValueError, match=r"b\.gin, line 3"):
        parts("a.gin")
    with pytest.raises(ValueError, match=r"Did you mean gin_configs/pmnist\.gin"):
        parts("gin_configs/pmnsit.gin")


def test_a_method_of_the_users_own_needs_only_a_module_and_a_gin_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_method.py").write_text(
        "from gpm_tf import methods\nclass Mine(methods.Finetune):\n    name = 'mine'\n"
    )
    (tmp_path / "mine.gin").write_text(
        "from __gin__ import dynamic_registration\nimport my_method\n"
        "from launch import experiment\n"
        "experiment.Experiment.method = @my_method.Mine\n"
    )
    assert parts(QUICK, tmp_path / "mine.gin").method.name == "mine"
    assert "my_method" in gin.config_str()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space"), "disk is full.*resume"),
        (KeyboardInterrupt(), "Interrupted.*resume"),
    ],
)
def test_faults_end_in_one_message(capsys, monkeypatch, error, message):
    monkeypatch.setattr(console.signal, "signal", lambda *arguments: None)
    with pytest.raises(SystemExit) as stop, console.plain_errors(verbose=False):
        raise error
    assert stop.value.code and re.search(message, f"{stop.value}{capsys.readouterr().err}")


def test_a_class_name_that_the_terminal_cannot_show_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(console.signal, "signal", lambda *arguments: None)
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with console.plain_errors(verbose=False):
        print("thé", flush=True)
    assert terminal.buffer.getvalue().strip() == b"th\\xe9"


def test_a_method_takes_its_settings_for_the_chosen_benchmark(tmp_path):
    ewc = "gin_configs/methods/ewc.gin"
    permuted, cifar = parts("gin_configs/pmnist.gin", ewc), parts("gin_configs/cifar100.gin", ewc)
    assert (permuted.trainer.learning_rate, permuted.method.strength) == (0.03, 1000)
    assert (cifar.trainer.learning_rate, cifar.method.strength) == (0.05, 5000)
    assert parts("gin_configs/pmnist.gin", ewc, bindings=["EWC.strength=7"]).method.strength == 7
    (tmp_path / "mine.gin").write_text(
        "pmnist/MLP.widths = [  # (\n  1,\n]\nquickstart/MLP.widths = [\n  2,\n]\nTrainer.epochs=3"
    )
    built = parts(QUICK, tmp_path / "mine.gin")
    assert (built.architecture.widths, built.trainer.epochs) == ((2,), 3)
    with pytest.raises(ValueError, match="must come after a benchmark's file"):
        parts(ewc, QUICK)


def test_a_method_takes_its_parents_bindings_unless_it_has_its_own():
    files = "gin_configs/cifar100.gin", "gin_configs/methods/sgp.gin"
    method = parts(*files, bindings=["SGP.threshold=0.5"]).method
    assert (method.threshold, method.threshold_step) == (0.5, 0.003)


@pytest.mark.parametrize(("name", "step"), [("sgp", 0.0003), ("trgp", 0)])
def test_later_methods_keep_the_papers_threshold_on_miniimagenet(name, step):
    files = "gin_configs/miniimagenet.gin", f"gin_configs/methods/{name}.gin"
    method = parts(*files).method
    assert (method.threshold, method.threshold_step) == (0.985, step)
    assert parts(*files, bindings=["GPM.threshold=0.5"]).method.threshold == 0.5


@pytest.mark.parametrize("path", sorted(gin_files.SHIPPED.glob("best/*.gin")), ids=lambda p: p.stem)
def test_a_best_recipe_keeps_the_papers_network_data_and_most_epochs(path):
    best, paper = parts(f"gin_configs/best/{path.name}"), parts(f"gin_configs/{path.name}")
    assert best.benchmark.seed == 0  # As when it was measured.
    paper.benchmark.seed = 0  # miniImageNet's classes stay as its own seed dealt them.
    best.method.build(best.architecture, best.benchmark.specs(), 0)
    assert best.trainer.epochs <= paper.trainer.epochs and not best.method.needs_identity
    for part in ("benchmark", "architecture"):
        assert settings_of(it=getattr(best, part)) == settings_of(it=getattr(paper, part))
