"""GPTQ (Frantar et al., 2022) and bias correction, layer by layer."""
