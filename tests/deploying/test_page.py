import contextlib
import dataclasses
import threading

import pytest

import fastcnn
from fastcnn.runtime.labels import Labels
from tests.deploying.browser import DRIVER, enter, explain, open_browser, texts_of, wait_until
from tests.deploying.serving import call, serving
from tests.released import models

pytestmark = pytest.mark.skipif(not DRIVER, reason="needs Chromium and its chromedriver")


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    with contextlib.ExitStack() as servers:

        def visit(classifier, **options):
            port = servers.enter_context(serving(classifier, **options))
            browser.get_log("browser")  # which empties it
            browser.get(f"http://127.0.0.1:{port}/")
            return port

        visit.stop = servers.close
        yield visit


def relabelled(classes):
    classifier = models.load("char")
    classifier.model_ = dataclasses.replace(classifier.fitted, labels=Labels(classes))
    return classifier


def test_typing_shows_the_labels_and_a_click_explains_another(browser, visit):
    classifier, text = models.load("english"), "The bank shares fall"
    visit(classifier)
    browser.find_element("id", "text").send_keys(text)
    wait_until(browser, lambda: texts_of(browser, "#highlighted") == [text])
    ((labels, shares),) = classifier.predict_top([text], 4)
    assert texts_of(browser, "#labels .name") == labels
    assert texts_of(browser, "#labels .figure") == [f"{share:.1%}" for share in shares]
    assert texts_of(browser, "#explained") == texts_of(browser, ".chosen .name") == labels[:1]

    browser.find_elements("css selector", "#labels button")[2].click()
    wait_until(browser, lambda: texts_of(browser, "#explained") == [labels[2]])
    phrases = [phrase for phrase in classifier.explain([text], labels[2])[0].phrases if phrase.text]
    phrases.sort(key=lambda phrase: -abs(phrase.contribution))
    assert texts_of(browser, "#phrases .name") == [phrase.text for phrase in phrases[:6]]
    assert browser.get_log("browser") == []  # so nothing was blocked or fetched from elsewhere


def test_highlights_fall_on_their_characters_after_emoji(browser, visit):
    family = "👨\u200d👩\u200d👧"
    classifier, text = models.load("char"), f"😀😀{family}\n𠮷 e\u0301 球队夺冠 🇫🇷 银行股大涨 😀"
    visit(classifier)
    explain(browser, text)
    script = "return [...highlighted.children].map(run => [run.textContent, run.className])"
    runs = browser.execute_script(script)
    assert any(family in run for run, _ in runs) and any("🇫🇷" in run for run, _ in runs)
    sides = [side for run, side in runs for _ in run]
    weights = [0.0] * len(text)
    for phrase in classifier.explain([text])[0].phrases:
        for place in range(phrase.start, phrase.end):
            weights[place] += phrase.contribution / (phrase.end - phrase.start)
    faint = max(map(abs, weights)) / 20
    expected = ["" if abs(w) < faint else "for" if w > 0 else "against" for w in weights]
    chinese = [place for place, character in enumerate(text) if "一" <= character <= "龥"]
    assert [sides[place] for place in chinese] == [expected[place] for place in chinese]
    assert len({expected[place] for place in chinese}) > 1


def test_texts_and_labels_stay_text(browser, visit):
    markup = ["<img src=x onerror=alert(1)>", "<b>&amp;</b>", "</script>", '"><svg>']
    visit(relabelled(markup))
    explain(browser, " ".join(markup))
    assert sorted(texts_of(browser, "#labels .name")) == sorted(markup)
    assert texts_of(browser, "img, b, svg") == []


def test_labels_that_are_long_numbers_keep_their_digits(browser, visit):
    classes = [0, 1, 2**62 + 1, 2**62 + 2]
    visit(relabelled(classes))
    explain(browser, "球队")
    names = texts_of(browser, "#labels .name")
    assert sorted(names) == list(map(str, classes))
    for index in (names.index("0"), names.index(str(classes[2]))):
        browser.find_elements("css selector", "#labels button")[index].click()
        wait_until(browser, lambda i=index: texts_of(browser, "#explained") == [names[i]])


def test_several_labels_or_none_can_apply(browser, visit):
    classifier = models.load("label-sets")
    visit(classifier)
    counts = set()
    for text in (
        "Top seed loses in the first round of the tennis open",
        "红烧肉的做法 😀 in 10 minutes!",
    ):
        explain(browser, text)
        ((labels, _),) = classifier.predict_top([text])
        assert texts_of(browser, ".chosen .name") == labels
        assert ("No label applies" in texts_of(browser, "#note")[0]) == (not labels)
        counts.add(len(labels))
    assert counts == {0, 2}


def test_a_character_model_shows_labels_alone(browser, visit):
    visit(models.load("charcnn"))
    enter(browser, "the final game")
    wait_until(browser, lambda: len(texts_of(browser, "#labels button")) == 4)
    assert "no phrases" in browser.find_element("id", "note").text
    assert not browser.find_element("id", "explanation").is_displayed()


def test_a_late_answer_does_not_replace_a_newer_one(browser, visit):
    asked, may_end = threading.Event(), threading.Event()

    def cut(text):
        if text == "slow":
            asked.set()
            may_end.wait(20)
        return [text]

    port = visit(fastcnn.load(models.folder_of("function"), tokenizer=cut))
    explain(browser, "first")
    enter(browser, "slow")
    assert asked.wait(20)
    enter(browser, " ")
    result = browser.find_element("id", "result")
    wait_until(browser, lambda: not result.is_displayed())
    may_end.set()
    call(port, "/predict", {"text": "queued behind the page's requests"})
    browser.execute_async_script("setTimeout(arguments[0], 200)")
    assert not result.is_displayed()


def test_a_refusal_or_a_stopped_server_replaces_the_old_answer(browser, visit):
    visit(models.load("char"), max_bytes=100)
    explain(browser, "球队")
    enter(browser, "a" * 200)
    wait_until(browser, lambda: "over the limit of 100 bytes" in texts_of(browser, "#error")[0])
    assert not browser.find_element("id", "result").is_displayed()
    visit.stop()
    enter(browser, "b")
    wait_until(browser, lambda: "cannot be reached" in texts_of(browser, "#error")[0])
