"""Run code in processes whose sets are ordered differently."""

import os
import subprocess
import sys


def outputs_under_two_hash_seeds(code):
    return [
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
