"""Command-line options that several benchmarks have."""


def add_selection(parser, flag, choices, default=None):
    """Adds `flag`, which selects a subset of `choices`. With no `default`, all are selected."""
    parser.add_argument(flag, nargs="+", choices=list(choices), default=default or list(choices))


def add_seconds(parser, default):
    parser.add_argument("--seconds", type=float, default=default, help="for timing each case")


def add_trace(parser):
    parser.add_argument("--trace", action="store_true", help="call through spotweld.trace")
