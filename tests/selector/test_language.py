"""What selectors mean, case by case."""

import pytest

from tests.selector.verdict import verdict

ORDER = {
    "region": "eu",
    "qty": "10",
    "padded": "010",
    "price": "2.5",
    "rush": "true",
    "gift": "FALSE",
    "who": "O'Neil",
    "blank": "",
    "x-y": "1",
    'say "hi"': "2",
    "and": "3",
    "$größe_2": "4",
    "\u0131n": "5",
}

TRUE = [
    "region = 'eu' AND 'eu' = region AND who = 'O''Neil' AND blank = ''",
    "region <> 'EU' AND region != 'us'",
    "qty > 9 AND qty >= 10 AND qty <= 10 AND 11 > qty",
    "qty = 10 AND qty = 10.0 AND qty = '10'",
    "padded = 10 AND padded <> '10'",
    "qty = 0xA AND qty = 0XaL AND qty = 012 AND qty = 10L AND qty = 012l",
    "qty = 10. AND qty = 1e1 AND qty = .1E+2 AND qty = 100e-1 AND qty = 10f AND price = 2.5D",
    "0xE+1 = 15",
    "-9223372036854775808 < 9223372036854775807",
    "rush AND NOT gift AND rush = TRUE AND false = gift",
    "(qty > 9) = rush",
    "qty + 1 = 11 AND qty * 2 = 20 AND qty + qty = 20 AND -qty = -10 AND +padded = qty",
    "1 + 2 * 3 = 7 AND (1 + 2) * 3 = 9 AND 10 - 3 - 2 = 5 AND 12 / 2 * 3 = 18 AND 1--1 = 2",
    "qty / 4 = 2.5",
    "qty % 3 = 1 AND -qty % 3 = -1 AND qty % -3 = 1 AND price % 1 = .5",
    "qty BETWEEN 10 AND 20 AND qty BETWEEN price AND 5 + 5",
    "qty NOT BETWEEN 11 AND absent",
    "region IN ('us', 'eu') AND region NOT IN ('EU')",
    "padded IN (-1, 10.0) AND qty + 1 IN (11)",
    "who LIKE 'O_N%' AND who NOT LIKE 'o%'",
    "absent IS NULL AND blank IS NOT NULL AND Region IS NULL AND region + 1 IS NULL",
    "qty = 10 OR qty = 1 AND qty = 2",
    "NOT qty = 1 AND NOT NOT rush",
    "region iS nOt NuLl aNd qty between 1 and 10 Or tRuE",
    '"x-y" = 1 AND "say ""hi""" = 2 AND "and" = 3 AND $größe_2 = 4 AND \u0131n = 5',
    "\tqty/* each */=10 -- so far\r\nAND(region='eu')\f",
    "qty > price AND qty <> padded AND qty >= padded AND region = region",
]
FALSE = [
    "FALSE",
    "region = 'EU'",
    "qty < 9",
    "qty = '10.0'",
    "qty = padded",
    "qty BETWEEN 20 AND 1",
    "qty NOT BETWEEN 1 AND 10",
    "region NOT IN ('us', 'eu')",
    "blank IS NULL",
    "(qty = 10 OR qty = 1) AND qty = 2",
    "NOT rush AND gift",
]
UNKNOWN = [
    "absent",
    "region",
    "absent = 'x'",
    "absent <> 'x'",
    "absent = absent",
    "region = 1",
    "region > who",
    "qty = TRUE",
    "absent + 1 = 1",
    "x-y = 1",
    "qty / 0 = 1",
    "qty % 0.0 = 1",
    "1e308 * qty > 0",
    "absent NOT IN ('x')",
    "region IN (1)",
    "absent LIKE '%'",
    "qty BETWEEN 1 AND absent",
]


@pytest.mark.parametrize("selector", TRUE)
def test_true(selector):
    assert verdict(selector, ORDER) is True


@pytest.mark.parametrize("selector", FALSE)
def test_false(selector):
    assert verdict(selector, ORDER) is False


