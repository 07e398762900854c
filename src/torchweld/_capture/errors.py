"""Why a function has no graph."""


class Uncapturable(Exception):
    """The function does something that a graph cannot stand for. The message says what."""


class NeedsPython(Uncapturable):
    """Dynamo gets this wrong too, or gains nothing, so the function runs as it is."""


class TraceFailed(Uncapturable):
    """The function raised while it was traced. Only an eager run can tell bad input from a limit of tracing."""
