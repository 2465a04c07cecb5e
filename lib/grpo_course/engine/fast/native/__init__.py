"""A layer's operations again, in C, for a Linux x86 machine that has gcc.

They only add speed. The torch versions in the folder above say the same in fewer lines, and run everywhere.
"""
