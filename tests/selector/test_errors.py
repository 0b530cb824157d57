"""A bad selector is refused with its cause and its place."""

import pytest

from broker.delivery.selector import parse_selector
from broker.model.errors import ClientError


@pytest.mark.parametrize(
    ("selector", "column", "cause"),
    [
        ("a = = 1", 5, "expected a header name"),
        ("a = 1 AND", 10, "expected a header name"),
        ("a = NOT b", 5, "expected a header name"),
        ("a = 1 b = 2", 7, "expected an operator"),
        ("a = 1)", 6, "expected an operator"),
        ("a OR (b", 8, "to close the '(' at column 6"),
        ("1 < a < 3", 7, "expected AND or OR"),
        ("a IS NULL + 1", 11, "expected AND or OR"),
        ("a = 'it''s", 5, "string is never closed"),
        ('"a = 1', 1, "quoted name is never closed"),
        ("a /* b", 3, "comment is never closed"),
        ('"" = 1', 1, "cannot be empty"),
        ("a && b", 3, "unexpected character '&'"),
        ("a.b = 1", 2, "unexpected character '.'"),
        ("a = 12abc", 5, "malformed number"),
        ("a = 1_0", 5, "malformed number"),
        ("a = 1.5L", 5, "malformed number"),
        ("a = 0x", 5, "malformed number"),
        ("a = 09", 5, "octal"),
        ("a = 9223372036854775809", 5, "64 bits"),
        ("a = 1e999", 5, "double"),
        ("a = " + "1" * 101, 5, "100 characters"),
        ("a = NULL", 5, "NULL can only follow IS"),
        ("a IS 1", 6, "expected NULL"),
        ("a NOT = 1", 7, "BETWEEN, IN or LIKE"),
        ("a BETWEEN 1 OR 2", 13, "expected AND"),
        ("a IN 'x'", 6, "'(' after IN"),
        ("a IN ()", 7, "a literal"),
        ("a IN ('x' 'y')", 11, "',' or ')'"),
        ("a IN ('x', b)", 12, "literals"),
        ("a IN (TRUE)", 7, "literals"),
        ("a IN ('x', 1)", 12, "cannot mix"),
        ('a LIKE "x"', 8, "single quotes after LIKE"),
        ("a LIKE 'x' ESCAPE 1", 19, "single quotes after ESCAPE"),
        ("a LIKE 'x' ESCAPE ''", 19, "exactly one character"),
        ("a + 1", 1, "expected a condition, not a number"),
        ("a OR 'x'", 6, "expected a condition, not a string"),
        ("a > '5'", 5, "expected a number, not a string"),
        ("a + (b = 1) = 2", 5, "expected a number, not a condition"),
        ("-TRUE = 1", 2, "expected a number, not a condition"),
        ("1 = '1'", 5, "expected a number, not a string"),
        ("a + 1 LIKE '2'", 1, "expected a string, not a number"),
    ],
)
def test_error_names_the_cause_and_the_column(selector, column, cause):
    with pytest.raises(ClientError, match=f"^bad selector at column {column}, ") as error:
        parse_selector(selector)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("", "the selector is empty"),
        (" \t\n", "the selector is empty"),
        ("a ?\nb", r"bad selector at column 3, near '?\nb': unexpected character '?'"),
        ("a IS NOT", "bad selector at column 9, after 'a IS NOT': expected NULL"),
    ],
)
def test_whole_message(selector, message):
    with pytest.raises(ClientError) as error:
        parse_selector(selector)
    assert str(error.value) == message
