"""What a user and a slow network do to a page."""

import contextlib


def press(within, label):
    within.get_by_role("button", name=label, exact=True).click()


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
