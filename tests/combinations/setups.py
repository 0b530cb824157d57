"""The rules that a play's queue has, who gives them, and the brokers that it runs on."""

import uuid
from dataclasses import dataclass

from tests.support.backlog import bundles_in, pages_in
from tests.support.calls import Api, at, segment
from tests.support.servers import eventually, free_port
from tests.support.users import user_table

MAX_LENGTH, MAX_BYTES, MAX_DELIVERIES, RATE, TTL_MS = 8, 1500, 3, 400, 3_600_000
MAX_PENDING = 3
LARGE = 1000  # A body over this size goes to the page store.

# A name has one segment for each of these, and a word there picks the policy beside it. Any other word picks
# none.
_POLICIES = [
    {"ranked": "priority = true"},
    {
        "length": f"max_length = {MAX_LENGTH}",
        "bytes": f"max_bytes = {MAX_BYTES}",
        "budget": f"budget = {MAX_BYTES}",
    },
    {overflow: f'overflow = "{overflow}"' for overflow in ("reject", "drop-oldest", "dead-letter")},
    {"mortal": f'message_ttl = "{TTL_MS}ms"'},
    {"buries": 'dead_letter_queue = "DLQ.<name>"'},
    {"strict": "group_prefetch = 1"},
    {"paced": f'max_rate = "{RATE}/s"'},
    {"limited": f"max_pending = {MAX_PENDING}"},
    {
        "all": f"max_deliveries = {MAX_DELIVERIES}; trace = true; "
        'redelivery_delay = "1h"; max_redelivery_delay = "1h"'
    },
]
USERS = user_table("guest", "guest", admin=True) + user_table(
    "metered", "guest", admin=True, max_stored_bytes="1TB"
)
CONFIG = USERS + "".join(
    f'[[queues]]\nmatch = "/{kind}/{"*." * (3 + place)}{word}.>"\n' + rules.replace("; ", "\n") + "\n"
    for kind in ("queue", "topic", "exchange/play")
    for place, choices in enumerate(_POLICIES)
    for word, rules in choices.items()
)
CONFIG += '[exchanges]\nplay = "topic"\ndead = "direct"\n'
_STEMS = {"direct": "Direct.A.Queue", "virtual": "Consumer.A.VirtualTopic", "durable": "Durable.A.Topic"}
_STEMS |= {"exchange": "Exchange.A.Key", "bound": "Bound.A.Queue"}


