"""Cases that have the same result on Hoofbeat and on the broker whose dialect they speak.

`make test-peers` runs them on the real ActiveMQ, RabbitMQ and Artemis too.
"""
