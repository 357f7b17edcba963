"""The pages of real sandboxes, as an account of their own, since other tests use the home at the same time."""

import json
import re
import uuid

import pytest
from playwright.sync_api import expect

SIZE = ["--cpus", "1", "--memory", "1G"]
MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"
NAME = f"{MARKUP}/../?#%\u202egnp.exe"
SHOWN = NAME.replace("\u202e", r"\u{202e}")


@pytest.fixture(scope="module")
def user(slipway):
    login = f"dashboard-{uuid.uuid4().hex[:8]}"
    slipway("account", "create", login)
    token = slipway("token", "create", "--account", login)
    yield lambda *arguments: slipway(*arguments, SLIPWAY_TOKEN=token)
    slipway("account", "rm", login, "--yes")


@pytest.fixture
def signed_in(page, user):
    page.goto(user("dashboard", "--no-browser"))
    expect(page.get_by_role("heading", level=1)).to_have_text("Sandboxes")
    yield
    assert page.locator("main img, main script, dialog img").count() == 0


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def confirm(page, name):
    button(page.get_by_role("dialog"), name).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def expect_state(page, name, state):
    expect(page.get_by_role("heading", level=1)).to_have_text(name + state)


def test_a_sandbox_with_hostile_names_from_its_creation_to_its_deletion(page, user, signed_in):
    box = user("new", "--image", "minimal", *SIZE, "--name", NAME, "--label", f"note={MARKUP}")
    row = page.get_by_role("row").filter(has_text=box)
    expect(row).to_contain_text(f"{SHOWN}{box}note={MARKUP}ready")
    expect(page.get_by_role("button", name="Running 1")).to_be_visible()

    def snapshot(script):
        user("exec", box, "--", "bash", "-c", script, "bash", f"{MARKUP}\n?#%.html")
        taken = user("snapshot", "take", box)
        [found] = [one for one in json.loads(user("snapshot", "ls", box, "--json")) if one["id"] == taken]
        return page.get_by_role("listitem", name=f"Snapshot {found['generation']}", exact=True)

    first = snapshot(r'printf "one\n<script>alert(1)</script>\n" >"$1"; printf "\0" >gone')
    second = snapshot(r'sed -i s/one/two/ "$1"; rm gone; : >new')
    file = f"{MARKUP}\\u{{a}}?#%.html"

    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect_state(page, SHOWN, "ready")
    expect(page).to_have_title(f"{SHOWN} · slipway")
    expect(page.get_by_role("progressbar", name="Hydration")).to_be_visible()
    phases = [phase["name"] for phase in json.loads(user("info", box, "--json"))["lastStart"]["phases"]]
    expect(page.get_by_role("region", name="Last start").get_by_role("listitem")).to_contain_text(phases)

    first.get_by_role("link", name="Browse").click()
    for step in ["home/", "user/", file]:
        page.get_by_role("list").get_by_role("link", name=step).click()
    contents = page.get_by_role("region", name="Contents")
    expect(contents.locator("pre")).to_have_text("one\n<script>alert(1)</script>\n")
    with page.expect_download() as download:
        button(page, "Download").click()
    assert download.value.path().read_text() == "one\n<script>alert(1)</script>\n"
    page.get_by_role("link", name="gone").click()
    expect(contents).to_contain_text("This is not text")

    page.get_by_role("link", name=box).click()
    for one in (second, first):
        one.get_by_role("checkbox").check()
    page.get_by_role("link", name="Compare").click()
    page.get_by_role("link", name="added /home/user/new").click()
    expect(contents).to_contain_text("This file is empty.")
    expect(page.get_by_role("link", name="removed /home/user/gone")).to_be_visible()
    page.get_by_role("link", name=f"changed /home/user/{file}").click()
    expect(contents.locator(".lines > div")).to_have_text(["1−one", "1+two", "22 <script>alert(1)</script>"])

    page.get_by_role("link", name=box).click()
    button(first, "Roll back").click()
    confirm(page, "Roll back")
    expect_state(page, SHOWN, "ready")
    assert "gone" in user("exec", box, "--", "ls")
    button(second, "Fork").click()
    page.get_by_role("dialog").get_by_label("Name").fill(NAME)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(box)
    page.get_by_role("dialog").get_by_label("Name").fill("copy")
    confirm(page, "Fork")
    expect_state(page, "copy", "ready")
    assert "new" in user("exec", "copy", "--", "ls")

    actions = page.locator(".heading")
    for action, state in [("Pause", "paused"), ("Resume", "ready"), ("Stop", "stopped")]:
        button(actions, action).click()
        expect_state(page, "copy", state)
    expect(button(actions, "Resume")).to_be_focused()
    button(page, "Save as…").click()
    page.keyboard.type("golden\n")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_role("link", name="Named snapshots").click()
    button(page.get_by_role("row").filter(has_text="golden"), "New sandbox").click()
    page.get_by_role("dialog").get_by_label("Name").fill("third")
    confirm(page, "Create")
    expect_state(page, "third", "ready")
    button(actions, "Delete").click()
    confirm(page, "Delete")

    button(row, "Delete").click()
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text(f"Delete {SHOWN}?")
    confirm(page, "Delete")
    expect(page.locator("tbody tr")).to_have_text([re.compile("^copy.*stopped")])
    page.get_by_role("link", name="Usage").click()
    expect(row).to_contain_text(SHOWN)
    page.get_by_role("link", name="Named snapshots").click()
    button(page, "Remove").click()
    confirm(page, "Remove")
    expect(page.get_by_text("No named snapshots yet")).to_be_visible()


