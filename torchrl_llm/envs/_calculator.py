"""A tool that ships with the package."""

from decimal import Context

from .._arithmetic import evaluate


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // ** %, as in (12 + 3) * 4.
    """
    value = evaluate(str(expression))
    if value.denominator == 1:
        return str(value.numerator)
    rounding = Context(prec=15)
    return format(rounding.divide(value.numerator, value.denominator).normalize(rounding), "f")
