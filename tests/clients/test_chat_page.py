"""The chat page, in headless Chromium."""

import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import serve, until

from reasoning_checkpoint import CONTENT, REASONING, write_reasoning_checkpoint

# The browser itself must contact nothing but the server under test.
BROWSER_ARGUMENTS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
expect.set_options(timeout=120_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_ARGUMENTS)
        page, errors = browser.new_page(viewport={"width": 900, "height": 640}), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_reasoning_markup_errors_and_the_key(page, tmp_path):
    with serve(write_reasoning_checkpoint(tmp_path), "--api-key", "secret", "--context", 200) as server:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("secret")
        send_message(page, "<i>Question</i> 1")
        expect(page.locator(".status")).to_have_text(re.compile(r"7 tokens · [\d.]+ tokens/s"))
        expect(page.locator(".assistant .content")).to_have_text(CONTENT)
        expect(page.locator("main b, main i")).to_have_count(0)
        expect(page.locator(".reasoning")).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.locator(".reasoning")).to_be_visible()
        expect(page.locator(".reasoning")).to_have_text(REASONING)

        send_message(page, "x" * 200)
        expect(page.get_by_role("alert")).to_contain_text("context")
        expect(page.get_by_label("Message")).to_have_value("x" * 200)
        page.screenshot(path=tmp_path / "reasoning.png")
        page.get_by_text("New chat").click()
        expect(page.locator("article")).to_have_count(0)
        assert {url.startswith(server.url) for url in urls} == {True}


def test_an_image_and_stopping(page, tmp_path):
    Image.new("RGB", (160, 100), "red").save(tmp_path / "red.png")
    options = ["--max-pixels", 512 * 512, "--temperature", 0, "--context", 2048]
    with serve("HuggingFaceTB/SmolVLM-256M-Instruct", *options) as server:
        page.goto(server.url)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        chooser.value.set_files(tmp_path / "red.png")
        expect(page.locator("#attachments img")).to_have_count(1)
        send_message(page, "What colour is this?")
        expect(page.locator(".status")).to_contain_text("tokens/s")
        expect(page.locator(".assistant .content")).to_contain_text("red", ignore_case=True)

        send_message(page, "Write a very long story about it, with many chapters.")
        expect(page.locator(".assistant .content").last).to_contain_text(re.compile(r"\w+ \w+ \w+"))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".status").last).to_have_text("Stopped")
        until(lambda: server.metric('answers_total{outcome="cancelled"}') == 1)
        page.screenshot(path=tmp_path / "image.png")
