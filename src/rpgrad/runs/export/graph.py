"""A builder for ONNX graphs."""

from importlib import metadata
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

_OPSET_VERSION, _IR_VERSION = 17, 8  # supported by ONNX Runtime 1.13 and later

type TensorName = str
"""Identifies a tensor in a `Graph`. Its first axis is the batch, and most intermediate tensors have two axes."""


class Graph:
    """An ONNX graph under construction. Every `shape` parameter excludes the batch axis."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def add_input(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> TensorName:
        self._inputs.append(_make_value_info(name, dtype, shape))
        return name

    def add_optional_input(self, name: str, default: np.ndarray) -> TensorName:
        """Add an input with a `default` value. Its first axis may differ from the batch size, and is broadcast."""
        self._inputs.append(_make_value_info(name, default.dtype, default.shape[1:], first_axis_name="rows"))
        self._constants.append(numpy_helper.from_array(default, name))
        return name

    def add_output(self, name: str, tensor: TensorName, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        reshaped_tensor = self.reshape(self.cast(tensor, dtype), shape)
        self._nodes.append(helper.make_node("Identity", [reshaped_tensor], [name]))
        self._outputs.append(_make_value_info(name, dtype, shape))

    def add_node(self, operator: str, *operands: TensorName | ArrayLike, **attributes: Any) -> TensorName:
        """Add a node and return its output. An operand that is not a name becomes a constant of its NumPy dtype."""
        input_names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        output_name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def cast(self, tensor: TensorName, dtype: DTypeLike) -> TensorName:
        return self.add_node("Cast", tensor, to=_get_onnx_dtype(dtype))

    def reshape(self, tensor: TensorName, shape: tuple[int, ...]) -> TensorName:
        return self.add_node("Reshape", tensor, np.array([0, *shape], np.int64))  # 0 copies the batch size

    def slice_columns(self, tensor: TensorName, start: int, stop: int) -> TensorName:
        return self.add_node("Slice", tensor, *np.array([[start], [stop], [1]], np.int64))

    def concatenate(self, tensors: list[TensorName]) -> TensorName:
        return tensors[0] if len(tensors) == 1 else self.add_node("Concat", *tensors, axis=1)

    def apply_affine(self, tensor: TensorName, scale: np.ndarray, offset: np.ndarray) -> TensorName:
        return self.add_node("Add", self.add_node("Mul", tensor, scale), offset)

    def clip(self, tensor: TensorName, low: np.ndarray, high: np.ndarray) -> TensorName:
        return self.add_node("Min", self.add_node("Max", tensor, low), high)

    def build_model(self, metadata_properties: dict[str, str]) -> onnx.ModelProto:
        model = helper.make_model(
            helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, self._constants),
            opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
            ir_version=_IR_VERSION,
            producer_name="rpgrad",
            producer_version=metadata.version("rpgrad"),
        )
        helper.set_model_props(model, metadata_properties)
        return model

    def _add_constant(self, value: ArrayLike) -> TensorName:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _get_onnx_dtype(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _make_value_info(
    name: str, dtype: DTypeLike, shape: tuple[int, ...], first_axis_name: str = "batch"
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _get_onnx_dtype(dtype), [first_axis_name, *shape])
