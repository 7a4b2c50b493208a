"""The .tflite file format, to and from the graph type."""
