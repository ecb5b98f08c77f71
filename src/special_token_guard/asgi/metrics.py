"""The interface through which the request handler records metrics."""

OUTCOMES = ("clean", "changed", "reported", "refused", "exempt")


class Metrics:
    """Records nothing, since the middleware has no metrics route. The proxy has a subclass."""

    def add_value(self, series: str, amount: float = 1) -> None:
        """Adds `amount` to `series`: one of `OUTCOMES`, or a metric's name without `stg_`.

        A request adds to one outcome, and at most once to `check_seconds_total`.
        """
