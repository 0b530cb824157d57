"""One seeded run: random steps on one queue, each done to the broker and to the model.

At most one consumer is given messages at a time, and only sends are done meanwhile. The others have stopped
with `drain:true`, and keep what they hold and the groups that they own. So each step has one right outcome.
"""

import copy
import hashlib
import itertools
import random
import time
from collections import Counter

from tests.combinations.model import Consumer, Message, Model
from tests.combinations.setups import LARGE, MAX_BYTES, RATE, Setup
from tests.support.calls import Api, at, segment
from tests.support.rig import PATIENCE
from tests.support.scheduler_topic import ask, browse_jobs
from tests.support.servers import eventually
from tests.support.wire import Client, encode

SOON_MS, NEVER_MS = 15, 3_600_000
_MOST_CONSUMERS, _LONGEST_QUEUE = 3, 60
_JOBS = "hb:delayed:{~system/scheduler}"
_FIXED_SIZE, _IN_FIXED_FIELDS = 66, ("message-id", "expires", "priority", "redelivered", "delivery-count")


def _body_of(message):
    return (f"{message.number} " * message.size)[: message.size]


def _stored_size(exported):
    """Returns the size of a message's envelope, as docs/redis-layout.rst describes that."""
    headers = {name: value for name, value in exported["headers"].items() if name not in _IN_FIXED_FIELDS}
    return _FIXED_SIZE + len(encode("", headers)) - len(encode("")) + 1 + exported["size"]


