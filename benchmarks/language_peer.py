"""One job of litert-quantizer on a language model, as the process that is timed.

python -m benchmarks.language_peer METHOD BITS MODEL ROWS OUTPUT
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from litert_quantizer import qtyping, quantizer

METHODS = {"min-max": "min_max_uniform_quantize", "octav": "OCTAV", "gptq": "GPTQ"}


def quantize(method: str, bits: int, model: str, rows: str, output: str) -> None:
    """Its GPTQ leaves the table to OCTAV, since it runs out of memory on the last layer."""
    kinds, grains = qtyping.TFLOperationName, qtyping.QuantGranularity
    grain = grains.BLOCKWISE_32 if bits == 4 else grains.CHANNELWISE
    tool = quantizer.Quantizer(model)
    for_table = METHODS["octav" if method == "gptq" else method]
    tool.add_dynamic_config(".*", kinds.FULLY_CONNECTED, bits, grain, METHODS[method])
    tool.add_dynamic_config(".*", kinds.EMBEDDING_LOOKUP, bits, grain, for_table)
    statistics = None
    if method == "gptq":
        interpreter = Interpreter(model)
        head = re.escape(interpreter.get_output_details()[0]["name"])
        ((key, ends),) = interpreter.get_signature_list().items()
        del interpreter
        tool.add_dynamic_config(head, kinds.FULLY_CONNECTED, bits, grain, for_table)
        samples = [{ends["inputs"][0]: row[None]} for row in np.load(rows)]
        statistics = tool.calibrate({key: samples}, num_threads=len(os.sched_getaffinity(0)))
    Path(output).write_bytes(tool.quantize(statistics).quantized_model)


if __name__ == "__main__":
    quantize(sys.argv[1], int(sys.argv[2]), *sys.argv[3:6])
