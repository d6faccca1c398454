"""Driving the server's page in Chromium."""

import shutil

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

DRIVER = shutil.which("chromedriver")


def open_browser():
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


def texts_of(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return browser.execute_script(script, selector)


def wait_until(browser, condition):
    WebDriverWait(browser, 20, 0.02).until(lambda _: condition())


def enter(browser, text):
    """Replaces the text, as a paste or an input method does. Key presses cannot spell emoji."""
    browser.execute_script("document.getElementById('text').select()")
    browser.execute_cdp_cmd("Input.insertText", {"text": text})


def explain(browser, text):
    enter(browser, text)
    wait_until(browser, lambda: texts_of(browser, "#highlighted") == [text])
