"""The GPU path: a transformers model's own modules, with another attention function.

`packing.py` stores each distinct token of a batch once, for the gradient pass and for prefill. `sampler.py`
decodes with one CUDA graph replay per token. Everything except graph capture also runs on a CPU.
"""
