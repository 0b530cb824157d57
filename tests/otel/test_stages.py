"""The pairing of events, in orders that are hard to bring about with a running broker."""

from broker.model import envelope
from broker.model.destination import queue_named
from broker.model.events import EVERYWHERE, Event, What
from broker.model.message import Message
from broker.otel.stages import Stages

HAY, OATS = queue_named("hay"), queue_named("oats")


def head(number=0, deliveries=0):
    item, at = envelope.pack(Message({}), b"%026x" % number), envelope.OFFSETS["deliveries"]
    return envelope.head_of(item[:at] + deliveries.to_bytes(4) + item[at + 4 :])


def play(stages, *steps):
    """The steps come at the times 1, 2 and so on. Returns each stage's times, and its outcome."""
    return [
        (stage.returned, stage.delivery and stage.delivery.time, stage.ended, stage.outcome)
        for time, (what, queue, *heads) in enumerate(steps, 1)
        for stage in stages.ended_by(Event(time, What(what), queue, {}, heads))
    ]


def test_a_withheld_message_was_never_handled():
    steps = [(what, HAY, head()) for what in ("delivered", "withheld", "expired")]
    assert play(Stages(), *steps) == [(None, None, 3, "expired")]


def test_a_wait_does_not_begin_at_a_return_that_another_node_s_delivery_has_followed():
    first = [(what, HAY, head()) for what in ("delivered", "nacked")]
    third = [(what, HAY, head(deliveries=2)) for what in ("delivered", "acknowledged")]
    assert play(Stages(), *first, *third)[1] == (None, 3, 4, "acknowledged")


def test_no_answer_is_paired_across_a_gap_in_its_own_queue():
    delivered, answered = ([(what, each, head()) for each in (HAY, OATS)] for what in ("delivered", "nacked"))
    assert play(stages := Stages(), *delivered, ("unrecorded", HAY), *answered) == [(None, 2, 5, "nacked")]
    assert stages.forgotten == 1


def test_no_answer_is_paired_across_a_gap_in_every_queue():
    delivered, answered = ([(what, each, head()) for each in (HAY, OATS)] for what in ("delivered", "nacked"))
    assert play(stages := Stages(), *delivered, ("unrecorded", EVERYWHERE), *answered) == []
    assert stages.forgotten == 2


def test_only_so_many_deliveries_are_remembered():
    heads, stages = [head(number) for number in range(5)], Stages(most=3)
    assert len(play(stages, ("delivered", HAY, *heads), ("acknowledged", HAY, *heads))) == 3
    assert stages.forgotten == 2
