"""What an op that was exported in training would have been after `eval()`."""

from __future__ import annotations

from collections.abc import Container

from pir.formats.torch.document import Graph, Node, walk

_SWITCHES = {
    **dict.fromkeys("dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout".split(), "train"),
    **dict.fromkeys("lstm gru rnn_tanh rnn_relu".split(), "train"),
    **dict.fromkeys("batch_norm native_batch_norm rrelu".split(), "training"),
    **dict.fromkeys("_native_batch_norm_legit _native_batch_norm_legit_functional".split(), "training"),
    "instance_norm": "use_input_stats",
    "scaled_dot_product_attention": "dropout_p",
}
"""The argument that is false, or 0, in evaluation."""
_NORMS_IN_EVALUATION = ("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
BATCH_COUNT = "num_batches_tracked"
"""The buffer in which a norm counts its batches, which it does only in training."""


def _switch(node: Node) -> str | None:
    arguments = dict(node.arguments)
    if "norm" in node.op and arguments.get("running_mean") is None:  # it takes the batch's statistics either way
        return None
    if arguments.get("dropout") == 0:  # a recurrent layer
        return None
    switch = _SWITCHES.get(node.op.removesuffix("_"))
    return switch if switch in arguments else None


def in_evaluation(node: Node) -> Node | None:
    """None if it would have been the same."""
    if node.op.startswith("_batch_norm_with_update"):
        return node._replace(op="_batch_norm_no_update")
    switch = _switch(node)
    if switch is None or dict(node.arguments)[switch] in (False, 0):
        return None
    return node._replace(arguments=[(name, False if name == switch else x) for name, x in node.arguments])


def is_refined_in_training(buffer: str, names: Container[str]) -> bool:
    """Whether it is one of the two vectors of a spectral norm, as a parametrization or as a hook."""
    if buffer.endswith(("._u", "._v")):
        return "parametrizations" in buffer.split(".")
    return buffer.endswith(("_u", "_v")) and f"{buffer[:-2]}_orig" in names


def shows_evaluation(graph: Graph) -> bool:
    """Whether it is plain from the ops that the model was exported after `eval()`."""
    nodes = list(walk(graph))
    if any(map(in_evaluation, nodes)):
        return False
    return any(node.op in _NORMS_IN_EVALUATION or _switch(node) not in (None, "dropout_p") for node in nodes)
