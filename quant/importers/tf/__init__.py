"""Imports Keras models, SavedModels and frozen graphs, by way of TensorFlow's float converter."""

import os

# These are read when TensorFlow and Keras are first imported, which the submodules do.
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
