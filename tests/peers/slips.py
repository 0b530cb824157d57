"""Slips that ActiveMQ and RabbitMQ both forgive."""


def test_an_ack_may_echo_the_message_s_content_length(producer, subscriber, queue):
    producer.send(queue, "hello", {"content-length": 5})
    worker = subscriber(queue, "client-individual")

    worker.write(b"ACK\nid:%b\ncontent-length:5\nreceipt:a\n\n\0" % worker.message()["ack"].encode())

    assert worker.reply().command == "RECEIPT"
    worker.disconnect()
    subscriber(queue).expect_silence()


def test_stray_nuls_between_frames_are_skipped(producer, subscriber, queue):
    for stray in b"\0", b"\0\n\0":
        producer.write(stray)
        producer.send(queue, "a")

    assert len(subscriber(queue).messages(2)) == 2


def test_a_negative_priority_is_taken(producer, subscriber, queue):
    producer.send(queue, "a", {"priority": -1})

    assert subscriber(queue).message().text == "a"


def test_an_empty_id_is_an_id(producer, consumer, subscriber, queue):
    consumer.subscribe(queue, "client-individual", {"id": ""})
    producer.send(queue, "a")
    message = consumer.message()
    assert message["subscription"] == ""

    consumer.ack(message)
    consumer.unsubscribe("")

    producer.send_all(queue, "bc")
    assert [each.text for each in subscriber(queue).messages(2)] == ["b", "c"]
