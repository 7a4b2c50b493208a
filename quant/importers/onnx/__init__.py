"""Imports ONNX models straight to the graph type, with onnxruntime as their reference."""
