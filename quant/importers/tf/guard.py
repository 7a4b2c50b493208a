"""Refuses graphs that reach outside themselves.

The importer and the converter evaluate only ops that have no state, so this list has to be
complete for those. The ops with state are in it so that users learn what is wrong.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from quant.api.errors import InputError
from quant.importers.tf.graphs import Node

# What every SavedModel holds to write and read its checkpoint. They are never run here.
SAVER_OPS = ("SaveV2", "RestoreV2", "MergeV2Checkpoints", "Save", "SaveSlices", "Restore")

_REACHES = {
    "runs Python code": r"(Eager)?PyFunc.*",
    "runs embedded code": r"XlaCallModule|XlaCustomCall.*|Abort",
    "uses the network": r"(Try)?Rpc.*|RemoteCall|_?(Host)?(Send|Recv)|Collective.*|DataService.*",
    "reads or writes files": (
        r"(Read|Write)File|MatchingFiles|ImmutableConst|FileSystem.*|.*FromTextFile.*"
        r"|Save(V2|Slices)?|Restore(V2|Slice)?|MergeV2Checkpoints|DistributedSave"
        r"|LoadAndRemapMatrix|GenerateVocabRemapping|(De|En)codeProto.*"
        r"|.*Reader(V2)?|Reader.*|RecordInput|.*Dataset.*"
        r"|Debug(Identity|NanCount|NumericSummary).*|CreateSummary.*|Write.*Summary|ImportEvent"
    ),
}
_PATTERN = re.compile("|".join(f"(?P<_{i}>{p})" for i, p in enumerate(_REACHES.values())))


def refuse_op(name: str, op: str) -> None:
    if match := _PATTERN.fullmatch(op):
        raise _refusal(name, op, list(_REACHES)[int(str(match.lastgroup)[1:])])


def refuse_outside_ops(nodes: Iterable[Node], but: Collection[str] = ()) -> None:
    for node in nodes:
        if node.op not in but:
            refuse_op(node.name, node.op)
        stream = node.attr.get("output_stream") if node.op == "PrintV2" else None
        if stream is not None and stream.s.startswith(b"file://"):
            raise _refusal(node.name, node.op, "writes a file")


def _refusal(name: str, op: str, reach: str) -> InputError:
    return InputError(
        "unsafe_model",
        f"Node {name} has the op {op}, which {reach}, so the model was not run. Export the model "
        "without that op; in a frozen graph, the recipe's `inputs` and `outputs` can cut it off.",
    )
