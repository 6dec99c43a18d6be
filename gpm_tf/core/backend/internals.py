"""Every use of Keras' private names, and the means to add to the methods of one Keras object."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state, symbolic_scope, tensor_attributes
from keras.src.models import functional
from keras.src.models.functional import Functional, functional_like_constructor
from keras.src.saving import saving_lib

__all__ = ["Functional", "saving_lib"]


def extend(layer: keras.Layer, name: str, addition: Callable[..., Any]) -> None:
    """Replaces a method of one object, once, by `addition(layer, method, *args, **kwargs)`.

    Its class stays as it is. Keras neither saves nor copies the replacement.
    """
    before = vars(layer).get(name)
    additions = getattr(before, "additions", ())
    if addition in additions or not hasattr(layer, name):
        return

    @functools.wraps(getattr(layer, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        # PyTorch's compiler would look a bound method up by its name, and so find this one again.
        original = before or functools.partial(getattr(type(layer), name), layer)
        return addition(layer, original, *args, **kwargs)

    # With `autograph_info__`, TensorFlow does not try to convert the function.
    vars(method).update(additions=(*additions, addition), autograph_info__=None)
    vars(layer)[name] = method


@contextlib.contextmanager
def shadowed(thing: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of one object for a while, unseen by Keras' tracking."""
    was_set = name in vars(thing)
    before = vars(thing).get(name)
    vars(thing)[name] = value
    try:
        yield
    finally:
        if was_set:  # In one step, so that another thread never finds the attribute missing.
            vars(thing)[name] = before
        else:
            del vars(thing)[name]


