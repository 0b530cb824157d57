"""Carries messages from one broker, the *source*, to another, the *target*.

A `Drain` (backlogs.py) reads one queue or durable subscription over STOMP, gives each batch to a `Target`
(targets.py), and only then acknowledges it. Each message has a key (keys.py), by which a target that has had
it before can skip it. `hoofbeat migrate` runs drains once, and a bridge (carrier.py) runs them for ever.

All of this blocks, so a node never calls it. It starts a process for each of its bridges instead.
"""
