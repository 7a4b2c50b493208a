"""Converters of ONNX ops. They keep ONNX's layout, and leave it to a pass to cancel transposes."""