class Play:
    def __init__(self, site, seed):
        self.site, self.rng = site, random.Random(seed)
        self.setup = Setup.draw(self.rng)
        self.model = Model(self.setup)
        self.story = [f"seed {seed}: {self.setup}"]  # It is shown if the play fails.
        self._numbers = itertools.count()
        self._clients = []  # of the model's consumers, in their order
        self._frames = {}  # the latest delivery of each message, by its number
        self._producers = {}  # by node

    def run(self, steps):
        try:
            self._begin()
            for _ in range(steps):
                choices = self._choices()
                [step] = self.rng.choices([*choices], [*choices.values()])
                step()
                self._compare()
            self._compare_stories()
            self._end()
        except AssertionError as failure:
            failure.add_note("\n".join([self.story[0], *self.story[1:][-60:]]))
            raise
        finally:
            for client in *self._clients, *self._producers.values():
                client.close()

    def _choices(self):
        """The steps that may come next, each with its weight."""
        model, active = self.model, self._active
        has_room = len(model.ready) + len(model.delayed) < _LONGEST_QUEUE
        sends = {self.send: 8, self.send_in_a_transaction: 2} if has_room else {}
        sends |= {self.cancel: 1.5, self.schedule_a_job: 0.7}
        if active:
            return {**sends, self.stop_consuming: 8}
        choices = {**sends, self.purge: 0.3, self.pause_or_resume: 1.5 if model.is_paused else 0.3}
        if not (model.ready or model.consumers or model.is_paused or self.setup.is_paced):
            choices[self.stream_to_a_waiting_consumer] = 4
        if has_room:
            choices |= {self.send_a_burst: 1.5, self.send_one_that_expires: 1}
        if len(model.consumers) < _MOST_CONSUMERS:
            choices[self.consume] = 5
        if model.consumers:
            choices |= {self.answer: 12, self.leave: 2}
        if model.ready or model.delayed:
            choices[self.remove] = 1
        if any(each.id and not each.deliveries for each in model.delayed):
            choices[self.remove_by_job_id] = 2
        if model.ready:
            choices[self.move] = 1
        if model.dead:
            choices |= {self.retry: 1, self.correct: 1}
        return choices

    # Connections

    def _connect(self, node=None):
        login = {"login": "metered" if self.setup.is_metered else "guest"}
        return Client((node or self.rng.choice(self.site.nodes)).port, PATIENCE).connect(headers=login)

    def _producer(self):
        node = self.rng.choice(self.site.nodes)
        if node not in self._producers:
            self._producers[node] = self._connect(node)
        return self._producers[node]

    def _drop_producer(self, producer):
        producer.close()
        self._producers = {node: each for node, each in self._producers.items() if each is not producer}

    @property
    def _api(self):
        return Api(self.rng.choice(self.site.nodes), "guest", "guest")

    @property
    def _active(self):
        return next((each for each in self.model.consumers if each.is_active), None)

    def _client_of(self, consumer):
        return self._clients[self.model.consumers.index(consumer)]

    def _tell(self, *words):
        self.story.append(" ".join(map(str, words)))

    def _begin(self):
        if source := self.setup.dead_letter_source:
            self._api.do("PUT", at(self.setup.dead_letters, f"/bindings/{segment(source)}"))
        founder = self._connect()
        founder.call("SUBSCRIBE", {"id": "s", **self.setup.subscription, **self.setup.declaration})
        founder.disconnect()
        self.setup.bind(self.site)

    # What producers do

    def _draw(self, **fixed):
        rng = self.rng
        drawn = {
            "size": rng.choice([0, 1, 1, 100, 100, 300, 900, LARGE + 1, LARGE + 200, MAX_BYTES + 1]),
            "priority": rng.choice([4, 4, 4, 1, 8]),
            "group": rng.choice(["", "", "a", "b"]),
            "colour": rng.choice(["red", "blue"]),
            "key": rng.choice(["", "", "", "x", "y"]),
        }
        return Message(number := next(self._numbers), sent=number, **drawn | fixed)

    def _frame(self, message, **more):
        headers = {"destination": self.setup.destination, "number": message.number, "colour": message.colour}
        options = {"priority": message.priority != 4 and message.priority, "JMSXGroupID": message.group}
        options |= {"replace-id": message.key, "correlation-id": f"{self.setup.token}-{message.number}"}
        return headers | {name: value for name, value in (options | more).items() if value}, _body_of(message)

    def _is_accepted(self, producer, answer, is_refused):
        assert answer.command == ("ERROR" if is_refused else "RECEIPT"), answer
        if is_refused:
            assert ("budget" if self.setup.cap == "budget" else "max_") in answer["message"], answer
            assert (answer["code"], answer["retry"]) in (("full", "true"), ("bad-frame", "false")), answer
            self._drop_producer(producer)
        return not is_refused

    def send(self):
        message, producer, model = self._draw(), self._producer(), self.model
        delay = self.rng.choice([0, 0, 0, 0, SOON_MS, NEVER_MS])
        if (
            self.setup.way != "direct"
        ):  # What is delayed for a topic waits in the scheduler, and not in the queue.
            delay = 0
        dedupe_id = self.rng.choice(["", "", "", f"d{self.rng.randrange(max(1, message.number // 4))}"])
        replacing = message.number % 4 > 0
        self._tell("send", message, "delay", delay, "dedupe", dedupe_id, "replacing", replacing)
        if dedupe_id in model.seen and model.is_over([message]):
            return  # A node may refuse a body that could never fit before it asks Redis about the id.
        wants_id = self.rng.random() < 0.7
        options = {"x-delay": delay, "dedupe-id": dedupe_id, "receipt-message-id": wants_id}
        options["replace-existing"] = message.key and not replacing and "false"
        answer = producer.request("SEND", *self._frame(message, **options))
        is_refused = dedupe_id not in model.seen and model.refuses(message, replacing=replacing)
        if not self._is_accepted(producer, answer, is_refused):
            return
        assert ("duplicate" in answer) == (dedupe_id in model.seen)
        assert ("message-id" in answer) == (wants_id and dedupe_id not in model.seen)
        if dedupe_id in model.seen:
            return
        message.id = answer.get("message-id", "")
        model.seen |= {dedupe_id} - {""}

        def store(model, *, may_keep_place):
            own = copy.copy(message)
            model.send(own, is_delayed=bool(delay), may_keep_place=may_keep_place, replacing=replacing)
            if delay == SOON_MS:
                self._deliver(model)  # What it has replaced may have been holding up a group.
                model.come_due(own)

        if message.key and self.site.pages and not delay:
            self._settle_either(lambda model, choice: store(model, may_keep_place=choice))
        else:
            store(model, may_keep_place=True)

    def _settle_either(self, change):
        """Whether a message is in a page just then is up to the broker, so it may show either outcome."""
        outcomes = [copy.deepcopy(self.model) for _ in range(2)]
        for model, choice in zip(outcomes, (True, False), strict=True):
            change(model, choice)
        summaries = [(each.dispatch(), each.summary())[1] for each in copy.deepcopy(outcomes)]
        found = self._await_one_of(summaries)
        self.model = outcomes[summaries.index(found)]

    def schedule_a_job(self):
        """A queue's own delayed messages are no jobs, but a topic's are."""
        key = self.rng.choice("xy")
        kind = self.rng.choice(["repeating"] if self.setup.way == "direct" else ["repeating", "delayed"])
        repeats = (
            {"AMQ_SCHEDULED_PERIOD": NEVER_MS, "AMQ_SCHEDULED_REPEAT": -1} if kind == "repeating" else {}
        )
        self._tell("schedule a job", key, kind)
        self._producer().send(self.setup.destination, "", {"replace-id": key, "x-delay": NEVER_MS, **repeats})
        self.model.schedule_job(key, kind)

    def cancel(self, key=None):
        key, producer = key or self.rng.choice("xy"), self._producer()
        transaction = producer.begin() if self.rng.random() < 0.3 else {}
        self._tell("cancel", key, transaction)
        answer = producer.request(
            "SEND", {"destination": self.setup.destination, "cancel-id": key, **transaction}
        )
        answer = producer.request("COMMIT", transaction) if transaction else answer
        assert (answer["cancelled"] == "1", "held" in answer) == self.model.cancel(key), answer

    def remove_by_job_id(self):
        message = self.rng.choice([each for each in self.model.delayed if each.id and not each.deliveries])
        self._tell("remove by the scheduler's topic", message)
        assert message.id in [job["scheduledJobId"] for job in browse_jobs(self._producer())]
        ask(self._producer(), "REMOVE", scheduledJobId=message.id)
        self.model.remove(message, "dropped")

    def send_a_burst(self):
        """The frames come in one write, and a queue that rejects must take just those that fit."""
        like, producer = self._draw(key=""), self._producer()
        if self.model.is_over(self.model.ready):  # What it sheds then depends on how the burst is batched.
            return
        # Which of several priorities a cap sheds depends on that too.
        alike = {"key": ""} | ({"priority": like.priority} if self.setup.cap else {})
        messages = [self._draw(**alike, size=self.rng.choice([0, 100, 100, 300])) for _ in range(12)]
        self._tell("burst of", messages)
        producer.write(
            b"".join(encode("SEND", *self._frame(each, receipt=f"n{each.number}")) for each in messages)
        )
        for message in messages:
            answer = producer.reply()
            assert answer["receipt-id"] == f"n{message.number}", answer
            if not self._is_accepted(producer, answer, self.model.refuses(message)):
                break
            self.model.enqueue(message)

    def stream_to_a_waiting_consumer(self):
        """Volatile messages for an `auto` consumer on their node skip Redis, and count all the same."""
        node = self.rng.choice(self.site.nodes)
        producer, reader = self._connect(node), self._connect(node)
        self._tell("stream to a waiting consumer")
        reader.call("SUBSCRIBE", {"id": "s", **self.setup.subscription})
        for _ in range(6):
            message = self._draw(key="", group="", size=1)
            if self.model.refuses(message):
                break
            producer.post("SEND", *self._frame(message))
            assert (frame := reader.message())["number"] == str(message.number)
            assert (frame["expires"] != "0") == self.setup.is_mortal
            self.model.totals.update(("enqueued", "dispatched", "acked"))
            self.model.tell(message, "sent", "delivered", "acknowledged")
            time.sleep(0.003)
        reader.disconnect()
        producer.disconnect()

    def send_in_a_transaction(self):
        like, producer = self._draw(), self._producer()
        if self.model.is_over(self.model.ready):
            return
        sizes = self.rng.choices([0, 100, 300], k=self.rng.randint(1, 3))
        messages, commits = (
            [self._draw(priority=like.priority, key="", size=size) for size in sizes],
            self.rng.random() < 0.8,
        )
        self._tell("commit" if commits else "abort", messages)
        transaction = producer.begin()
        for message in messages:
            producer.call("SEND", *self._frame(message, **transaction))
        if not commits:
            producer.abort(transaction)
        elif self._is_accepted(
            producer, producer.request("COMMIT", transaction), self.model.refuses(*messages)
        ):
            self.model.enqueue(*messages)

    def send_one_that_expires(self):
        message, producer, is_persistent = self._draw(key=""), self._producer(), self.rng.random() < 0.5
        self._tell("send one that expires", message, "persistent" * is_persistent)
        answer = producer.request("SEND", *self._frame(message, expiration=SOON_MS, persistent=is_persistent))
        if self._is_accepted(producer, answer, self.model.refuses(message)):
            self.model.enqueue(message)
            # Whoever declares a dead-letter queue gets every expired message there, as on RabbitMQ.
            self.model.expire(message, is_persistent=is_persistent or "dead letters" in self.setup.declared)

    # What consumers do

    def consume(self):
        # A suspect is tried apart from all else, which a prefetch of one does anyway.
        has_suspects = any(each.crashes for each in self.model.ready)
        prefetch = 1 if has_suspects else self.rng.choice([1, 1, 2, 5, 20])
        colour = "" if self.setup.is_durable else self.rng.choice(["", "", "red", "blue"])
        self._tell("consume", prefetch, colour)
        self._clients.append(client := self._connect())
        self.model.consumers.append(Consumer(prefetch, colour))
        terms = {"id": "s", "ack": "client-individual", "prefetch-count": prefetch}
        selector = {"selector": f"colour = '{colour}'"} if colour else {}
        began = time.monotonic()
        client.call("SUBSCRIBE", {**terms, **selector, **self.setup.subscription})
        count = self._deliver(self.model)
        assert not self.setup.is_paced or time.monotonic() - began >= (count - 1) / RATE - 0.05

    def _deliver(self, model):
        """Checks what the active consumer is given, and returns how many messages that is."""
        given = model.dispatch()
        for message in given:
            frame = self._frames[message.number] = self._client_of(self._active).message()
            found = int(frame["number"]), frame.text, frame.get("delivery-count", "1")
            assert found == (message.number, _body_of(message), str(message.deliveries + 1)), (
                f"{found[0]} came in place of {message}, among {[each.number for each in given]}"
            )
            assert (frame["expires"] != "0") == self.setup.is_mortal
            assert message.id in ("", frame["message-id"])
        return len(given)

    def stop_consuming(self):
        self._tell("stop consuming")
        self._client_of(consumer := self._active).unsubscribe("s", {"drain": "true"})
        consumer.is_active = False
        self._close_if_spent(consumer)

    def _close_if_spent(self, consumer):
        if not consumer.held:
            self._close(consumer, has_crashed=False)

    def _close(self, consumer, *, has_crashed):
        client = self._clients.pop(self.model.consumers.index(consumer))
        if not has_crashed:
            client.call("DISCONNECT")
        assert client.gather(0.001) == [] if has_crashed else not client._inbox
        client.close()
        self.model.leave(consumer, has_crashed=has_crashed)

    def answer(self):
        consumer, model = self.rng.choice(self.model.consumers), self.model
        message, client = self.rng.choice(consumer.held), self._client_of(consumer)
        frame = self._frames[message.number]
        how = self.rng.choice(
            ["ack", "ack", "ack in a transaction", "abort", "nack", "nack for long", "reject"]
        )
        self._tell(how, message)
        if how == "ack":
            client.ack(frame)
        elif how in ("ack in a transaction", "abort"):
            client.ack(frame, transaction := client.begin())
            (client.abort if how == "abort" else client.commit)(transaction)
        elif how == "reject":
            client.nack(frame, {"requeue": "false"})
            model.reject(consumer, message)
        else:
            client.nack(frame, {"x-delay": SOON_MS} if how == "nack" else {})
            model.nack(consumer, message, comes_back=how == "nack")
        if how.startswith("ack"):
            model.ack(consumer, message)
        self._close_if_spent(consumer)

    def leave(self):
        """A crash counts against a message just if its consumer held no other."""
        consumer = self.rng.choice(self.model.consumers)
        has_crashed = len(consumer.held) == 1 and self.rng.random() < 0.8
        self._tell("crash" if has_crashed else "disconnect", consumer)
        self._close(consumer, has_crashed=has_crashed)

    # What operators do

    def _operate(self, queue, operation, message, **more):
        self._tell(operation, message)
        return self._api.ask(
            "POST", at(queue, f"/{operation}"), {"selector": f"number = {message.number}", **more}
        )

    def remove(self):
        message = self.rng.choice(self.model.ready + self.model.delayed)
        assert self._operate(self.setup.address, "remove", message).json == {"count": 1}
        self.model.remove(message, "dropped")

    def move(self):
        message = self.rng.choice(self.model.ready)
        assert self._operate(self.setup.address, "move", message, to=f"moved.{self.setup.token}").json == {
            "count": 1
        }
        self.model.remove(message, "moved")
        self.model.moved.append(message)

    def retry(self):
        message = self.rng.choice(self.model.dead)
        answer = self._operate(self.setup.dead_letters, "retry", message)
        assert answer.status == (409 if self.model.refuses(message, replacing=False) else 200), answer
        if answer.status == 200:
            self._revive(message)

    def correct(self):
        message = self.rng.choice(self.model.dead)
        drawn, mended = self._draw(), copy.copy(message)
        mended.size, mended.colour = drawn.size, drawn.colour
        self._tell("correct", message, "to", mended)
        api, dead_letters = self._api, self.setup.dead_letters
        (listed,) = api.items(at(dead_letters, "/messages"), selector=f"number = {message.number}")
        change = {"id": listed["handle"], "body": _body_of(mended), "headers": {"colour": mended.colour}}
        answer = api.ask("POST", at(dead_letters, "/correct"), change)
        is_refused = self.model.refuses(mended, replacing=False)
        assert answer.status in ((400, 409) if is_refused else (200,)), answer
        if answer.status == 200:
            message.size, message.colour = mended.size, mended.colour
            self._revive(message)

    def _revive(self, message):
        self.model.dead.remove(message)
        message.deliveries = message.nacks = message.crashes = 0
        message.doom = ""
        message.sent = next(self._numbers)
        self.model.enqueue(message, by="arrived")

    def purge(self):
        self._tell("purge")
        count = len(self.model.ready + self.model.delayed)
        assert self._api.do("POST", at(self.setup.address, "/purge")) == {"count": count}
        for message in self.model.ready + self.model.delayed:
            self.model.remove(message, "dropped")

    def pause_or_resume(self):
        self._tell(operation := "resume" if self.model.is_paused else "pause")
        self._api.do("POST", at(self.setup.address, f"/{operation}"))
        self.model.is_paused = not self.model.is_paused

    # What must then be true

    def _compare(self):
        self._deliver(self.model)
        self._await_one_of([self.model.summary()])
        if self.setup.is_metered or self.setup.cap == "budget":
            deadline = time.monotonic() + PATIENCE
            while (found := self._meters()) != (expected := self._expected_meters()):
                assert time.monotonic() < deadline, (found, expected)
                time.sleep(0.005)

    def _compare_stories(self):
        """Every message's trace must be what has happened to it, and one that was refused must have none."""
        model, setup = self.model, self.setup
        address = setup.address if setup.is_durable else f"/queue/{setup.name}"
        places = {each.number: "ready" for each in model.ready} | {
            each.number: "delayed" for each in model.delayed
        }
        places |= {each.number: "pending" for consumer in model.consumers for each in consumer.held}
        for number in range(next(self._numbers)):
            trace = self._api.do("GET", "trace", id=f"{setup.token}-{number}")
            expected, place = model.stories[number], places.get(number, "gone")
            assert len(trace["stories"]) == bool(expected), (number, trace)
            for story in trace["stories"]:
                events = [each["event"] for each in story["events"] if each["destination"] == address]
                found = ["sent" if each == "copied" else each for each in events]
                if expected[-1] == "dropped" and found == expected[:-1] and trace["gaps"]:
                    place = "unknown"  # Its whole page was purged, unread.
                else:
                    assert found == expected, (number, found, expected)
                (now,) = (each["state"] for each in story["now"] if each["destination"] == address)
                assert now == place or (place == "unknown" and self.site.pages), (number, now, place)

    def _meters(self):
        """Returns what the meters of each kind read together."""
        redis, totals = self.site.redis, Counter()
        for key in redis.keys("hb:meters*"):
            for meter, total in redis.client.hgetall(key).items():
                totals[meter.decode().split()[0]] += int(total)
        return +totals

    def _expected_meters(self):
        setup, api, totals = self.setup, Api(self.site.nodes[0], "guest", "guest"), Counter()
        if setup.cap == "budget":
            totals["budget"] = sum(each.size for each in self.model.ready + self.model.delayed)
        for queue in (setup.address, setup.dead_letters, f"moved.{setup.token}") if setup.is_metered else ():
            answer = api.ask("GET", at(queue, "/export"))
            totals["bytes"] += sum(map(_stored_size, answer.lines if answer.status == 200 else ()))
        # An export leaves out what was replaced or cancelled in a consumer's hands, which is still stored.
        doomed = {
            str(each.number) for consumer in self.model.consumers for each in consumer.held if each.doom
        }
        if setup.is_metered and doomed:
            held = api.items(at(setup.address, "/messages"), state="pending", limit=1000, most_bytes=0)
            totals["bytes"] += sum(_stored_size(each) for each in held if each["headers"]["number"] in doomed)
        # The plays share the scheduler's queue, which meters all senders once it has met one with a quota.
        if self.site.redis.client.hexists("hb:meta:{~system/scheduler}", "metered"):
            # A member of a delayed set is 16 digits and an envelope.
            totals["bytes"] += sum(len(job) - 16 for job in self.site.redis.client.zrange(_JOBS, 0, -1))
        return +totals

    def _await_one_of(self, summaries):
        deadline = time.monotonic() + PATIENCE
        api = Api(self.site.nodes[len(self.story) % 2], "guest", "guest")
        while (found := self._observe(api)) not in summaries and time.monotonic() < deadline:
            time.sleep(0.005)
        differences = {
            name: (value, summaries[0][name]) for name, value in found.items() if value != summaries[0][name]
        }
        assert found in summaries, f"found and expected: {differences}"
        return found

    def _observe(self, api):
        def listed(queue, state="ready"):
            answer = api.ask("GET", at(queue, "/messages"), state=state, limit=1000, most_bytes=0)
            items = [] if answer.status == 404 else answer.json["items"]
            return [(int(each["headers"]["number"]), each["deliveries"]) for each in items]

        setup, view = self.setup, api.do("GET", at(self.setup.address))
        jobs = [each["job"] for each in api.items("scheduled", search=setup.token)]
        return {
            "jobs": sorted((job["key"], "repeating" if job["repeat"] else "delayed") for job in jobs),
            "ready": listed(setup.address),
            "delayed": sorted(number for number, _ in listed(setup.address, "delayed")),
            "dead": sorted(number for number, _ in listed(setup.dead_letters)),
            "moved": [number for number, _ in listed(f"moved.{setup.token}")],
            "depths": (view["ready"], view["pending"], view["delayed"]),
            "consumers": view["consumers"],
            "totals": view["totals"],
        }

    def _end(self):
        """An empty queue may keep only its counters, and a deleted one nothing."""
        while self.model.consumers:
            self._close(self.model.consumers[0], has_crashed=False)
            self._compare()
        self.purge()
        for key in [*self.model.jobs]:
            self.cancel(key)
        self._compare()
        setup, redis = self.setup, self.site.redis
        own = f"*{setup.token}}}*" if setup.is_durable else f"*{{{setup.name}}}*"
        roles = {key.split(":")[1] for key in redis.keys(own) if "DLQ." not in key and "moved." not in key}
        assert roles <= {"meta", "seen"}, roles
        for queue in setup.address, setup.dead_letters, f"moved.{setup.token}":
            assert self._api.ask("DELETE", at(queue)).status in (200, 404)
        digests = [hashlib.sha1(name.encode()).hexdigest() for name in (setup.name, setup.dead_letters)]
        patterns = [f"*{each}*" for each in (setup.token, *digests)]

        def is_clean():
            """A dedupe id is remembered for its window, whatever becomes of its queue."""
            return all(redis.client.ttl(key) > 0 for pattern in patterns for key in redis.keys(pattern))

        eventually(is_clean)
        assert not self._meters()
        if setup.cap == "budget":
            for node in self.site.nodes:  # Listing the policies has each node read the budgets afresh.
                Api(node, "guest", "guest").items("policies")
