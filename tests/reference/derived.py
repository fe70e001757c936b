"""The reference of a layer that has none in layers.py: its ONNX form in float64, differentiated numerically."""

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from partrain.ir.onnx_builder import OnnxBuilder

STEP = 1e-6


def run_from_onnx(node, op, tensors, *inputs):
    """As the functions of layers.py. It takes two forward passes per input value, so keep such a case small."""

    def forward(tensors, inputs):
        builder = OnnxBuilder({node.get_tensor_name(name): values for name, values in tensors.items()})
        # ONNX would round the weights to float32.
        add_constant = builder.add_constant
        builder.add_constant = lambda values, dtype=np.float64: add_constant(values, dtype)
        feeds = {f"input{index}": x for index, x in enumerate(inputs)}
        output = op.export_onnx(builder, node, *feeds)
        feeds |= builder.constants
        for operator, names, name, attributes in builder.nodes:
            evaluator = ReferenceEvaluator(helper.make_node(operator, names, [name], **attributes))
            [feeds[name]] = evaluator.run(None, {key: feeds[key] for key in names if key})
        return feeds[output].reshape(-1, *node.output_shape)

    def backward(gradient):
        def differentiate(values, leading_axes):
            """Samples are independent, so one perturbation of an input serves all of them."""
            result = np.zeros(values.shape)
            for index in np.ndindex(values.shape[len(leading_axes) :]):
                position, sides = (*leading_axes, *index), []
                original = values[position].copy()
                for step in STEP, -STEP:
                    values[position] = original + step
                    sides.append(forward(tensors, inputs))
                values[position] = original
                result[position] = (gradient * np.subtract(*sides)).sum((1, 2, 3) if leading_axes else None) / (
                    2 * STEP
                )
            return result

        return [differentiate(x, [slice(None)]) for x in inputs], {k: differentiate(v, []) for k, v in tensors.items()}

    inputs = [x.copy() for x in inputs]
    return forward(tensors, inputs), backward
