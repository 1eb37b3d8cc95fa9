"""One line for each figure, with its target if it has one."""


def show(title, value, unit, at_most=None, at_least=None):
    number = f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.2f}"
    verdict = ""
    if at_most is not None:
        verdict = f"{'meets' if value <= at_most else 'MISSES'} <= {at_most:,}"
    if at_least is not None:
        verdict = f"{'meets' if value >= at_least else 'MISSES'} >= {at_least:,}"
    print(f"  {title:<62}{number:>11} {unit:<9}{verdict}".rstrip(), flush=True)
