"""Language models: finding their ends, driving their cache, and samples that they write."""
