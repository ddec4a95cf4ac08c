"""A federation on one machine: `simulate`, and `split` and `demo`, which give it data."""
