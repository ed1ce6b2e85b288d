"""The server's page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import bd3lm
from tests.serving.running import byte_model, running

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(BROWSER is None, reason="Neither chromium nor google-chrome is installed.")
MARKUP = "<img src=x onerror=alert(1)><b>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER) as launched:
        yield launched


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 360, "height": 700}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(20_000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request)
        )
        yield page
        assert not faults and page.evaluate("document.documentElement.scrollWidth") <= 360


def finished(page):
    expect(page.get_by_role("status")).to_contain_text("tokens a second", timeout=20_000)
    return page.locator(".answer").last.text_content()


def test_by_keyboard_one_chooses_a_rule_and_watches_the_masks_go(page):
    with running(model := byte_model()) as server:
        page.goto(server.url)
        expect(page.locator("#text")).to_be_focused()
        keys = page.keyboard
        keys.type("ab")
        for typed in ("c", "0.9", "0", "24"):  # The rule, its threshold, the temperature and the length.
            keys.press("Tab")
            keys.type(typed)
        keys.press("Enter")
        page.wait_for_selector(".answer:has(.mask):has(.fresh)")
        settings = {
            "reveal": "confidence",
            "confidence_threshold": 0.9,
            "temperature": 0,
            "max_new_tokens": 24,
        }
        (wanted,) = bd3lm.BD3LMSampler(**settings).generate(model, prompts=["ab"])
        assert finished(page) == wanted.text and not page.locator(".mask").count()
        expect(page.get_by_role("status")).to_contain_text(f"{24 / wanted.nfe:.2f} tokens a pass")

        keys.press("Enter")
        page.wait_for_selector(".mask")
        keys.press("Escape")
        expect(page.get_by_role("status")).to_have_text("Stopped.")


def test_chat_and_gaps_work_and_markup_stays_text(page):
    with running(byte_model(chat=True)) as server:
        page.goto(server.url)
        page.get_by_label("New tokens").fill("6")
        for message in (MARKUP, "more"):
            page.locator("#text").fill(message)
            with page.expect_request("**/chat/completions") as sent:
                page.keyboard.press("Enter")
            answer = finished(page)
        assert [each["role"] for each in sent.value.post_data_json["messages"]] == [
            "user",
            "assistant",
            "user",
        ]
        assert answer and page.locator(".user").first.text_content() == MARKUP

        page.get_by_label("Fill in gaps").check()
        page.locator("#text").fill("no gap")
        page.get_by_role("button", name="Write").click()
        expect(page.get_by_role("alert")).to_contain_text("needs gaps")
        page.locator("#text").fill(f"{MARKUP}<gap:3>!")
        page.get_by_role("button", name="Write").click()
        answer = finished(page)
        assert (
            answer.startswith(MARKUP)
            and answer.endswith("!")
            and not page.locator("#output :is(img, b)").count()
        )


def test_it_asks_for_the_key(page, monkeypatch):
    monkeypatch.setenv("BD3LM_API_KEY", "secret")
    with running(byte_model()) as server:
        page.goto(server.url)
        for key, shown in (("wrong", "#error:has-text('not the server')"), ("secret", "#ask")):
            page.get_by_label("The server's key").fill(key)
            page.keyboard.press("Enter")
            page.wait_for_selector(shown)
        page.get_by_label("Slow motion").uncheck()
        page.get_by_role("button", name="Write").click()
        assert finished(page)
