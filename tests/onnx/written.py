"""Small graphs written out in ONNX's text form, for what no exporter produces on request."""

import numpy as np
import onnx
import onnxruntime
import torch

# A decoder layer with 2 heads of 16.
INPUTS = (
    "float[B,S,32] q, float[B,S,32] k, float[B,S,32] v, int32[B,T] attention_mask, "
    "float[B,2,P,16] past_key, float[B,2,P,16] past_value"
)
OUTPUTS = "float[B,S,32] y, float[B,2,T,16] present_key, float[B,2,T,16] present_value"


def write(path, body, inputs=INPUTS, outputs=OUTPUTS, opset=23, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} written ({inputs}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    onnx.save(model, path)
    return path


def multi_head(attributes="num_heads=2, unidirectional=1", q="q", k="k", bias='""', y="y"):
    return (
        f"{y}, present_key, present_value = com.microsoft.MultiHeadAttention<{attributes}>"
        f'({q}, {k}, v, {bias}, attention_mask, "", past_key, past_value)'
    )


def unfused(path, scores="s = Add(product, bias)", weights="w = Softmax(s)", outputs="", **constants):
    """Attention between operands that are already split into heads. Queries and keys differ in number."""
    body = f"kt = Transpose<perm=[0,1,3,2]>(k) product = MatMul(q, kt) {scores} {weights} y = MatMul(w, v)"
    inputs = "float[B,2,S,8] q, float[B,2,L,8] k, float[B,2,L,8] v, float[B,1,1,L] bias"
    return write(path, body, inputs, "float[B,2,S,8] y" + outputs, **constants)


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def nodes(path, op_type):
    """The attributes of each node of this type."""
    found = [node for node in onnx.load(path, load_external_data=False).graph.node if node.op_type == op_type]
    return [{each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} for node in found]


def normal(*shape):
    return torch.randn(shape).numpy()
