"""Replace the nodes of one operator by a graph."""

from collections.abc import Sequence

import onnx
import onnx.inliner
from onnx import helper

from onnxtrain.errors import listed
from onnxtrain.graph.io import protos
from onnxtrain.graph.io.editor import Editor, claim
from onnxtrain.utils.opsets import restate


def onnx_rewrite_operator(
    onx: onnx.ModelProto,
    op_type: str,
    sub_onx: onnx.ModelProto,
    recursive: bool = True,
    debug_info: Sequence[object] | None = None,
) -> onnx.ModelProto:
    """A copy of a model in which each node of one operator is replaced by a graph.

    Parameters
    ----------
    onx : ModelProto
        The bodies of its local functions are left as they are.
    op_type : str
        Such as ``"Relu"``.
    sub_onx : ModelProto
        Its inputs and outputs stand for the node's, in order. An input that the node skips keeps
        its place. The node's attributes are not read. Each replacement gets its own copy of the
        initializers. If the opsets differ, its nodes must have an equal at the opset of `onx`.
    recursive : bool, default=True
        Whether to replace nodes in the subgraphs of If, Loop and Scan too.
    debug_info : list, optional
        Context to add to an error.

    Returns
    -------
    ModelProto
    """
    result = protos.copy_model(onx)
    # Inner graphs come first, since they may lie in a node that is replaced.
    graphs = protos.all_graphs(result.graph)[::-1] if recursive else [result.graph]
    graphs = [graph for graph in graphs if any(node.op_type == op_type for node in graph.node)]
    protos.check_model_type(sub_onx)
    if not graphs:
        return result
    edit = Editor(result)
    try:
        body = _adopt(result, sub_onx)
        for graph in graphs:
            edit.graph, edit.position = graph, 0
            for node in list(graph.node):
                if node.op_type == op_type:
                    _expand(edit, node, body)
                else:
                    edit.position += 1
    except ValueError as error:
        if debug_info:
            error.add_note(f"debug_info: {debug_info}")
        raise
    return result


def _adopt(model: onnx.ModelProto, sub: onnx.ModelProto) -> onnx.GraphProto:
    """The graph of `sub` at the opset of `model`, which now imports the domains that it needs."""
    sub = onnx.inliner.inline_local_functions(sub) if sub.functions else protos.copy_model(sub)
    have = protos.opsets_of(model)
    if "" in have:
        restate(sub, have[""])
    used = {node.domain for graph in protos.all_graphs(sub.graph) for node in graph.node}
    for domain, version in protos.opsets_of(sub).items():
        if domain in used and domain not in have:
            model.opset_import.append(helper.make_opsetid(domain, version))
        elif domain in used and have[domain] != version:
            raise ValueError(
                f"sub_onx imports {domain!r} at version {version}, and the model at {have[domain]}."
            )
    return sub.graph


def _expand(edit: Editor, node: onnx.NodeProto, body: onnx.GraphProto) -> None:
    """Replace `node`, at the editor's position, by a copy of `body`."""
    stored = {tensor.name for tensor in body.initializer}
    formal = [info.name for info in body.input if info.name not in stored]
    inputs, outputs = list(node.input), [name for name in node.output if name]
    while inputs and not inputs[-1]:
        inputs.pop()
    if (len(inputs), len(outputs)) != (len(formal), len(body.output)):
        raise ValueError(
            f"The {node.op_type} node that computes {listed(outputs)} has {len(inputs)} inputs and "
            f"{len(outputs)} outputs, but sub_onx has {len(formal)} and {len(body.output)}."
        )
    copy = onnx.GraphProto()
    copy.CopyFrom(body)
    public = dict(zip(formal, inputs, strict=True))
    read = {name for graph in protos.all_graphs(body) for each in graph.node for name in each.input}
    if absent := [name for name in formal if name in read and not public[name]]:
        raise ValueError(
            f"sub_onx reads {listed(absent)}, which the {node.op_type} node that computes "
            f"{listed(outputs)} omits."
        )
    for info, output in zip(body.output, outputs, strict=True):
        name = info.name
        if name in public or name in stored:  # It cannot go by two names.
            name = claim(name, protos.tensor_names(copy))
            copy.node.append(helper.make_node("Identity", [info.name], [name]))
        public[name] = output
    edit.prefix = node.name or node.op_type
    edit.splice(copy, public)
    edit.replace()
