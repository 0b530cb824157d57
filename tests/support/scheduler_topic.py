"""Requests to ActiveMQ's scheduler topic."""

HOUR = 3_600_000
TOPIC = "/topic/ActiveMQ.Scheduler.Management"


def ask(client, action, **headers):
    client.send(TOPIC, "", {"AMQ_SCHEDULER_ACTION": action, **headers})


def browse_jobs(client, **headers):
    replies = "/temp-queue/jobs"
    subscription = client.subscribe(replies, headers={"transformation": "none"})
    ask(client, "BROWSE", **{"reply-to": replies, **headers})
    client.send(replies, "that is all")
    jobs = client.until("that is all")
    client.unsubscribe(subscription)
    return jobs


def jobs_for(client, destination, **headers):
    return [job for job in browse_jobs(client, **headers) if job["original-destination"] == destination]