@pytest.mark.parametrize("selector", UNKNOWN)
def test_unknown(selector):
    assert verdict(selector, ORDER) is None


@pytest.mark.parametrize(
    ("other", "conjunction", "disjunction"),
    [("TRUE", None, True), ("FALSE", False, None), ("absent", None, None)],
)
def test_unknown_in_and_and_or(other, conjunction, disjunction):
    for left, right in [("absent", other), (other, "absent")]:
        assert verdict(f"{left} AND {right}", {}) is conjunction
        assert verdict(f"{left} OR {right}", {}) is disjunction


@pytest.mark.parametrize(
    ("text", "number"),
    [("+7", "7"), ("-007", "-7"), ("7.", "7"), (".5", "0.5"), ("-1E+3", "-1000"), ("1" + "0" * 30, "1e30")],
)
def test_text_that_is_a_number(text, number):
    assert verdict(f"n = {number}", {"n": text}) is True


@pytest.mark.parametrize(
    "text", ["", "-", ".", "nan", "inf", "-Infinity", "1e999", "1_0", " 1", "1\n", "0x10", "1L", "²", "٣"]
)
def test_text_that_is_not_a_number(text):
    assert verdict("n = 0", {"n": text}) is None


def test_long_integers_are_exact():
    assert verdict("n <> 9223372036854775806 AND n - 1 = 9223372036854775806", {"n": str(2**63 - 1)}) is True


@pytest.mark.parametrize(
    ("pattern", "hit", "miss"),
    [
        ("''", "", "a"),
        ("'a'", "a", "a\n"),
        ("'_'", "\n", ""),
        ("'_'", "🐎", "ab"),
        ("'a%%'", "a", "ba"),
        ("'%a'", "b\na", "ab"),
        ("'ab%ba'", "abba", "aba"),
        ("'%a_%a%'", "aaa", "baa"),
        ("'%b%b'", "bb", "ab"),
        ("'.*[a]'", ".*[a]", "xa"),
        (r"'\_'", r"\a", "_"),
        (r"'\_%\%' ESCAPE '\'", "_a%", "aa%"),
        ("'!!%' ESCAPE '!'", "!a", "%"),
        ("'!a!' ESCAPE '!'", "!a!", "a"),
        ("'%%' ESCAPE '%'", "%", "a"),
    ],
)
def test_like(pattern, hit, miss):
    assert verdict(f"x LIKE {pattern}", {"x": hit}) is True
    assert verdict(f"x LIKE {pattern}", {"x": miss}) is False


@pytest.mark.parametrize(
    ("selector", "headers"),
    [
        ("JMSPriority > 6", {"priority": "7"}),
        ("JMSType = 'Order' AND type = 'Order'", {"type": "Order"}),
        ("JMSType IS NULL", {"JMSType": "Order"}),
        ("JMSCorrelationID = 'c1'", {"correlation-id": "c1"}),
        ("JMSTimestamp = 1700000000000", {"timestamp": "1700000000000"}),
        ("JMSMessageID LIKE 'ID:%'", {"message-id": "ID:1"}),
        ("JMSExpiration = 0", {"expires": "0"}),
        ("JMSReplyTo = '/queue/back'", {"reply-to": "/queue/back"}),
        ("JMSDestination = '/topic/hay'", {"destination": "/topic/hay"}),
        ("JMSRedelivered", {"redelivered": "true"}),
        ("JMSRedelivered = FALSE", {}),
        ("JMSDeliveryMode = 'PERSISTENT'", {"persistent": "True"}),
        ("JMSDeliveryMode = 'NON_PERSISTENT'", {"persistent": "yes"}),
        ("JMSDeliveryMode = 'NON_PERSISTENT'", {}),
        ("JMSXDeliveryCount = 3", {"delivery-count": "3"}),
        ("JMSXDeliveryCount = 1", {}),
        ("JMSXGroupID = 'g'", {"JMSXGroupID": "g"}),
    ],
)
def test_jms_names(selector, headers):
    assert verdict(selector, headers) is True
