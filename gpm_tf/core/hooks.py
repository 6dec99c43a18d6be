"""Every patch that gpm_tf makes to Keras and TensorFlow.

Importing gpm_tf wraps ten functions, for all models. The wraps are in this file. Each passes on
its arguments as they came, and does nothing to a model that has neither a memory nor an
`IncrementalHead`. Any other method is extended by `internals.extend`, on the one object that needs
it. Below, a "model" has a memory or a `GPMOptimizer`, and a "layer" is one with a `Slot`, or such a
model. The last column names the file that does the work.

Patched                        On             Purpose                           File
-----------------------------  -------------  --------------------------------  -------------------
Model._post_build              all            Meets each model, to extend it    hooks.py
Model.compile                  all            Puts the memory in force          optimizer/guard.py
Optimizer.apply                all            Warns of a plain optimizer        optimizer/checks.py
Layer.set_weights              all            Notices copied weights            memory/carrying.py
saving_lib._save_state         all            Saves the memory (1)              memory/carrying.py
saving_lib._load_state         all            Loads the memory (1)              memory/carrying.py
saving_lib._model_from_config  all            Notes a model that is made anew   hooks.py
tf Function._initialize        all            Lists what may need a new trace   hooks.py
tf Checkpoint.read             all            Attaches a restored memory        hooks.py
tf Checkpoint._write           all            Warns if it lacks the memory      hooks.py
fit                            model          Adds our callbacks                optimizer/fitting.py
compute_loss or _compute_loss  model          Adds rehearsal to the loss        fit_loss.py (5)
compute_loss_and_updates       model, JAX     Hands the loss the step's values  fit_loss.py (5)
predict, evaluate (2)          model, JAX     Waits for an update               recording/threads.py
get_config                     model          Warns of the .h5 format           memory/carrying.py
get_state_tree                 model          Warns that it lacks the memory    memory/carrying.py
get_weights                    layer          Notes the arrays handed out       memory/carrying.py
adapt                          layer          Keeps what old tasks rely on      memory/carrying.py
set_vocabulary                 lookup layer   Keeps the known tokens' numbers   memory/carrying.py
call                           held layer     Runs it in inference mode         memory/slots.py
call                           tapped (3)     Notes its inputs and outputs      taps.py (3)
export_to_transformers         KerasHub       Exports with LoRA merged          memory/hub_files.py
save_lora_weights              KerasHub       Warns of what the adapter lacks   memory/hub_files.py
enable_lora                    KerasHub       Freezes the adapted biases        memory/hub_files.py
predict, evaluate (2)          with head (4)  Checks the backbone and columns   keras_methods.py (4)
fit, train_on_batch            with head (4)  Checks the columns and labels     keras_methods.py (4)

(1) They also tie an `IncrementalHead` to its model, by `classes/keras_methods.py`.
(2) With `predict_on_batch` and `test_on_batch`.
(3) The head, the last dropout and the layer that feeds the first stage that trains, where a task is
    rehearsed at the head. The file is in `anchored/at_head/`.
(4) Any model that has an `IncrementalHead`. The file is in `classes/`.
(5) The file is in `optimizer/`.

What `internals.shadowed` sets lasts only for one `with` block, and is not listed.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gpm_tf.core.backend import internals
from gpm_tf.core.backend.internals import saving_lib
from gpm_tf.core.classes import keras_methods
from gpm_tf.core.memory import binding, carrying, hub_files
from gpm_tf.core.memory.live import memories_in
from gpm_tf.core.memory.slots import Slot, watch_new_slots
from gpm_tf.core.messages import warn
from gpm_tf.core.optimizer import checks, fit_loss, fitting
from gpm_tf.core.optimizer.optimizer import GPMOptimizer, optimizer_of
from gpm_tf.core.projection_memory import ProjectionMemory
from gpm_tf.core.recording import threads

# Calls the wrapped function with the arguments that it was given.
Run = Callable[[], Any]
# What does not work, because Keras has moved a function. A user of the memory is warned of each.
DISABLED: list[str] = []
# Every model that is built, so that those around a layer can be found.
_MODELS: weakref.WeakSet[keras.Model] = weakref.WeakSet()
# The models that `load_model` has made from a config, and is about to load.
_FROM_CONFIG: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def wrap(owner: Any, name: str, otherwise: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by the decorated one, which takes `run` and then the same arguments.

    If the function is gone, or begins with other arguments, it stays as it is. `otherwise` says
    what a user must then know.
    """

    def install(hook: Callable[..., Any]) -> None:
        original = getattr(owner, name, None)
        if original is None or not _takes_same_arguments(hook, original):
            DISABLED.append(
                f"`{name}` has moved in this version of Keras or TensorFlow. {otherwise}"
            )
            return

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return hook(lambda: original(*args, **kwargs), *args, **kwargs)

        vars(call)["autograph_info__"] = None  # TensorFlow does not try to convert the function.
        # Keras tells an overridden `compile` by comparing it to that of the class that defines it.
        definer = next(base for base in getattr(owner, "__mro__", [owner]) if name in vars(base))
        setattr(definer, name, call)

    return install


