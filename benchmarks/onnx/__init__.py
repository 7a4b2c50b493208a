"""The ONNX importer on the standard's own cases, on published models, and beside onnx2tf."""
