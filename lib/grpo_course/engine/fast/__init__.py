"""Compute each distinct token once.

Read `tree`, `attention`, `linear`, `rowwise`, `layer`, `forward` and `sampling` in that order.
`native` repeats `attention`, `linear` and `rowwise` in C, and `operations` picks between the two.
"""
