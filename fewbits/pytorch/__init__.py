"""Turns a PyTorch module into ONNX, in the process of a caller who has PyTorch."""
