"""Cross-layer equalization (Nagel et al., 2019), weighted by the effect on the outputs."""
