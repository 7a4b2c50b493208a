"""LiteRT: its file format, its kernels and its interpreter."""
