"""The console in headless Chromium."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.console.gestures import agree, move_to_new, press
from tests.support.wire import texts


def test_a_poisoned_message_is_found_and_retried(visit, producer, subscriber, queue, name):
    producer.send(queue, f"poison {name}")
    worker = subscriber(queue, "client-individual", {"activemq.maximumRedeliveries": 0})
    worker.nack(worker.message())

    page = visit()
    page.get_by_role("link", name="Dead letters", exact=True).click()
    letter = page.get_by_role("listitem").filter(has_text=f"poison {name}")
    expect(letter).to_contain_text("NACKed")
    expect(letter.get_by_role("link")).to_have_text([name, "Trace"])
    press(letter, "Retry")

    assert worker.message().text == f"poison {name}"
    expect(page.get_by_text("Retried 1 message")).to_be_visible()
    expect(letter).to_have_count(0)


def test_markup_in_names_headers_and_bodies_is_shown_as_text(visit, connect, name):
    markup = f"<script>document.title='{name}'</script><img src=x>%2F#?"
    client = connect(headers={"client-id": markup})
    client.send(f"/amq/queue/{markup}", markup, {"<b>note</b>": markup})
    client.subscribe(f"/amq/queue/{markup}", "client")

    page = visit(f"queues?filter={name}")
    page.get_by_role("link", name=markup).click()
    page.get_by_role("radio", name="Pending").check()
    page.locator("summary").click()

    expect(page.get_by_role("heading", level=1)).to_have_text(markup)
    expect(page.locator("pre")).to_have_text(markup)
    expect(page.locator("dt", has_text="<b>note</b>").locator("+ dd")).to_have_text(markup)
    expect(page.locator("td .name")).to_have_text([markup, markup])  # as a holder, and as a consumer
    expect(page.locator("main").locator("script, img, b")).to_have_count(0)


def test_send_reaches_a_queue_with_a_question_mark_in_its_name(visit, subscriber, name):
    reader = subscriber(f"/amq/queue/{name}?a=1")
    page = visit(f"queues/{quote(f'{name}?a=1')}")

    page.get_by_role("link", name="Send", exact=True).click()
    page.get_by_label("Body").fill("hay")
    press(page, "Send")

    assert reader.message().text == "hay"


def test_json_is_indented_with_its_numbers_intact_and_binary_is_hex(visit, producer, queue, name):
    producer.send(queue, '{"id":12345678901234567890,"at":[1.10,{ }],"s":"a\\",:{"}')
    producer.send(queue, b"\xff\0hay", {"content-length": 5})

    page = visit(f"queues/{name}")
    page.locator("summary").first.click()
    page.locator("summary").last.click()

    expect(page.locator("pre")).to_have_count(2)
    indented, dump = page.locator("pre").all_text_contents()
    assert (
        indented
        == '{\n  "id": 12345678901234567890,\n  "at": [\n    1.10,\n    {}\n  ],\n  "s": "a\\",:{"\n}'
    )
    assert dump.split() == ["000000", "ff", "00", "68", "61", "79", "..hay"]


def test_a_purge_asks_first_and_enter_alone_declines(visit, producer, queue, name):
    producer.send_all(queue, ["one", "two"])
    page = visit(f"queues/{name}")

    press(page, "Purge")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    press(page, "Purge")
    press(page.get_by_role("dialog"), "Purge")

    expect(page.get_by_text("Purged 2 messages")).to_be_visible()
    expect(page.get_by_text("No ready messages")).to_be_visible()


def test_a_selector_chooses_what_is_shown_and_moved(visit, producer, drain, queue, name):
    for region in ("eu", "us"):
        producer.send(queue, region, {"region": region})
    page = visit(f"queues/{name}")

    page.get_by_label("Selector").fill("region = ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert").filter(has_text="selector")).to_be_visible()
    page.get_by_label("Selector").fill("region = 'eu'")
    page.keyboard.press("Enter")
    press(page, "Move matching")
    move_to_new(page, f"{name}.eu")

    expect(page.get_by_text("Moved 1 message")).to_be_visible()
    assert (texts(drain(f"{queue}.eu")), texts(drain(queue))) == (["eu"], ["us"])


def test_the_form_sends_and_explains_a_refusal(visit, subscriber, queue):
    reader = subscriber(queue)
    page = visit(f"send?destination={quote(queue)}")
    page.get_by_label("Body").fill("héllo")

    page.get_by_label("Headers").fill("priority:high")
    press(page, "Send")
    expect(page.locator(".problem")).to_contain_text(re.compile("priority", re.IGNORECASE))
    page.get_by_label("Headers").fill("when: 12:30")
    press(page, "Send")

    message = reader.message()
    assert (message.text, message["when"]) == ("héllo", "12:30")


def test_queues_are_filtered_and_paged_and_keep_the_focus_as_they_update(visit, producer, queue, name):
    producer.send(",".join(f"{queue}.{number:02}" for number in range(60)))
    page = visit("queues?sort=name")

    page.get_by_label("Filter queues").fill(name)
    expect(page.locator("tbody tr").first).to_contain_text(f"{name}.00")
    expect(page.locator("tbody tr")).to_have_count(50)
    press(page, "Next")
    expect(page.locator("tbody tr")).to_have_count(10)
    link = page.get_by_role("link", name=f"{name}.50")
    link.focus()
    producer.send(f"{queue}.50")

    expect(page.locator("tbody td").nth(1)).to_have_text("2")
    expect(link).to_be_focused()


def test_each_section_lists_its_own_and_a_connection_can_be_closed(visit, durable, producer, topic, name):
    client = durable(topic)
    producer.send(f"/stream/{name}")
    producer.send(topic, name, {"AMQ_SCHEDULED_DELAY": 3_600_000})

    for section in ("topics", "streams", "durables", "scheduled"):
        expect(visit(section).get_by_role("heading", level=1)).to_have_text(section.title())
        expect(visit(f"{section}?filter={name}").locator("main .card")).to_contain_text(name)
    expect(visit("nodes").get_by_text("answering")).to_be_visible()
    page = visit("connections")
    press(page.get_by_role("row").filter(has_text=name), "Close")
    agree(page, f"Close the connection of {name}?", "Close connection")

    assert client.until_closed()[-1].command == "ERROR"


def test_a_hidden_tab_stops_asking(visit, page):
    page.clock.install()
    expect(visit("nodes").get_by_text("answering")).to_be_visible()
    page.evaluate("""() => {
      const fetchFromBroker = fetch;
      window.asked = 0;
      window.fetch = (...given) => (asked++, fetchFromBroker(...given));
      Object.defineProperty(document, "hidden", {value: true, configurable: true});
    }""")

    page.clock.run_for(120_000)
    assert page.evaluate("asked") == 0
    page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
    assert page.evaluate("asked") > 0


def test_the_form_takes_any_spelling_of_a_destination(visit, subscriber, topic, name):
    reader = subscriber(topic)
    page = visit(f"send?destination=topic://{name}")
    page.get_by_label("Body").fill("hay")

    press(page, "Send")

    expect(page.get_by_text(f"Sent to topic://{name}")).to_be_visible()
    assert reader.message().text == "hay"


@pytest.mark.parametrize(
    ("header", "outcome"), [("dedupe-id:1", "Not sent again"), ("broadcast:true", "No queue matches")]
)
def test_the_form_says_when_nothing_was_stored(visit, producer, queue, header, outcome):
    producer.send(queue, headers={"dedupe-id": 1})
    page = visit(f"send?destination={queue}{'.*' if 'broadcast' in header else ''}")
    page.get_by_label("Headers").fill(header)

    press(page, "Send")

    expect(page.locator(".problem")).to_contain_text(outcome)


def test_the_form_says_how_far_a_broadcast_got(visit, producer, queue):
    producer.send(f"{queue}.small,{queue}.large")
    page = visit(f"send?destination={queue}.*")
    page.get_by_label("Headers").fill("broadcast:true")

    press(page, "Send")
    expect(page.locator(".problem")).to_contain_text("Sent to 2 queues")
    page.get_by_label("Body").fill("hay")
    press(page, "Send")
    expect(page.locator(".problem")).to_contain_text("1 matching queue had no room")


@pytest.mark.parametrize("typed", ["{name}[1]", "/queue/{name}", "{name}[[]*", "{shouted}"])
def test_the_filter_finds_a_queue_by_what_its_clients_call_it(visit, producer, queue, name, typed):
    producer.send(f"{queue}[1]")

    page = visit(f"queues?filter={quote(typed.format(name=name, shouted=name.upper()))}")

    expect(page.locator("td .name")).to_have_text([f"{name}[1]"])


@pytest.mark.parametrize("typed", ["é/{name} (1)", "café/{name}*"])
def test_the_filter_finds_a_durable_by_the_name_that_is_shown(visit, durable, topic, name, typed):
    durable(topic, headers={"activemq.subscriptionName": f"café/{name} (1)"})

    page = visit(f"durables?filter={quote(typed.format(name=name))}")

    expect(page.locator("td .name")).to_have_text([f"café/{name} (1)"])


def test_a_virtual_topics_copy_is_not_taken_for_a_dead_letter(visit, producer, subscriber, name):
    subscriber(f"/queue/Consumer.a.VirtualTopic.{name}").disconnect()
    producer.send(f"/topic/VirtualTopic.{name}", "copy")

    page = visit(f"queues/Consumer.a.VirtualTopic.{name}")

    expect(page.locator("summary")).to_contain_text("copy")
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
