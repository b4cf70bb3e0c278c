"""`HNSW`: a hierarchical navigable small-world graph (arXiv 1603.09320)."""