def hooked(
    thing: Any, name: str, hook: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Replaces a method of one object for a while, for this thread's calls alone."""
    original = getattr(thing, name)
    thread = threading.get_ident()

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return hook(*args, **kwargs)
        return original(*args, **kwargs)

    return shadowed(thing, name, method)


def scope_values() -> dict[int, Any]:
    """Returns the value of each variable in the present `StatelessScope`, by its id."""
    return dict(getattr(global_state.get_global_attribute("stateless_scope"), "state_mapping", {}))


@contextlib.contextmanager
def stateless_scope(
    values: dict[int, Any] | None, losses: list[Any] | None = None
) -> Iterator[None]:
    """Enters a `StatelessScope` with these `scope_values`, or with `None` leaves any.

    What layers give to `add_loss` is appended to `losses`.
    """
    before = global_state.get_global_attribute("stateless_scope")
    scope = keras.StatelessScope(collect_losses=losses is not None)
    scope.state_mapping = values
    if losses is not None:  # Keras would empty the scope's own list at each stage of a model.
        scope.add_loss = losses.append
    global_state.set_global_attribute("stateless_scope", None if values is None else scope)
    try:
        yield
    finally:
        global_state.set_global_attribute("stateless_scope", before)


def is_symbolic() -> bool:
    """Whether Keras is running a layer only to learn its output's shape."""
    return bool(symbolic_scope.in_symbolic_scope())


def is_writing_h5() -> bool:
    """Whether Keras is writing a model in its old format, which holds weights alone."""
    return bool(global_state.get_global_attribute("use_legacy_config"))


def is_writing_preset() -> bool:
    """Whether KerasHub is writing a preset, which is made to be uploaded and may hold no example.

    Only the call stack tells. A task may have been built around layers that had learned already,
    so that this package has never met the object whose method is running.
    """
    return any(
        frame.f_code.co_name == "save_to_preset"
        and frame.f_globals.get("__name__", "").startswith("keras_hub.")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def input_signature(model: keras.Model) -> list[Any]:
    """Returns the specs of the inputs that Keras would export a model with."""
    from keras.src.export.export_utils import get_input_signature

    return list(get_input_signature(model))


def validation_part(x: Any, share: float) -> Any:
    """Returns the inputs that `fit` holds out for a `validation_split`."""
    from keras.src.trainers.data_adapters.array_slicing import train_validation_split

    return train_validation_split((x,), share)[1][0]


def held_value(variable: keras.Variable) -> Any:
    """Returns the tensor in a variable, which is `None` while a `fit` under JAX has taken it."""
    return variable._value


def lay_out(variable: keras.Variable, layout: keras.distribution.TensorLayout) -> None:
    """Spreads a variable over devices in another way than the distribution would."""
    variable._layout = layout
    variable.assign(variable.value)


def noted(tensor: Any, what: str) -> Any:
    """Returns a tensor's `mask`, or the `logits` of the softmax or sigmoid that made it, if any."""
    return tensor_attributes.get_tensor_attr(tensor, f"_keras_{what}")


def note(tensor: Any, what: str, value: Any) -> None:
    tensor_attributes.set_tensor_attr(tensor, f"_keras_{what}", value)


def lora_rank_of(backbone: keras.Layer) -> int | None:
    """Returns the rank that a KerasHub backbone's `enable_lora` was given, if it was called."""
    return getattr(backbone, "_lora_rank", None)


def adapted_layers(backbone: keras.Layer) -> list[keras.Layer]:
    """Returns the layers whose LoRA factors a KerasHub backbone's `save_lora_weights` writes."""
    layers = [layer for layer in backbone._flatten_layers(include_self=False) if layer.weights]
    return [layers[index] for index in getattr(backbone, "_lora_enabled_layers", ())]


@contextlib.contextmanager
def writer(model: Any, sampler: Any) -> Iterator[Any]:
    """Yields a KerasHub model's compiled generation under `sampler`, and leaves no trace of it."""
    with (
        shadowed(model, "sampler", sampler),
        shadowed(model, "generate_function", None),
        shadowed(model, "_self_setattr_tracking", False),  # TensorFlow would save the function.
    ):
        yield model.make_generate_function()


def never_ends(dataset: Any) -> bool:
    """Sees an endless repeat of a `tf.data.Dataset`, also of one whose own length is unknown."""
    if dataset.cardinality() != -2:
        return bool(dataset.cardinality() == -1)
    kind = type(dataset).__name__
    if kind == "_RepeatDataset" and dataset._count < 0:
        return True
    passes_all = kind.endswith(("MapDataset", "BatchDataset", "PrefetchDataset", "ShuffleDataset"))
    return passes_all and any(map(never_ends, dataset._inputs()))


def can_be_read_again(dataset: Any) -> bool:
    """Whether a `tf.data.Dataset` has no stage of unknown length, as a generator is."""
    return dataset.cardinality() != -2 and all(map(can_be_read_again, dataset._inputs()))


def source_of_labels(dataset: Any) -> Any:
    """Returns the `tf.data.Dataset` whose labels this one passes on unchanged, if there is one."""
    if not hasattr(dataset, "element_spec") or not hasattr(dataset, "_inputs"):
        return None
    sources = dataset._inputs()
    if len(sources) != 1 or hasattr(dataset, "_scan_func"):
        return None
    if hasattr(dataset, "_map_func"):
        graph = dataset._map_func.function.graph
        label = graph.outputs[-1]
        while label.op.type == "Identity":
            label = label.op.inputs[0]
        if len(graph.outputs) < 2 or not any(label is given for given in graph.inputs[1:2]):
            return None
    return sources[0]


def children(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def all_layers(*roots: keras.Layer) -> list[keras.Layer]:
    """Lists the roots and every layer within them, once each, parents first."""
    visited: dict[int, keras.Layer] = {}

    def visit(layer: keras.Layer) -> None:
        if id(layer) not in visited:
            visited[id(layer)] = layer
            for child in children(layer):
                visit(child)

    for root in roots:
        visit(root)
    return list(visited.values())


def own_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Returns the layer's weights, without its children's, under keys that survive a reload."""
    weights = [*layer._trainable_variables, *layer._non_trainable_variables]
    if isinstance(layer, keras.layers.RNN):  # A stateful layer's states are not learned.
        states = {id(state) for state in keras.tree.flatten(layer.states)}
        weights = [weight for weight in weights if id(weight) not in states]
    names = [weight.name for weight in weights]
    by_key = {}
    for index, weight in enumerate(weights):
        is_automatic = re.fullmatch(r"variable(_\d+)?", weight.name)
        if is_automatic or names.count(weight.name) > 1:
            by_key[f"#{index}"] = weight
        else:
            by_key[weight.name] = weight
    return by_key


def state_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that were created as non-trainable, such as moving statistics."""
    created = {id(weight) for weight in layer._non_trainable_variables}
    return [weight for weight in own_weights(layer).values() if id(weight) in created]


def base_weight(layer: keras.Layer, name: str) -> keras.Variable:
    """Returns the variable behind `layer.kernel`, which is a computed tensor under LoRA."""
    if hasattr(layer, f"_{name}"):
        return getattr(layer, f"_{name}")
    return getattr(layer, name)


def attention_projections(layer: keras.Layer) -> dict[str, keras.Layer]:
    """Returns an attention layer's dense layers by role."""
    roles = ("query", "key", "value", "gate", "output")
    by_role = {role: getattr(layer, f"_{role}_dense", None) for role in roles}
    return {role: child for role, child in by_role.items() if child is not None}


def last_operations(model: keras.Layer) -> list[Any]:
    """Returns the operation that makes each of a Functional or Sequential model's outputs."""
    operations = []
    for output in getattr(model, "outputs", None) or []:
        operation, _, index = output._keras_history
        if isinstance(operation, keras.Model):
            inner = last_operations(operation)
            if inner:
                operation = inner[index]
        operations.append(operation)
    return operations


def nodes_of(model: Any) -> list[Any]:
    """Returns the nodes of a model that does nothing but run them, in order. Others have none."""
    if not isinstance(model, keras.Model):
        return []
    if type(model).call is keras.Sequential.call:
        model = model._functional
    if model is None or type(model).call is not Functional.call:
        return []
    by_depth = (model._nodes_by_depth[n] for n in sorted(model._nodes_by_depth, reverse=True))
    return [node for nodes in by_depth for node in nodes if not node.is_input]


def call_for_inference(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a node's operation as its model would under `training=False`.

    From Keras 3.16 on, a mode that the graph has fixed for a layer wins over the model's.
    """
    if isinstance(operation, keras.Layer):
        model_wins = hasattr(functional, "operation_fn")
        if model_wins or kwargs.get("training") is None:
            kwargs = kwargs | {"training": False}
    return operation(*args, **kwargs)


def takes_a_graph(model_class: type) -> bool:
    """Whether Keras would call a subclass's constructor with inputs and outputs, to copy it."""
    return bool(functional_like_constructor(model_class))


def origin(tensor: keras.KerasTensor) -> tuple[Any, int]:
    """Returns the node that makes a symbolic tensor, and its place among the node's outputs."""
    operation, node, index = tensor._keras_history
    return operation._inbound_nodes[node], index


def graph_inputs(model: keras.Model, inputs: Any) -> list[Any]:
    """Returns a batch as tensors in the order, and with the types, of `model.inputs`."""
    return list((getattr(model, "_functional", None) or model)._standardize_inputs(inputs))


def graph_ends(model: keras.Model) -> tuple[Any, Any]:
    """Returns a Functional or Sequential model's symbolic inputs and outputs, in their nesting."""
    graph = getattr(model, "_functional", None) or model
    return graph._inputs_struct, graph._outputs_struct


@contextlib.contextmanager
def keeping_losses(model: keras.Layer) -> Iterator[None]:
    """Keeps calls of the model from clearing what its last one gave to `add_loss`."""
    with contextlib.ExitStack() as stack:
        for layer in filter(lambda layer: layer._losses, all_layers(model)):
            stack.enter_context(shadowed(layer, "_losses", []))
        yield


def loss_function(model: keras.Layer) -> Any:
    """Returns the compiled loss of labels, outputs and sample weights, if there is one."""
    return getattr(model, "_compile_loss", None)


def copy_of_loss(model: keras.Model) -> Any:
    """Returns a new `loss_function`, whose calls leave the model's metrics alone."""
    loss = loss_function(model)
    return type(loss)(*compiled_losses(model), output_names=loss.output_names)


def compiled_losses(model: keras.Layer) -> tuple[Any, Any]:
    """Returns `compile`'s `loss` and `loss_weights`."""
    loss = loss_function(model)
    if loss is None:
        return None, None
    return loss._user_loss, loss._user_loss_weights


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns the very objects that a model was compiled with, by the name of their argument."""
    return dict(model._compile_config.config)


def built_variables(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """Returns the weights that an optimizer was built for."""
    return list(optimizer._trainable_variables)


def moving_averages(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """Returns the average of each of `built_variables`, or `None` for one that has none."""
    return list(optimizer._model_variables_moving_average)


def step_counter(optimizer: keras.optimizers.Optimizer) -> keras.Variable:
    """Returns the variable that counts steps, including those that only accumulate."""
    return optimizer._iterations
