"""Finds out which indices of which tensors are coupled, by recording a forward pass.

Start with graph.py, which defines labels, slots, units, pins and marks, and planes.py, which defines planes. tracer.py
runs the pass, and rules/ says how planes pass through each op.
"""
