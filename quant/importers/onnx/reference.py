"""Runs the source on onnxruntime, with its graph optimizations off, as the reference."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from quant.api.errors import InputError
from quant.importers.onnx.files import OnnxFile
from quant.importers.onnx.tensors import type_name
from quant.ir.grid import Array

_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_FATAL_ONLY = 4
_LARGE_BYTES = 1 << 30


class OnnxRuntime:
    """Takes and gives arrays as the imported graph does. Threads may share it.

    `cut` is the part of the model that the recipe's `inputs` and `outputs` leave.
    """

    def __init__(
        self, file: OnnxFile, inputs: Sequence[onnx.ValueInfoProto], cut: onnx.ModelProto | None
    ) -> None:
        self.path = file.path
        self.is_large = file.stored_bytes > _LARGE_BYTES
        self.content = cut.SerializeToString() if cut else None
        self.owner = file.owner  # of the folder, if that is a temporary one
        self.types = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in inputs
        }
        self._lock = threading.Lock()
        self._session: Any = None

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        pairs = zip(self.types.items(), inputs, strict=True)
        feeds = {name: np.asarray(values, dtype) for (name, dtype), values in pairs}
        try:
            with self._lock:
                self._session = self._session or self._open()
            results = self._session.run(None, feeds)
        except Exception as error:  # its errors have no base class of their own
            cause = " ".join(str(error).replace(str(self.path), "the model").split())[:500]
            raise InputError(
                "model_does_not_run",
                f"onnxruntime, which is the reference, cannot run the model on these samples: "
                f"{cause} Check that the data suits the model, and that it runs for you.",
            ) from None
        return [
            values.astype(type_name(onnx.helper.np_dtype_to_tensor_dtype(values.dtype)), copy=False)
            for values in results
        ]

    def _open(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Samples run side by side, and so the figures are the same at any thread count.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = _FATAL_ONLY
        # Packing copies each weight, where mapping the file shares it.
        options.add_session_config_entry("session.disable_prepacking", str(int(self.is_large)))
        options.add_session_config_entry(_FOLDER_KEY, str(self.path.parent))
        return onnxruntime.InferenceSession(
            self.content or self.path, options, ["CPUExecutionProvider"]
        )
