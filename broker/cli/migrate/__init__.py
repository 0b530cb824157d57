"""Implements `hoofbeat migrate`, which runs the drains of broker/bridge once.

`command.py` reads the options, and `run.py` decides what to move and starts the threads. `jobs.py` moves
ActiveMQ's scheduled jobs in, and `schedules.py` moves Hoofbeat's out. Messages that come in are stored
through the import route (`importing.py`), and those that go out are sent over STOMP.
"""
