"""Finding things on the page, and typing into it."""


def tile(page, title):
    return page.locator(".tiles > div:visible", has_text=title).locator(".figure").first


def line(page, text):
    return page.locator("#lines li", has_text=text).first


def send(page, mode, text):
    page.get_by_role("radio", name=mode).check()
    page.locator("#text").fill(text)
    page.keyboard.press("Enter")


def generate_with(page, **fields):
    """Add fields to the page's `generate` frames."""
    page.evaluate(
        """(fields) => {
            const send = WebSocket.prototype.send;
            WebSocket.prototype.send = function (text) {
                const frame = JSON.parse(text);
                if (frame.type === "generate") Object.assign(frame, fields);
                send.call(this, JSON.stringify(frame));
            };
        }""",
        fields,
    )