def _takes_same_arguments(hook: Callable[..., Any], original: Callable[..., Any]) -> bool:
    """Whether the hook's arguments after `run` are named like the original's first ones."""
    pairs = zip(_name_arguments(hook)[1:], _name_arguments(original), strict=False)
    return all(theirs in (ours, "self", "cls") for ours, theirs in pairs)


def _name_arguments(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the arguments that can be given either by position or by name."""
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]


def _extend(layer: keras.Layer) -> None:
    """Adds to the methods of a layer with a memory, or of a model around one."""
    carrying.extend(layer)
    if isinstance(layer, keras.Model):
        fitting.extend(layer)
        fit_loss.extend(layer)
        hub_files.extend(layer)
        threads.extend(layer)


def _on_new_slots(layers: list[keras.Layer]) -> None:
    """Extends the layers that a memory has just reached, and every model around them."""
    while DISABLED:
        warn(f"{DISABLED.pop()} Upgrade gpm_tf, or install the versions that its BUILD.md names.")
    new_ids = set(map(id, layers))
    around = [
        model for model in _MODELS if not new_ids.isdisjoint(map(id, internals.all_layers(model)))
    ]
    for layer in *layers, *around:
        _extend(layer)


watch_new_slots(_on_new_slots)


def _meet(model: keras.Model) -> None:
    """Notes a model that has been built or compiled, and extends it if it needs that."""
    _MODELS.add(model)
    keras_methods.extend(model)
    if Slot.within(model):
        _extend(model)


@wrap(keras.Model, "_post_build", "Models around a recorded one are checked only once compiled.")
def _post_build(run: Run, layer: keras.Layer, *_: Any, **__: Any) -> Any:
    result = run()
    if isinstance(layer, keras.Model):
        _meet(layer)
    return result


@wrap(keras.Model, "compile", "So `fit` does not rehearse before the first update.")
def _compile(run: Run, model: keras.Model, *_: Any, **__: Any) -> Any:
    result = run()
    _meet(model)
    optimizer = optimizer_of(model)
    if optimizer is not None:
        _extend(model)
        optimizer.guard.note_compiled(model)
    return result


@wrap(keras.Optimizer, "apply", "A plain optimizer that trains protected weights is not noticed.")
def _apply(
    run: Run, optimizer: Any, grads: Any, trainable_variables: Any = None, *_: Any, **__: Any
) -> Any:
    if Slot.changes:  # Otherwise this program has no memory at all.
        if not isinstance(trainable_variables, list | tuple):
            trainable_variables = internals.built_variables(optimizer)
        checks.check_plain(optimizer, trainable_variables)
    return run()


@wrap(keras.Layer, "set_weights", "Copies of protected weights are not noticed.")
def _set_weights(run: Run, layer: keras.Layer, weights: Any, *_: Any, **__: Any) -> Any:
    result = run()
    carrying.note_set_weights(layer, weights)
    return result


@wrap(saving_lib, "_save_state", "So Keras' files lack the memory: save it with `memory.save`.")
def _save_state(
    run: Run,
    saveable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    visited_saveables: set[int],
    *_: Any,
    **__: Any,
) -> Any:
    """Keras calls this for the model, and from there for each object within it."""
    if weights_store is None or not isinstance(saveable, keras.Layer):
        return run()
    if id(saveable) not in visited_saveables:
        carrying.layers_of_store(weights_store)[inner_path] = saveable
    if inner_path:
        return run()
    with keras_methods.saving(saveable), carrying.saving(saveable, weights_store):
        return run()


@wrap(saving_lib, "_model_from_config", "Call `enable_lora` again on a loaded KerasHub model.")
def _model_from_config(run: Run, *_: Any, **__: Any) -> Any:
    model = run()
    if isinstance(model, keras.Layer):
        _FROM_CONFIG.add(model)
    return model


@contextlib.contextmanager
def _allowing_an_unbuilt_optimizer(saveable: Any) -> Iterator[None]:
    """A model may be recorded and saved before any step. Keras would warn of its empty state."""
    with contextlib.ExitStack() as stack:
        if isinstance(saveable, GPMOptimizer):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Skipping variable .* saved optimizer has 2 var")
        yield


@wrap(saving_lib, "_load_state", "So loading brings no memory: use `ProjectionMemory.load`.")
def _load_state(
    run: Run,
    saveable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    *_: Any,
    **options: Any,
) -> Any:
    """Like `_save_state`, this is called for each object, and the model's call ends last."""
    skipped = id(saveable) in (options.get("visited_saveables") or ())
    if not inner_path and weights_store is not None and saveable in _FROM_CONFIG:
        carrying.before_loading(saveable, weights_store)
    with _allowing_an_unbuilt_optimizer(saveable):
        result = run()
    failed = options.get("failed_saveables") or ()
    if weights_store is None or skipped or not isinstance(saveable, keras.Layer):
        return result
    if id(saveable) not in failed:
        carrying.layers_of_store(weights_store)[inner_path] = saveable
    if not inner_path and (not failed or options.get("skip_mismatch")):
        carrying.after_loading(saveable, weights_store, from_config=saveable in _FROM_CONFIG)
        _FROM_CONFIG.discard(saveable)
        keras_methods.restore_heads(saveable)
    return result


if keras.config.backend() == "tensorflow":
    import tensorflow as tf

    from gpm_tf.core.backend.tensorflow import TRACED, Function

    @wrap(Function, "_initialize", "Compile the model again after each update of the memory.")
    def _note_first_trace(run: Run, function: Function, *_: Any, **__: Any) -> Any:
        TRACED[id(function)] = function
        return run()

    def _list_parts(checkpoint: Any) -> tuple[list[keras.Layer], list[ProjectionMemory]]:
        """Returns the layers and the memories that a checkpoint holds."""
        try:
            parts = tf.train.TrackableView(checkpoint).descendants()
        except ValueError:  # TensorFlow reads more than it can list.
            return [], []
        layers = [part for part in parts if isinstance(part, keras.Layer)]
        return layers, [part for part in parts if isinstance(part, ProjectionMemory)]

    @wrap(tf.train.Checkpoint, "read", "Call `memory.attach(model)` after reading a checkpoint.")
    def _read_checkpoint(run: Run, checkpoint: Any, *_: Any, **__: Any) -> Any:
        status = run()
        layers, memories = _list_parts(checkpoint)
        for memory in memories:
            if layers and memory.live.waiting:
                binding.attach(memory.live, *layers, restored=True)
        return status

    @wrap(tf.train.Checkpoint, "_write", "A checkpoint that lacks the memory is not noticed.")
    def _write_checkpoint(run: Run, checkpoint: Any, *_: Any, **__: Any) -> Any:
        if not Slot.changes:  # This program has no memory at all.
            return run()
        layers, memories = _list_parts(checkpoint)
        slots = [slot for slot in Slot.among(layers) if slot.protects]
        if set(memories_in(slots)) - {memory.live for memory in memories}:
            warn(
                "This checkpoint has protected weights without their memory. Put the GPMOptimizer "
                "in it too, or save a .keras or .weights.h5 file."
            )
        return run()
