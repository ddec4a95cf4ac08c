"""Errors that people read. The command prints them without a traceback."""


class WardfedError(Exception):
    """Stops this node. The message names the cause and what to do, and stays on this machine."""


class Public(WardfedError):
    """Stops a hospital for a cause that owes nothing to its data, and that servers are told."""


class NoModel(WardfedError):
    """The study is over for this node, without a model. Starting it again will not change that."""


class StudyError(WardfedError):
    """Ends the study for everyone, without a model.

    Raise it only for what every hospital can see in a total. The message goes to the servers, so
    it may name a column, and never a value or a count.
    """
