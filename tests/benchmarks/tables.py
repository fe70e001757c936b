"""Prints Markdown tables row by row, so that an interrupted benchmark keeps the results so far."""

from statistics import median


def print_row(*cells):
    """Print `cells` as one table row."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title, *columns):
    """Print `title` and a table header with the names in `columns`."""
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def format_median(values, format_spec=",.0f"):
    """Format the median of `values` with `format_spec`, ± half their range as a percentage; "failed" if empty."""
    if not values:
        return "failed"
    center = median(values)
    return f"{center:{format_spec}}" + f" ±{(max(values) - min(values)) / 2 / center:.0%}" * (len(values) > 1)


def find_fastest(results, names):
    """Return the one of `names` with the highest median in `results`, or None if `results` has none of them."""
    return max((name for name in names if name in results), key=lambda name: median(results[name]), default=None)


def format_ratio(results, numerator, denominator):
    """Format the median over the rounds of `results[numerator]` over `results[denominator]`; "" if a key is absent.

    Each ratio is taken within one round, which cancels drift in the machine's speed.
    """
    if numerator not in results or denominator not in results:
        return ""
    # A slow peer has only the first rounds.
    round_pairs = zip(results[numerator], results[denominator], strict=False)
    return f"{median(dividend / divisor for dividend, divisor in round_pairs):.2f}x"
