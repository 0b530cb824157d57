"""Generated selectors against the naive evaluator, and generated text against the parser."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from broker.delivery.selector import parse_selector
from broker.model.errors import ClientError
from tests.selector import naive
from tests.selector.verdict import verdict

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow],
)


def node(operators, *operands):
    return st.tuples(st.sampled_from(operators), *operands)


ORDINARY = ["0", "1", "2", "-3", "02", "2.0", "1.5", "true", "FALSE", "a", "it's", ""]
AWKWARD = ["nan", "inf", "1_0", " 1", "1e308", "1e999", "5e-324", str(2**63 - 1), "9" * 30, "9" * 5000]
values = st.sampled_from(ORDINARY * 3 + AWKWARD)
messages = st.fixed_dictionaries({"a": values, "b": values}, optional={"c": values})

names = node(["header"], st.sampled_from("abc"))
strings = st.sampled_from(ORDINARY)
numbers = st.sampled_from([0, 1, 2, -3, 7, 1.5, 2.0, 1e308, 2**63 - 1])
sums = st.recursive(
    names | numbers,
    lambda inner: node("+-*/%", inner, inner) | node(["negative"], inner),
    max_leaves=5,
)
patterns = st.text("ab%%_!", max_size=7)
escapes = st.sampled_from([None, "!", "%", "_"])
predicates = st.one_of(
    node(list(naive.COMPARISONS), sums, sums),
    node(["=", "<>"], names, names | strings | st.booleans()),
    node(["BETWEEN", "NOT BETWEEN"], sums, sums, sums),
    node(["IN", "NOT IN"], names, st.lists(strings, min_size=1) | st.lists(numbers, min_size=1)),
    node(["LIKE", "NOT LIKE"], names, patterns, escapes),
    node(["IS NULL", "IS NOT NULL"], sums),
)
conditions = st.recursive(
    predicates | names | st.booleans(),
    lambda inner: node(["AND", "OR"], inner, inner) | node(["NOT"], inner) | node(["=", "<>"], inner, inner),
    max_leaves=6,
)

WORDS = "a b 1 0x 1e 2.5 'a' '%' ' \" ( ) , + - * / = <> < AND OR NOT IS NULL IN LIKE ESCAPE BETWEEN TRUE /*"
word_salad = st.lists(st.sampled_from(WORDS.split()), max_size=8).map(" ".join)


@seeded
@given(conditions, st.lists(messages, min_size=3, max_size=3))
def test_conditions_agree_with_the_naive_evaluator(tree, batch):
    for headers in batch:
        assert verdict(naive.write(tree), headers) is naive.boolean(naive.evaluate(tree, headers))


@seeded
@given(sums, messages)
def test_arithmetic_agrees_with_the_naive_evaluator(tree, headers):
    expected = naive.number(naive.evaluate(tree, headers))
    outcome = verdict(f"{naive.write(tree)} = {expected or 0}", headers)
    assert outcome is (None if expected is None else True)


@seeded
@given(patterns, escapes, st.text("ab", max_size=5), st.text("ab%_!\n", max_size=5))
def test_like_agrees_with_the_naive_evaluator(pattern, escape, filler, other):
    selector = parse_selector(naive.write(("LIKE", ("header", "x"), pattern, escape)))
    near = pattern.replace("%", filler).replace("_", "b")
    for text in other, pattern, pattern.replace("!", ""), near, near[1:], near[:-1]:
        assert selector({"x": text}) is naive.like(text, pattern, escape)


@seeded
@given(st.text() | st.text("0123456789+-.eE_", max_size=6))
def test_any_header_text_converts_as_in_the_naive_evaluator(text):
    expected = naive.number(text)
    assert verdict(f"n = {expected or 0}", {"n": text}) is (None if expected is None else True)


@settings(seeded, max_examples=500)
@given(st.text(st.characters()) | word_salad | word_salad.map("a ".__add__))
def test_any_text_is_a_selector_or_a_one_line_client_error(text):
    try:
        selector = parse_selector(text)
    except ClientError as error:
        message = str(error)
    else:
        assert isinstance(selector({"a": "1"}), bool)
        return
    assert message.isprintable()
