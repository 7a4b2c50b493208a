"""The grids of quantization-aware training (QAT), handled without a framework."""
