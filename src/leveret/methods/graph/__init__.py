"""`Graph`: a single-layer neighbour graph whose edges carry 1-bit codes of their targets.

Both this layout and `lean_graph` use:

- for the build, `nearest`, `leaves` and `neighbors`, which need no traversal;
- for later changes, `linker` and `insert`;
- for a search, `adjacency`, `entry_points`, `routing`, `frontier`, `rounds` and `scorer`.

Only this layout uses `edges` for its nodes, `traversal`, `edge_linker`, `build` and `erase`.
"""
