"""What one queue should do, as the manual describes it. It knows nothing of sockets, time or Redis."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.combinations.setups import MAX_BYTES, MAX_DELIVERIES, MAX_LENGTH, MAX_PENDING

COUNTERS = ("enqueued", "dispatched", "acked", "returned", "retried", "dead_lettered", "expired", "dropped")
COUNTERS += ("replaced", "cancelled", "moved", "expired_to_dead_letters")
_EVENTS = {"acked": "acknowledged", "returned": "requeued", "dead_lettered": "dead-lettered"}


@dataclass(eq=False)
class Message:
    number: int
    size: int = 0
    priority: int = 4
    group: str = ""
    colour: str = "red"
    key: str = ""  # its replace-id
    deliveries: int = 0  # those that ended without an ACK
    nacks: int = 0
    crashes: int = 0
    doom: str = ""  # It was "replaced" or "cancelled" while a consumer held it.
    id: str = ""  # Its RECEIPT gave this, if it was asked to.
    sent: int = 0  # It rises in the order of sending, and an operator's retry counts as sending again.


@dataclass(eq=False)
class Consumer:
    prefetch: int
    colour: str = ""  # its selector
    is_active: bool = True
    held: list = field(default_factory=list)

    def wants(self, message):
        return self.colour in ("", message.colour)


class Model:
    def __init__(self, setup):
        self.setup = setup
        self.ready, self.delayed, self.dead, self.moved = [], [], [], []
        self.consumers, self.owners = [], {}  # The owners are by group.
        self.seen = set()  # dedupe ids
        self.jobs = {}  # What waits in the scheduler, by key, is "delayed" or "repeating".
        self.is_paused = False
        self.totals = Counter()
        self.stories = defaultdict(list)  # These are each message's events in the queue, by its number.

    def tell(self, message, *events):
        self.stories[message.number] += events

    def _count(self, message, counter):
        """Counts a message that leaves the queue, or its consumer."""
        self.totals[counter] += 1
        if counter != "retried":
            self.tell(message, _EVENTS.get(counter, counter))

    # Caps

    def is_over(self, messages):
        if self.setup.cap in ("bytes", "budget"):
            return sum(each.size for each in messages) > MAX_BYTES
        return self.setup.cap == "length" and len(messages) > MAX_LENGTH

    def refuses(self, *messages, replacing=True):
        """Whether a frame that brings these is refused. One that replaces others may have their room."""
        if any(self.is_over([each]) for each in messages):
            return True
        keys = {each.key for each in messages if each.key and replacing}
        staying = [each for each in self.ready + self.delayed if each.key not in keys]
        return self.setup.overflow == "reject" and self.is_over([*staying, *messages])

    def _shed(self):
        while self.setup.overflow != "reject" and self.is_over(self.ready):
            oldest = min(self.ready, key=self._rank)
            self.ready.remove(oldest)
            self._give_up(oldest, "dead_lettered" if self.setup.overflow == "dead-letter" else "dropped")

    def _give_up(self, message, counter):
        self._count(message, counter)
        if counter == "dead_lettered":
            self.dead.append(message)

    # Waiting

    def _rank(self, message):
        return message.priority if self.setup.is_ranked else 0

    def _line_up(self, messages):
        self.ready = sorted(messages, key=self._rank, reverse=True)  # The sort keeps the order of equals.

    def enqueue(self, *messages, by="sent"):
        for message in messages if by else ():
            self.tell(message, by)
        self._line_up([*self.ready, *messages])
        self.totals["enqueued"] += len(messages)
        self._shed()

    def send(self, message, *, is_delayed=False, may_keep_place=True, replacing=True):
        """Stores a message that has not been refused. `may_keep_place` is false if its elder is in a page."""
        key = message.key if replacing else ""
        elders = self._waiting_with(key)
        self.tell(message, "sent")
        for each in self._held_with(key):
            each.doom = each.doom or "replaced"
        if is_delayed or self.jobs.get(key) == "delayed":
            self.jobs.pop(key, None)
        for old in elders:
            self._count(old, "replaced")
            fits_there = self._rank(old) == self._rank(message) and message.group in ("", old.group)
            if elders == [old] and old in self.ready and fits_there and may_keep_place and not is_delayed:
                self.ready[self.ready.index(old)] = message
                self.totals["enqueued"] += 1
                self._shed()
                return
            self._take_out(old)
        if is_delayed:
            self.delayed.append(message)
        else:
            self.enqueue(message, by=None)

    def _waiting_with(self, key):
        return [each for each in self.ready + self.delayed if key and each.key == key]

    def _held_with(self, key):
        return [each for consumer in self.consumers for each in consumer.held if key and each.key == key]

    def schedule_job(self, key, kind):
        """Notes a job that never comes due. It replaces a message whose own time has not come."""
        self.jobs[key] = kind
        for old in self._waiting_with(key):
            if old in self.delayed and not old.deliveries:
                self.remove(old, "replaced")

    def cancel(self, key):
        """Returns whether anything is removed, and whether a consumer holds a message with the key."""
        for old in (waiting := self._waiting_with(key)):
            self.remove(old, "cancelled")
        for each in (held := self._held_with(key)):
            each.doom = "cancelled"
        return bool(self.jobs.pop(key, None) or waiting), bool(held)

    def remove(self, message, counter):
        self._take_out(message)
        self._count(message, counter)

    def _take_out(self, message):
        (self.ready if message in self.ready else self.delayed).remove(message)

    def come_due(self, message):
        if message in self.delayed:
            self.delayed.remove(message)
            self.enqueue(message, by="due")

    def expire(self, message, *, is_persistent):
        if message in self.ready:
            self.remove(message, "expired")
            self.dead += [message] * is_persistent
            self.totals["expired_to_dead_letters"] += is_persistent

    # Delivering

    def is_retrying(self, group):
        return bool(group) and any(each.group == group and each.deliveries for each in self.delayed)

    def _may_have(self, consumer, message, passed):
        """`passed` are the groups that have an earlier message waiting which their owner will take."""
        if not (group := message.group):
            return True
        owner = self.owners.get(group, consumer)
        in_flight = sum(each.group == group for each in owner.held)
        if self.is_retrying(group) or (self.setup.is_strict and in_flight):
            return False
        return owner is consumer or not (owner.wants(message) or in_flight or group in passed)

    def _next_for(self, consumer):
        passed = set()
        for message in self.ready:
            if consumer.wants(message) and self._may_have(consumer, message, passed):
                return message
            if message.group in self.owners and self.owners[message.group].wants(message):
                passed.add(message.group)
        return None

    @property
    def pending(self):
        return sum(len(each.held) for each in self.consumers)

    def dispatch(self):
        """Returns the messages that the active consumer, if there is one, is now given."""
        consumer, given = next((each for each in self.consumers if each.is_active), None), []
        while consumer and not self.is_paused and len(consumer.held) < consumer.prefetch:
            if self.setup.is_limited and self.pending >= MAX_PENDING:
                break
            if not (message := self._next_for(consumer)):
                break
            self.ready.remove(message)
            self.totals["dispatched"] += 1
            if message.group:
                self.owners[message.group] = consumer
            if message.crashes + message.nacks >= MAX_DELIVERIES:
                self._give_up(message, "dead_lettered")
            else:
                consumer.held.append(message)
                given.append(message)
                self.tell(message, "delivered")
        return given

    # Answering

    def ack(self, consumer, message):
        consumer.held.remove(message)
        self._count(message, "acked")

    def reject(self, consumer, message):
        consumer.held.remove(message)
        self.tell(message, "nacked")
        self._give_up(message, "dead_lettered")

    def nack(self, consumer, message, *, comes_back):
        consumer.held.remove(message)
        message.deliveries, message.nacks, message.crashes = message.deliveries + 1, message.nacks + 1, 0
        self.tell(message, "nacked")
        self._count(message, message.doom or "retried")
        if message.doom:
            return
        if comes_back and not self.is_retrying(message.group):
            self.tell(message, "due")
            earlier = [each for each in self.ready if self._goes_back_before(each, message)]
            rest = [each for each in self.ready if each not in earlier]
            self._line_up([*_in_group_order([message, *earlier]), *rest])
        else:
            self.delayed.append(message)

    def _goes_back_before(self, waiting, retry):
        """A retry does not overtake what was sent before it in its group, and has been requeued."""
        is_alike = retry.group and (waiting.group, self._rank(waiting)) == (retry.group, self._rank(retry))
        return is_alike and waiting.deliveries and waiting.sent < retry.sent

    def leave(self, consumer, *, has_crashed=False):
        """What the consumer holds returns to the front, and its groups are free."""
        for message in consumer.held:
            message.deliveries += 1
            message.crashes += has_crashed
            self._count(message, message.doom or "returned")
        self._line_up([*(each for each in _in_group_order(consumer.held) if not each.doom), *self.ready])
        self.consumers.remove(consumer)
        self.owners = {group: owner for group, owner in self.owners.items() if owner is not consumer}

    def summary(self):
        return {
            "ready": [(each.number, each.deliveries) for each in self.ready],
            "delayed": sorted(each.number for each in self.delayed),
            "dead": sorted(each.number for each in self.dead),
            "moved": [each.number for each in self.moved],
            "depths": (len(self.ready), self.pending, len(self.delayed)),
            "consumers": len(self.consumers),
            "jobs": sorted(self.jobs.items()),
            "totals": {name: self.totals[name] for name in COUNTERS},
        }


def _in_group_order(held):
    """A message that was NACKed takes its old place in its group. A group's messages only swap places."""
    lines = {}
    for group in {each.group for each in held if each.group}:
        members = [each for each in held if each.group == group]
        line = [each for each in members if not each.nacks]
        for nacked in sorted((each for each in members if each.nacks), key=lambda each: each.sent):
            later = (place for place, each in enumerate(line) if not each.nacks and each.sent > nacked.sent)
            line.insert(next(later, len(line)), nacked)
        lines[group] = iter(line)
    return [next(lines[each.group]) if each.group else each for each in held]
