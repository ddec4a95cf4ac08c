"""The figures of a report, drawn by Lets-Plot. It is imported only when one is drawn.

A new figure is a function that gives a `Figure`: from `lines.line_chart`, as in `convergence`, or
from a plot of its own, as in `forest`. Put among a section's parts, it appears in the page and is
saved as figures/NAME.svg.
"""
