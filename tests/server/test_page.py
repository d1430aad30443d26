"""The chat page, in the system's Chromium."""

import io
import json
import shutil

import pytest

from qcandle.server import page as chat_page
from tests.support.scripted import scripted_model
from tests.support.serving import serving

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)

PIECES = [
    *("<think>", "Pondering", "</think>", "# Title\n\n", "Some **bold** <b>text</b>.\n\n"),
    *("```python\nprint('<i>')\n", "```\n\n", "![cat](http://127.0.0.1:1/cat.png) [run](javascript:alert(1))\n\n"),
    *("<img src=x onerror=alert(1)>\n\n", "3. three\n", "4. four\n\n", "| a |\n|---|\n| b |"),
]
SLOW = """import time
from qcandle.runtime.scheduler import Scheduler
step = Scheduler._step
Scheduler._step = lambda self: time.sleep(0.02) or step(self)"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = scripted_model(tmp_path_factory.mktemp("page") / "scripted.gguf", PIECES, context=2000)
    with serving(path, "-t", 1, "--api-key", "secret") as server:
        yield server


@pytest.fixture
def page(browser, server):
    """No test may make the page break its policy, raise an error, or ask another host for anything."""
    origin, faults = f"http://localhost:{server.port}", []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], base_url=origin) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((origin, "data:")) or faults.append(request.url))
        yield page
    assert not faults


def enter(page):
    page.goto("/")
    page.get_by_role("textbox", name="API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).not_to_be_empty()


def send(page, text, answers):
    """Returns the request's body."""
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    page.keyboard.type(text)
    with page.expect_request(
        "**/v1/**",
    ) as request:
        page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Retry")).to_have_count(answers)
    return request.value.post_data_json


def test_an_answer_is_markdown_and_never_html(page):
    enter(page)
    send(page, "<b>Hello</b>", 1)
    answer = page.get_by_label("Answer")
    expect(page.get_by_label("You")).to_contain_text("<b>Hello</b>")
    expect(answer.get_by_role("heading")).to_have_text("Title")
    for text in ("Some bold <b>text</b>.", "<img src=x onerror=alert(1)>", "tokens/s"):
        expect(answer).to_contain_text(text)
    assert answer.locator("img, b, i").count() == 0 and answer.get_by_role("link").all_inner_texts() == ["cat"]
    assert answer.locator("ol").get_attribute("start") == "3" and answer.get_by_role("cell").inner_text() == "b"
    expect(answer.get_by_text("Pondering")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("Pondering")).to_be_visible()
    answer.locator(".code").get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "print('<i>')\n"
    expect(page.locator("#context")).to_contain_text("of 2,000 tokens")


def test_settings_editing_retrying_keeping_and_exporting(page):
    enter(page)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.5")
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Message", exact=True).focus()
    body = send(page, "One", 1)
    assert (body["temperature"], "top_k" in body, body["messages"][0]["content"]) == (0.5, False, "Be brief.")
    assert [message["role"] for message in send(page, "Two", 2)["messages"]] == ["system", "user", "assistant", "user"]
    with page.expect_request("**/v1/chat/completions") as request:
        page.get_by_role("button", name="Retry").last.click()
    assert request.value.post_data_json["messages"][-1]["content"] == "Two"
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").fill("Changed")
    with page.expect_request("**/v1/models"):  # once the answer is stored
        page.keyboard.press("Enter")
    expect(page.get_by_label("You")).to_have_count(1)
    expect(page.get_by_role("button", name="Retry")).to_be_enabled()

    page.reload()
    expect(page.get_by_label("Answer").get_by_role("heading")).to_have_text("Title")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    exported = json.loads(download.value.path().read_text())
    assert [message["content"] for message in exported] == ["Be brief.", "Changed", "".join(PIECES[3:])]
    page.keyboard.press("Control+Shift+O")
    expect(page.get_by_label("Answer")).to_have_count(0)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete Changed").click()
    expect(page.get_by_role("listitem")).to_have_count(0)


def test_a_wrong_key_is_asked_for_again_and_an_error_loses_nothing(page):
    page.goto("/")
    page.get_by_role("textbox", name="API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    enter(page)
    page.keyboard.insert_text("x" * 3000)
    send(page, "y", 1)
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.get_by_label("You")).to_contain_text("x" * 3000)


def test_streaming_and_stopping_on_a_phone(browser, tmp_path):
    path = scripted_model(tmp_path / "endless.gguf", ["A **long** ", "line" + "s" * 99, "\n\n"], True, 100_000)
    with (
        serving(path, "-t", 1, patch=SLOW) as server,
        browser.new_context(viewport={"width": 360, "height": 700}) as context,
    ):
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{server.port}/")
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.get_by_label("Message", exact=True).fill("Go")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("[aria-busy=true] strong").nth(3)).to_have_text("long")
        page.keyboard.press("Escape")
        expect(page.locator(".actions").last).to_contain_text("stopped")
        server.logged("499")
        assert page.evaluate("[document.body, scroller].every((each) => each.scrollWidth <= innerWidth)")
        page.get_by_role("button", name="Conversations").click()
        expect(page.get_by_role("button", name="Go", exact=True)).to_be_visible()


def test_the_picker_offers_what_each_model_takes(page):
    from PIL import Image

    enter(page)
    cards = [("sees", "chat", ["text", "image"]), ("hears", "transcribe", ["audio"]), ("embeds", "embed", ["text"])]
    listed = [{"id": name, "task": task, "input_modalities": inputs, "loaded": False} for name, task, inputs in cards]
    held, picture = [], io.BytesIO()
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": listed}))
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    page.route("**/v1/audio/transcriptions", lambda route: route.fulfill(json={"text": "Heard *you*."}))
    page.reload()
    expect(page.get_by_label("Model").get_by_role("option")).to_have_text(["sees", "hears"])
    Image.new("RGB", (4, 4)).save(picture, "PNG")
    sound = {"name": "a.wav", "mimeType": "audio/wav", "buffer": b"RIFF"}
    page.locator("#files").set_input_files(sound)
    expect(page.get_by_role("alert")).to_have_text("This model does not take a.wav.")
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": picture.getvalue()})
    expect(page.get_by_role("button", name="Remove a.png")).to_be_visible()
    with page.expect_request("**/v1/chat/completions") as request:
        page.get_by_role("button", name="Send").click()
    assert request.value.post_data_json["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png")
    expect(page.get_by_role("status")).to_have_text("Loading…")
    page.get_by_role("button", name="Stop").click()
    page.get_by_label("Model").select_option("hears")
    page.locator("#files").set_input_files(sound)
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_label("Answer").last).to_contain_text("Heard *you*.")


def test_the_page_needs_no_key_and_its_origin_is_not_taken_from_the_host_header(server):
    status, _, headers = server.fetch("/")
    assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
    assert server.fetch("/page/../page.py")[0] == server.fetch(chat_page.MARKDOWN, b"a")[0] == 401
    key = {"x-api-key": "secret"}
    assert server.fetch(chat_page.MARKDOWN, bytes(chat_page.LONGEST_MARKDOWN + 1), key)[0] == 413
    assert server.fetch(chat_page.MARKDOWN, b"*" * 3000 + b"a" + b"*" * 3000, key)[0] == 200
    for host, status in ((f"localhost:{server.port}", 200), (f"rebound.test:{server.port}", 403), ("localhost:1", 403)):
        assert server.fetch("/v1/models", None, key | {"Host": host, "Origin": f"http://{host}"})[0] == status
    assert "http://192.0.2.7" in chat_page.own_origins({"server": ("192.0.2.7", 80)})
