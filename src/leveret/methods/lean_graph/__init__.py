"""The lean layout of `Graph`: neighbour ids and two small codes for each node, in cluster order.

It shares its build, its inserts and its rounds with `graph`, and needs no 8-bit codes of the rows.
"""
