"""The path of a plain message stays short."""

from benchmarks.calls import count


def test_a_lone_message_makes_few_calls_and_seldom_crosses_into_the_store(tmp_path):
    calls, crossings = count(tmp_path)
    # A slow machine has the timers of background work fire more often for each message.
    regular = {name: each for name, each in calls.items() if each >= 0.5}
    assert 50 < sum(map(round, regular.values())) < 100
    assert 0 < sum(round(each) for name, each in crossings.items() if not name.startswith("stomp")) <= 6
