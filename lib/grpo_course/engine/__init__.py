"""Tokens and tensors: sampling, log-probabilities, constraints, and the bridge to TRL."""

import logging

# peft imports bitsandbytes, which on some CPUs asks for an inference kernel that `loading.py` turns off.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "gemm_4bit_forward" not in str(record.msg)
)
