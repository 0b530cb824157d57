"""What a user and a slow network do to a page."""

import contextlib

from playwright.sync_api import expect


def address(broker, place=""):
    return f"http://127.0.0.1:{broker.settings['http_port']}/#/{place}"


def press(within, label):
    within.get_by_role("button", name=label, exact=True).click()


def agree(page, saying, verb):
    expect(page.get_by_role("dialog")).to_contain_text(saying)
    press(page.get_by_role("dialog"), verb)


def search(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def move_to_new(page, name):
    """Answers a question about where to move messages with a queue that does not exist yet."""
    page.get_by_label("To the queue").fill(name)
    agree(page, f"{name} is a new queue", "Move")


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def bodies(page):
    return page.locator("summary code")


def figure(page, title):
    """The value under a title, among a page's totals."""
    return page.locator(".facts div").filter(has=page.get_by_text(title, exact=True)).locator("dd")


def log_in(page, user, password="secret"):
    page.get_by_label("User").fill(user)
    page.get_by_label("Password").fill(password)
    press(page, "Log in")


@contextlib.contextmanager
def between_two_clicks(button):
    """A double click, whose second half lands on whatever is there once the block has run."""
    button.click()
    yield
    button.page.mouse.down(click_count=2)
    button.page.mouse.up(click_count=2)


@contextlib.contextmanager
def stalled(page, url, method="GET"):
    """Requests that fit reach the broker only when the block ends."""
    held = []

    def hold(route):
        if held is not None and route.request.method == method:
            held.append(route)
        else:
            route.continue_()

    page.route(url, hold)
    yield
    page.evaluate("fetch('healthz').then(() => {})")  # by its answer, earlier requests have been caught
    waiting, held = held, None
    assert waiting
    for route in waiting:
        route.continue_()
