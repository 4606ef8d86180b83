"""Finds a graph's weights: its constants, the codes that it already holds, and the nodes that read them."""
