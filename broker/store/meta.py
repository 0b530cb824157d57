"""The fields of a queue's meta hash. The commit script may use no other, and script.py checks that.

A name that ends in a colon is followed by a priority, or by the name of a counter. A number that is absent is
0, a flag is 1 or absent, and times are in ms.
"""

# Each message that has left a queue for good is in one of these counters.
WAYS_OUT = "acked", "dead_lettered", "expired", "dropped", "moved", "replaced", "cancelled"
# A message that has left a consumer to wait again is in one of these.
WAYS_BACK = "returned", "retried"
# A queue's pending messages number the first of these less the second. `unclaimed` counts the messages that
# took one of the ways out without being claimed, and so makes up for them.
PENDING_GAINS, PENDING_LOSSES = ("dispatched", "unclaimed"), (*WAYS_OUT, *WAYS_BACK)
# These are added to the broker's totals when the queue is deleted. `trimmed` counts what a stream's retention
# has removed, and `missed` the broadcasts that found the queue full. `expired_to_dead_letters` is the part of
# `expired` that went to a dead-letter queue.
TOTALS = "enqueued", "dispatched", *WAYS_OUT, *WAYS_BACK, "trimmed", "missed", "expired_to_dead_letters"

TEXTS = {
    "definition": "What clients have declared, as JSON. See lua/definition.lua.",
    "version": "The version of the definition.",
    "owner": "The user who made a durable subscription or a group.",
    "budgeted": "The budgets that count the queue, and its bytes in them, as JSON. See lua/meters.lua.",
    "locked_by": "The holder to which an exclusive queue belongs.",
    "dead_letters": "The key of the list to which the queue's dead letters last went.",
}

NUMBERS = {
    **dict.fromkeys((*TOTALS, "unclaimed"), "A counter, as above."),
    # lua/lifecycle.lua and ops/tend.lua keep these.
    "created": "When the queue was listed in the index.",
    "used": "When it was last used, for `expire_after` and `idle_queue_time`.",
    "kept": "An operator has created it, so it stays while it is empty.",
    "paused": "An operator has stopped its deliveries.",
    "bound": "It takes copies of a topic.",
    "delete_at": "When an auto-delete queue goes, unless the consumers of a dead node come back first.",
    "native_trace": "A figure that changes when another program pushes or pops.",
    # lua/queue.lua keeps these, so that rates can be shown.
    "sampled": "When the counters were last noted.",
    "sampled:": "A counter as it was then.",
    "earlier": "When they were noted before that.",
    "earlier:": "A counter as it was then.",
    # lua/waiting.lua keeps these.
    "has_priorities": "The queue has a ready list for each priority.",
    "shift:": "Removals less additions at the front of a ready list, which turns positions into bookmarks.",
    "put_back:": "Additions at the front of a ready list.",
    "counted:": "The bookmark at which a ready list ended when an operator last counted it.",
    "last_counted": "A checksum of the message at that end, if the queue is raw.",
    "raised:": "How far removals from behind that end have raised the bookmarks before it.",
    "blanks": "How many blanks the ready lists have outside segments.",
    "sequence": "The number of the last message that was delayed, or was indexed as a namesake.",
    # lua/streams.lua keeps these.
    "appended": "The size of all the bodies that a stream has been sent while it had a limit in bytes.",
    "pulled": "How many entries a group has brought into its queue.",
    # lua/segments.lua keeps these.
    "segments": "The number of the last segment that was made.",
    "span:": "How many positions of a ready list are in segments.",
    "sealed": "How many messages are in segments.",
    "paged": "How many of those are out in pages.",
    "paged_bytes": "About how large those are.",
    "paged_stubs": "How many of those are stubs.",
    # lua/stubs.lua keeps these.
    "stubs": "How many messages are stubs, pending ones included. It is absent only if none is.",
    "stubs_since": "When it began to have any, in µs, which is part of the name of its counts.",
    # lua/admission.lua keeps this.
    "diverted": "How many messages are on their way to it through the outbox, to be given their bodies.",
    # lua/meters.lua keeps this.
    "metered": "Its messages count towards their senders' quotas.",
    # lua/byte_count.lua keeps these, for a queue with max_bytes or a budget.
    "bytes": "The size of the bodies that wait.",
    "bytes_cover": "How many messages that size is for.",
    "largest": "The largest body that was counted.",
    "recount_list": "While the bodies are being counted again, which list is being read.",
    "recount_at": "How far that has got.",
    # ops/tend.lua does these chores a slice at a time.
    "shedding": "The queue may be over a cap.",
    "expires": "When the first ready message expires.",
    "sweep_after": "The earliest time for the next sweep of expired messages.",
    "sweep_list": "While a sweep is under way, which list it is reading.",
    "sweep_at": "The bookmark that it has reached.",
    "gather_at:": "While retries wait for a page, the bookmark to which their groups have been searched.",
    "prune_at": "While the index of replace ids may have stale entries, the cursor of the scan for them.",
    # These are for delivery.
    "closing": "How many pending lists are half requeued. Nothing is claimed meanwhile.",
    "freed": "The number of the latest event in the groups' log.",
    "has_selective_owners": "Some consumer with a selector has owned a group.",
    "paced": "When the last delivery was due under max_rate, in µs.",
    "held_until": "Until when max_rate is holding messages back.",
    # lua/memory.lua keeps this.
    "dead_bytes": "About how much of the dead-letter queue is from this one.",
}

FIELDS = TEXTS | NUMBERS
