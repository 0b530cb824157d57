"""Size, depth and cost. Where the cost is at stake, a wrong algorithm would never finish."""

import pytest

from broker.delivery.selector import parse_selector
from broker.model.errors import ClientError
from tests.selector.verdict import verdict

NESTINGS = {
    "brackets": lambda depth: "(" * depth + "n = 1" + ")" * depth,
    "nots": lambda depth: "NOT " * depth + "n = 1",
    "signs": lambda depth: "-" * depth + "n = 1",
    "sums": lambda depth: "0 + 1 * (" * depth + "n" + ")" * depth + " = 1",
    "conditions": lambda depth: "FALSE OR TRUE AND TRUE = (" * depth + "n = 1" + ")" * depth,
}


def test_size_is_counted_in_bytes():
    value = "é" * 2045
    assert parse_selector(f"x = '{value}'")({"x": value})
    with pytest.raises(ClientError, match="limit of 4096 bytes"):
        parse_selector(f"x = '{value}' ")


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_depth(nest):
    assert parse_selector(nest(64))({"n": "1"})
    with pytest.raises(ClientError, match="limit of 64 levels"):
        parse_selector(nest(65))


@pytest.mark.parametrize("opening", ["(", "a IN ((", "a OR a AND a = 1 + 1 * (", "a OR a AND a IN (("])
def test_nesting_is_refused_before_the_stack_runs_out(opening):
    with pytest.raises(ClientError, match="limit of 64 levels"):
        parse_selector(opening * (4096 // len(opening)))


@pytest.mark.parametrize(
    "selector",
    [
        pytest.param("+".join("1" * 2040) + " = 2040", id="sum"),
        pytest.param("n" + "*n/n" * 1020 + " = 1", id="product"),
        pytest.param("a OR " * 818 + "n = 1", id="or"),
        pytest.param("NOT(-n>0)AND " * 314 + "n = 1", id="shallow-nestings"),
        pytest.param("n IN (" + "'a'," * 1020 + "'1')", id="in"),
    ],
)
def test_flat_chain_is_not_deep(selector):
    assert parse_selector(selector)({"n": "1"})


def test_integer_overflow_goes_on_in_floating_point_until_that_overflows():
    headers = {"n": str(2**62)}
    assert verdict("n * n > n AND n * n + 1 = n * n", headers) is True
    assert verdict("*".join("n" * 2000) + " > 0", headers) is None


def test_huge_digit_string_is_not_a_number():
    assert verdict("n > 0", {"n": "9" * 100}) is True
    assert verdict("n > 0", {"n": "9" * 65536}) is None


@pytest.mark.parametrize(
    "pattern", ["%a" * 30 + "%b", "%a" * 30 + "%b%", "%a_" * 30 + "b%", "%_" * 2000 + "b%"]
)
def test_like_does_not_backtrack(pattern):
    selector = parse_selector(f"x LIKE '{pattern}'")
    assert not selector({"x": "a" * 65536})
    assert selector({"x": "a" * 65536 + "b"})