@dataclass(frozen=True)
class Setup:
    way: str  # how messages reach the queue: "direct", "virtual", "bound", "durable" or "exchange"
    is_ranked: bool
    cap: str  # "length", "bytes", "budget" or ""
    overflow: str
    is_mortal: bool
    is_strict: bool
    is_paced: bool
    is_limited: bool  # It has a max_pending.
    is_metered: bool  # Its producers have a quota on the bytes that they store.
    declared: (
        frozenset  # the rules that a client declares: any of "ranked", "cap", "mortal" and "dead letters"
    )
    token: str

    @classmethod
    def draw(cls, rng):
        cap, overflow = (
            rng.choice(["", "", "length", "length", "bytes", "bytes", "budget"]),
            rng.choice(["reject", "drop-oldest", "dead-letter"]),
        )
        declared = {rule for rule in ("ranked", "cap", "mortal", "dead letters") if rng.random() < 0.5}
        if cap == "budget":
            overflow, declared = "reject", declared - {"cap"}
        if "cap" in declared:  # A declared cap dead-letters just if a dead-letter queue is declared too.
            declared = declared - {"dead letters"} | (
                {"dead letters"} if overflow == "dead-letter" else set()
            )
        way = rng.choice(["direct", "copied", "durable", "exchange"])
        return cls(
            way=rng.choice(["virtual", "bound"]) if way == "copied" else way,
            is_ranked=rng.random() < 0.5,
            cap=cap,
            overflow=overflow if cap else "",
            is_mortal=rng.random() < 0.3,
            is_strict=rng.random() < 0.4,
            is_paced=rng.random() < 0.2,
            is_metered=rng.random() < 0.5,
            is_limited=rng.random() < 0.3,
            declared=frozenset(declared),
            token=uuid.uuid4().hex[:12],
        )

    def _by_policy(self, rule, word):
        return word if word and rule not in self.declared else "no"

    @property
    def name(self):
        words = [
            self._by_policy("ranked", self.is_ranked and "ranked"),
            self._by_policy("cap", self.cap),
            self._by_policy("cap", self.overflow),
            self._by_policy("mortal", self.is_mortal and "mortal"),
            self._by_policy("dead letters", "buries"),
            "strict" if self.is_strict else "no",
            "paced" if self.is_paced else "no",
            "limited" if self.is_limited else "no",
        ]
        return ".".join([_STEMS[self.way], *words, "all", self.token])

    @property
    def is_durable(self):
        return self.way in ("durable", "exchange")

    @property
    def destination(self):
        """Where producers send."""
        if self.way == "direct":
            return f"/queue/{self.name}"
        if self.way == "exchange":
            return f"/exchange/play/{self.name}"
        if self.way == "bound":
            return f"/exchange/play/{self.token}"
        return f"/topic/{self.name.removeprefix('Consumer.A.')}"

    def bind(self, site):
        """Has an admin bind the queue to its exchange, if messages reach it in that way."""
        if self.way == "bound":
            path = at(self.address, f"/bindings/{segment(self.destination)}")
            Api(site.nodes[0], "guest", "guest").do("PUT", path)

    @property
    def subscription(self):
        """The headers by which a consumer reaches the queue."""
        if not self.is_durable:
            return {"destination": f"/queue/{self.name}"}
        return {
            "destination": self.destination + ".#" * (self.way == "exchange"),
            "durable": "true",
            "auto-delete": "false",
            "x-queue-name": self.token,
        }

    @property
    def address(self):
        """The queue's name for an operator."""
        return f"/durable/shared/{self.token}" if self.is_durable else self.name

    @property
    def dead_letters(self):
        return f"DLQ.play/{self.name}.#" if self.way == "exchange" else f"DLQ.{self.name}"

    @property
    def dead_letter_source(self):
        """What the dead-letter queue is bound to, if dead letters come to it through an exchange."""
        is_routed = self.way == "exchange" and "dead letters" in self.declared
        return f"/exchange/dead/{self.name}" if is_routed else None

    @property
    def declaration(self):
        rules = {
            "ranked": {"x-max-priority": 9} if self.is_ranked else {},
            "cap": {
                **({"x-max-length": MAX_LENGTH} if self.cap == "length" else {}),
                **({"x-max-length-bytes": MAX_BYTES} if self.cap == "bytes" else {}),
                **({"x-overflow": "reject-publish"} if self.overflow == "reject" else {}),
            },
            "mortal": {"x-message-ttl": TTL_MS} if self.is_mortal else {},
            "dead letters": {"x-dead-letter-exchange": "dead"}
            if self.dead_letter_source
            else {"x-dead-letter-routing-key": self.dead_letters},
        }
        return {name: value for rule in self.declared for name, value in rules[rule].items()}


class Site:
    """Two nodes on a single Redis or a Cluster, which keep large bodies in a folder.

    If it `pages`, they also page out whatever they can.
    """

    def __init__(self, rig, folder, *, is_cluster, pages):
        self.redis = (rig.cluster if is_cluster else rig.redis)(appendfsync="no")
        self.pages, self._store = pages, folder / "pages"
        settings = {"redis": self.redis.url, "config": CONFIG, "idle_queue_time": "1h"}
        settings |= {"page_store": self._store, "page_bodies_over": LARGE}
        settings |= {"page_above": 0, "page_size": 1000} if pages else {}
        self.nodes = [rig.broker(http_port=free_port(), **settings) for _ in range(2)]

    def await_no_pages(self):
        eventually(lambda: not (pages_in(self._store) or bundles_in(self._store)), 30)
