"""Plots, tables, sentences and widgets."""
