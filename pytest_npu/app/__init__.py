"""Running a user's own program on the board, and observing each model that it uses.

``launch`` is one run from start to end. It turns the tap's record (``from_tap``), or failing that
the logs (``from_logs``), into observations, which the ordinary checks then judge.
"""
