"""Reading an ONNX file, and finding the scores, labels and classes among its graph's outputs."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from advgeom.core.errors import AdvgeomError, cause

MOST_BYTES = 2**31 - 2**26  # of weights: a graph is handed over as one protocol buffer, which holds 2 GB
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
CLASS_ATTRIBUTES = ("classlabels_ints", "classlabels_int64s", "classlabels_strings")
# Exporters lead the index of the highest score to a label through these. The last looks it up in a list.
LABEL_STEPS = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "ArrayFeatureExtractor")


class ScoreOutput(NamedTuple):
    """A floating-point output of a graph.

    Attributes
    ----------
    name
        Its name in the file.
    squash
        "Softmax" or "Sigmoid" if it is the result of one, and otherwise None.
    source
        The value that goes into `squash`, or without one the output's own.
    value
        The output's own value.
    """

    name: str
    squash: str | None
    source: str
    value: str


class LabelOutput(NamedTuple):
    """An output with one whole number or text for each input.

    Attributes
    ----------
    name
        Its name in the file.
    operation
        The operation that decides it.
    is_highest_score
        Whether it is by construction the class of the highest score in one of the other outputs.
    """

    name: str
    operation: str
    is_highest_score: bool


def read_model(path: Path) -> onnx.ModelProto:
    """Read a file with its external weights. The library refuses those that lie outside its folder."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        size = sum(math.prod(one.dims) * _item_bytes(one) for one in model.graph.initializer)
        if size <= MOST_BYTES:
            onnx.load_external_data_for_model(model, str(path.parent))
    except Exception as error:  # protobuf and onnx have errors of their own
        raise AdvgeomError(
            f"{path} cannot be read as an ONNX model ({cause(error)}). Export it again, and keep any file of "
            "external weights beside it."
        ) from error
    if size > MOST_BYTES:
        raise AdvgeomError(
            f"{path} has {size / 2**30:.1f} GB of weights, and the limit is 2 GB. Pass the PyTorch model, or "
            "a function that runs the file in ONNX Runtime."
        )
    if not model.graph.input or not model.graph.output:
        raise AdvgeomError(f"{path} holds no graph with an input and an output. Export the model again.")
    return model


def _item_bytes(tensor: TensorProto) -> int:
    return helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def attributes(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes by name."""
    return {one.name: helper.get_attribute_value(one) for one in node.attribute}


def score_outputs(model: onnx.ModelProto) -> list[ScoreOutput]:
    """List the outputs that may hold scores. Of scikit-learn's list of dicts, that is the table behind it."""
    found = []
    for output in model.graph.output:
        value, node = _origin(model, output.name, ("Identity", "ZipMap"))
        is_table = output.type.HasField("sequence_type") and value != output.name
        if is_table or output.type.tensor_type.elem_type in FLOATS:
            of_rows = is_table or len(output.type.tensor_type.shape.dim) == 2
            along_rows = node.op_type == "Softmax" and of_rows and attributes(node).get("axis", 1) in (1, -1)
            if along_rows or node.op_type == "Sigmoid":
                found.append(ScoreOutput(output.name, node.op_type, node.input[0], value))
            else:
                found.append(ScoreOutput(output.name, None, value, value))
    return found


def label_output(model: onnx.ModelProto, scores: Sequence[ScoreOutput]) -> LabelOutput | None:
    """Find the first output that holds labels, if there is one."""
    output = next(filter(_holds_labels, model.graph.output), None)
    if output is None:
        return None
    _, node = _origin(model, output.name, LABEL_STEPS)
    ranks = node.op_type == "ArgMax" and attributes(node).get("axis") in (1, -1)
    ranked = _origin(model, node.input[0], ("Identity",))[0] if ranks else None
    is_highest = any(ranked in (one.source, one.value) for one in scores)
    return LabelOutput(
        output.name, node.op_type, is_highest and not attributes(node).get("select_last_index")
    )


def _holds_labels(output: ValueInfoProto) -> bool:
    kind = output.type.tensor_type
    one_each = all(side.dim_value == 1 for side in kind.shape.dim[1:])
    return output.type.HasField("tensor_type") and kind.elem_type not in FLOATS and one_each


def listed_classes(model: onnx.ModelProto) -> list[Any] | None:
    """Return the labels that the graph's operations list, in the order of its scores, or None."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in reversed(model.graph.node):
        lists = [value for name, value in attributes(node).items() if name in CLASS_ATTRIBUTES]
        looks_up = node.op_type == "ArrayFeatureExtractor" and node.input[0] in weights
        if looks_up and _origin(model, node.input[1], LABEL_STEPS)[1].op_type == "ArgMax":
            lists.append(numpy_helper.to_array(weights[node.input[0]]).ravel().tolist())
        if lists:
            return [label.decode() if isinstance(label, bytes) else label for label in lists[0]]
    return None


def _origin(model: onnx.ModelProto, value: str, passing: Collection[str]) -> tuple[str, NodeProto]:
    """Follow a value back through some kinds of operation. Return the value there, and the node behind it."""
    makers = {output: node for node in model.graph.node for output in node.output}
    while (node := makers.pop(value, NodeProto())).op_type in passing:
        value = node.input[node.op_type == "ArrayFeatureExtractor"]
    return value, node


def with_outputs(model: onnx.ModelProto, values: Sequence[str]) -> onnx.ModelProto:
    """Copy a model, with these values as its outputs and without the nodes that they do not need."""
    other = onnx.ModelProto()
    other.CopyFrom(model)
    needed = set(values)
    for index, node in reversed(list(enumerate(model.graph.node))):
        if needed.isdisjoint(node.output) and node.op_type in (*LABEL_STEPS, "ArgMax", "ZipMap"):
            del other.graph.node[index]
        else:
            needed.update(_read_by(node))
    del other.graph.output[:]
    other.graph.output.extend(map(helper.make_empty_tensor_value_info, dict.fromkeys(values)))
    return other


def _read_by(node: NodeProto) -> list[str]:
    """List the values that a node reads, with those that the branches of an If or a Loop read."""
    inner = [name for one in node.attribute for part in one.g.node for name in _read_by(part)]
    return [*node.input, *inner]