def test_the_terminal_runs_a_shell_less_top_and_nano(page, user, signed_in):
    box = user("new", *SIZE, "--name", "terminal")
    page.get_by_role("link", name="terminal").click()
    expect_state(page, "terminal", "ready")
    page.keyboard.press("t")
    rows, keys = page.locator(".terminal .screen > div"), page.keyboard

    def shows(pattern):
        row = rows.filter(has_text=re.compile(pattern))
        expect(row.first).to_be_attached()
        return row.first

    def enter(line):
        expect(rows.filter(has=page.locator(".cursor"))).to_have_text(re.compile(r"[$#]\s+$"))
        keys.insert_text(line)
        keys.press("Enter")

    def expect_size():
        enter("clear; printf '%*s%s\\n' $(($(tput cols) - 1)) '<' '>'; echo rows $(tput lines)")
        shows(f"^rows {rows.count()}$")
        expect(rows.nth(0)).to_have_text(re.compile(r"^\s+<>$"))

    expect_size()
    before = rows.count()
    page.locator(".terminal").evaluate("terminal => { terminal.style.height = '400px' }")
    expect(rows).not_to_have_count(before)
    expect_size()
    enter(r"printf '\e[31m<b>%s\e[m\n' red; seq 500 >numbers")
    expect(shows("^<b>red$").locator("span")).to_have_css("color", "rgb(242, 121, 131)")

    enter("less numbers")
    shows("^numbers")
    keys.press("ArrowDown")
    expect(rows.first).to_have_text("2")
    keys.press("ArrowUp")
    expect(rows.first).to_have_text("1")
    keys.press("G")
    expect(rows.last).to_contain_text("(END)")
    keys.press("q")
    shows("^<b>red$")

    enter("nano note; echo edited $?")
    expect(rows.last).to_contain_text("^X Exit")
    keys.insert_text("hé 漢")
    keys.press("Home")
    keys.press("Delete")
    keys.type("H")
    shows("^Hé 漢")
    keys.press("Control+s")
    shows("Wrote 1 line")
    keys.press("Control+x")
    shows("^edited 0")
    assert user("exec", box, "--", "cat", "note") == "Hé 漢"

    enter("top -d 100; echo left top")
    expect(rows.first).to_contain_text("load average")
    shows(r"^\s+PID USER.*COMMAND")
    keys.press("q")
    shows("^left top")

    keys.press("Shift+Tab")
    keys.type("gs")
    page.get_by_role("link", name="terminal").click()
    shows("^left top")
    keys.press("t")
    enter("exit 3")
    expect(page.get_by_text("The shell exited with 3.")).to_be_visible()

    button(page, "As root").click()
    enter("echo I am $USER $$")
    pid = shows(r"I am root \d+").text_content().split()[-1]
    button(page, "Sign out").click()
    user("exec", box, "--timeout", "3m", "--", "sh", "-c", f"while [ -e /proc/{pid} ]; do sleep 0.2; done")
