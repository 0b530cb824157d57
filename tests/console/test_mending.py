"""Mending every kind of destination, on one node and in short on the other topologies."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.console.gestures import address, agree, bodies, figure, log_in, move_to_new, press, row, search
from tests.console.users import USERS
from tests.support.backlog import FORCED, Backlogs, flip_a_bit, pages_in
from tests.support.calls import Api
from tests.support.servers import free_port
from tests.support.wire import DLQ, texts


def test_a_pending_message_names_its_holder_and_is_released(
    visit, connect, producer, subscriber, queue, name
):
    stuck = connect(headers={"client-id": f"stuck-{name}"})
    stuck.subscribe(queue, "client-individual")
    producer.send_all(queue, "ab")
    stuck.messages(2)
    page = visit(f"queues/{name}?state=pending")
    first = page.get_by_role("listitem").first

    expect(first).to_contain_text(re.compile(rf"Held by stuck-{name} for \d+ s127\.0\.0\.1:\d+"))
    press(first, "Release")
    agree(page, re.compile(f"stuck-{name} holds of {name}.*2 messages"), "Release")

    expect(page.get_by_text("No pending messages")).to_be_visible()
    assert texts(subscriber(queue).messages(2)) == ["a", "b"]


def test_dead_letters_are_shown_retried_and_deleted_by_group(visit, kill, producer, drain, queue, name):
    kill(f"{queue}.a", "12")
    kill(f"{queue}.b", "3")
    kill(f"{queue}.c", "4")
    producer.send(DLQ, "never died")
    page = visit("dead-letters")

    expect(row(page, f"{name}.a")).to_contain_text(re.compile(r"by a NACK.*2\d{4}-\d\d-\d\d \d\d:\d\d"))
    press(row(page, f"{name}.b"), "Show")
    expect(bodies(page)).to_have_text(["3"])
    press(page, "Show all")
    press(row(page, f"{name}.a"), "Retry group")
    agree(page, f"2 dead letters in ActiveMQ.DLQ from {name}.a", "Retry")
    expect(bodies(page)).to_have_text(["3", "4", "never died"])
    for group in (f"{name}.b", "No known origin"):
        press(row(page, group), "Delete group")
        agree(page, "1 ready message in ActiveMQ.DLQ from", "Delete")
        expect(row(page, group)).to_have_count(0)

    assert (texts(drain(f"{queue}.a")), texts(drain(DLQ))) == (["1", "2"], ["4"])


def test_a_stream_is_browsed_trimmed_purged_and_deleted(visit, producer, name):
    producer.send_all(f"/stream/{name}", "abcdef")
    page = visit(f"streams?filter={name}")
    page.get_by_role("link", name=name).click()
    expect(bodies(page)).to_have_text(list("abcdef"))

    press(page, "Trim")
    page.get_by_label("How many to keep").fill("4")
    agree(page, f"Trim /stream/{name}?", "Trim")
    expect(bodies(page)).to_have_text(list("cdef"))
    bodies(page).nth(1).click()
    offset = page.locator("dt", has_text="offset").locator("+ dd").inner_text()
    press(page, "Trim")
    page.get_by_label("Rule").select_option("before")
    page.get_by_role("dialog").get_by_role("textbox").fill(offset)
    agree(page, "4 messages", "Trim")
    expect(bodies(page)).to_have_text(list("def"))
    press(page, "Purge")
    agree(page, f"Purge /stream/{name}?Its 3 messages", "Purge")
    expect(figure(page, "Length")).to_have_text("0")
    press(page, "Delete stream")
    agree(page, f"Delete /stream/{name}?", "Delete")

    expect(page.get_by_role("heading", level=1)).to_have_text("Streams")
    expect(visit(f"streams/{name}").get_by_text("There is no such stream")).to_be_visible()


def test_a_group_is_rewound_and_deleted(visit, producer, subscriber, name):
    member = subscriber(f"/stream/{name}", "auto", {"group": "a/b"})
    producer.send_all(f"/stream/{name}", "abc")
    offsets = [each["offset"] for each in member.messages(3)]
    page = visit(f"streams/{name}")

    for to, again in (("first", "abc"), (offsets[1], "bc"), ("2020-01-01 9:30", "abc")):
        press(row(page, "a/b"), "Rewind")
        page.get_by_label("To", exact=True).fill(to)
        agree(page, f"Rewind /group/{name}/a%2Fb?", "Rewind")
        assert texts(member.messages(len(again))) == list(again)
    member.disconnect()
    press(row(page, "a/b"), "Delete")
    agree(page, f"Delete /group/{name}/a%2Fb?", "Delete")

    expect(page.get_by_text("No groups")).to_be_visible()
    expect(bodies(page)).to_have_count(3)


@pytest.mark.parametrize("kind", ["durable", "group"])
def test_every_queue_operation_works_on_a(visit, producer, subscriber, durable, drain, queue, name, kind):
    source = f"/topic/{name}" if kind == "durable" else f"/stream/{name}"
    (durable(source) if kind == "durable" else subscriber(source, "auto", {"group": "feed"})).disconnect()
    producer.send_all(source, ["moved", "deleted", "purged", "purged"])
    page = visit(f"{'durables' if kind == 'durable' else 'streams'}?filter={name}")
    page.get_by_role("link", name="feed").click()

    with page.expect_download() as export:
        page.get_by_role("link", name="Export").click()
    assert [json.loads(line)["body"] for line in export.value.path().read_text().splitlines()] == [
        *("moved", "deleted", "purged", "purged")
    ]
    press(page, "Pause")
    press(page, "Resume")
    press(page.get_by_role("listitem").first, "Move")
    move_to_new(page, name)
    expect(bodies(page)).to_have_count(3)
    press(page.get_by_role("listitem").first, "Delete")
    label = f"feed of {name}" if kind == "durable" else f"/group/{name}/feed"
    agree(page, re.compile(f"{label}.*“deleted”"), "Delete")
    expect(bodies(page)).to_have_text(["purged", "purged"])
    press(page, "Purge")
    agree(page, re.compile(f"{label}.*2 messages"), "Purge")
    expect(page.get_by_text("No ready messages")).to_be_visible()
    press(page, f"Delete {kind}")
    agree(page, f"{label}?", "Delete")

    expect(page.get_by_text(f"Deleted {label}")).to_be_visible()
    assert texts(drain(queue)) == ["moved"]


def test_an_import_that_stopped_is_finished_and_a_repeat_is_announced(visit, producer, drain, queue, name):
    wanted = [f"é {number:0100000}" for number in range(8)]  # more than one request takes
    lines = [json.dumps({"body": body}, ensure_ascii=False) for body in wanted]
    producer.send(queue, "there")
    page = visit(f"queues/{name}")

    def offer(lines):
        with page.expect_file_chooser() as choosing:
            press(page, "Import")
        content = "\r\n".join(lines).encode()
        choosing.value.set_files({"name": "hay.jsonl", "mimeType": "text/plain", "buffer": content})

    offer([*lines[:7], "broken"])
    agree(page, f"Import hay.jsonl into {name}?Its 8 lines", "Import")
    expect(page.get_by_text("Imported 7 messages, and then stopped: line 8")).to_be_visible()
    offer(lines)
    agree(page, "as far as line 7. The 1 line after that", "Import")
    expect(page.get_by_text("Imported 1 message")).to_be_visible()
    assert texts(drain(queue)) == ["there", *wanted]
    producer.send(queue, "there")
    offer(lines)
    agree(page, "imported here before", "Import")

    expect(page.get_by_text("Imported 8 messages")).to_be_visible()


def test_a_damaged_page_at_another_node_is_reported_and_discarded(page, rig, tmp_path):
    shared = {"redis": rig.redis().url, "page_store": tmp_path / "pages", **FORCED}
    near, far = rig.broker(http_port=free_port(), **shared), rig.broker(**shared)
    sent = Backlogs(Api(near), rig.connect(near)).fill("deep", 200)
    flip_a_bit(damaged := pages_in(tmp_path / "pages")[5])
    worker = rig.subscriber(far, "/queue/deep")

    page.goto(address(near, "nodes"))
    expect(page.locator(".problem")).to_contain_text(f"The page {damaged.name} cannot be read")
    press(page, "Discard page")
    agree(page, damaged.name, "Discard")

    expect(page.get_by_text(re.compile(r"Discarded \d+ messages"))).to_be_visible()
    worker.until(sent[-1])
    expect(page.locator(".problem")).to_have_count(0)


def test_a_mistyped_target_is_questioned_and_put_right(visit, producer, drain, queue, name):
    producer.send(f"{queue}.held", "there")
    producer.send(queue, "moved")
    page = visit(f"queues/{name}")
    dialog = page.get_by_role("dialog")

    press(page, "Move all")
    page.get_by_label("To the queue").fill("/queues/redo")
    expect(dialog).to_contain_text("Did you mean /queue/redo")
    # Enter follows at once, before the pause after typing.
    page.get_by_label("To the queue").evaluate(
        """(box, text) => {
            box.value = text;
            box.dispatchEvent(new Event("input"));
            box.form.requestSubmit();
        }""",
        f"{name}.hled",
    )
    expect(dialog).to_contain_text(f"{name}.hled is a new queue")
    press(dialog, f"{queue}.held")
    press(dialog, "Move")

    expect(page.get_by_text("Moved 1 message")).to_be_visible()
    expect(visit(f"queues/{name}.hled").get_by_role("link", name=f"{name}.held")).to_be_visible()
    assert texts(drain(f"{queue}.held")) == ["there", "moved"]


def test_the_form_says_that_a_queue_is_new(visit, producer, queue, name):
    producer.send(f"{queue}.held")
    page = visit("send")

    page.get_by_label("Destination").fill(f"{name}.hled")
    expect(page.get_by_text(f"is a new queue. Did you mean {queue}.held")).to_be_visible()
    press(page, "Send")

    expect(page.get_by_text(f"Sent to {name}.hled, which is new")).to_be_visible()


@pytest.mark.parametrize("topology", ["two workers", "cluster"])
def test_a_night_on_call(page, rig, topology):
    shape = {"workers": 2} if topology == "two workers" else {"redis": rig.cluster().url}
    node = rig.broker(config=USERS, http_port=free_port(), idle_queue_time="10m", **shape)
    worker, (poison, *_) = rig.holder(node, "/queue/jobs", ["poison", "slow 1", "slow 2"])
    worker.nack(poison, {"requeue": "false"})
    rig.connect(node).send_all("/stream/log", "abc")

    page.goto(address(node))
    log_in(page, "root")
    page.get_by_role("link", name="ActiveMQ.DLQ").click()
    press(page, "Retry group")
    agree(page, "1 dead letter", "Retry")
    assert worker.message().text == "poison"
    page.goto(address(node, "queues/jobs"))
    press(row(page, "Release"), "Release")
    agree(page, "3 messages", "Release")
    expect(bodies(page)).to_have_count(3)
    search(page, "Search bodies", "slow")
    expect(page.get_by_text("2 ready messages match")).to_be_visible()
    press(page, "Move matching")
    move_to_new(page, "later")
    assert texts(rig.subscriber(node, "/queue/later").messages(2)) == ["slow 1", "slow 2"]
    page.goto(address(node, "streams/log"))
    press(page, "Purge")
    agree(page, "3 messages", "Purge")
    expect(figure(page, "Length")).to_have_text("0")
    press(page, "Sign out")
    log_in(page, "clerk")

    expect(page.get_by_text("Nothing that you may read needs attention")).to_be_visible()
    audit = [(each["user"], each["action"], each.get("count")) for each in node.events("audit")]
    done = {"login": None, "retry": 1, "release": 3, "move": 2, "purge": 3, "sign-out": None}
    assert audit == [*(("root", *each) for each in done.items()), ("clerk", "login", None)]
