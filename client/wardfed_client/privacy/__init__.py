"""Differential privacy for each patient: adding or removing one changes little of what leaves.

`budget` lists every release and sizes its noise. `noise` is the only way from a sum over patients
to something that may be sealed. `releases` and `spending` keep the secret and the account on disk.
All else is computed from noisy totals and from the study file, and costs nothing.
"""
