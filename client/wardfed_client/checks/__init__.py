"""Each hospital checks its own rows against the rest's, as nobody else can look at them.

It seals a few rounded figures, takes its own part away from their total, and compares:

    amounts      another unit, or a measurement that is constant or unfilled only here
    directions   a label or level the wrong way round
    twins        the same rows at another hospital

`columns` is what a model hands over, and `compare` joins the three.
"""
