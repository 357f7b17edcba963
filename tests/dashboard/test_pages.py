"""What needs no guest. These run against a daemon with no hypervisor."""

import json
import re
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect


def link(slipway, **variables):
    return slipway("dashboard", "--no-browser", **variables)


def heading(page):
    return page.get_by_role("heading", level=1)


def token_of(page):
    return page.evaluate("localStorage['slipway.token']")


def call(page, method, route, token, **more):
    url = f"http://{urlsplit(page.url).netloc}/api/v1{route}"
    return page.request.fetch(url, method=method, headers={"Authorization": f"Bearer {token}"}, **more)


def test_the_command_signs_a_browser_in_once_and_leaves_no_secret_about(page, slipway, tmp_path):
    program, noted = tmp_path / "browser", tmp_path / "arguments"
    program.write_text(f'#!/bin/sh\necho "$@" >{noted}.new && mv {noted}.new {noted}\n')
    program.chmod(0o755)
    url = slipway("dashboard", BROWSER=str(program), XDG_RUNTIME_DIR=str(tmp_path))
    deadline = time.monotonic() + 120
    while not noted.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    [file] = tmp_path.glob("*.html")
    assert noted.read_text() == f"{file}\n" and file.stat().st_mode & 0o777 == 0o600

    urls, ticket = [], url.split("=")[1]
    page.on("request", lambda request: urls.append(request.url))
    page.goto(file.as_uri(), wait_until="commit")
    expect(heading(page)).to_have_text("Sandboxes")
    token, key = token_of(page), json.loads(slipway("connect", "--json"))["BOAT_API_KEY"]
    assert page.url.endswith("/dashboard/#/sandboxes") and not page.context.cookies()
    assert token != key and not any(token in url for url in urls)
    assert call(page, "GET", "/me", ticket).status == 401
    assert call(page, "POST", "/dashboard/tickets", token).status == 403
    endless = {"preset": "admin", "ttl": "never"}
    assert call(page, "POST", "/api-keys/scoped", token, data=endless).status == 403

    page.get_by_role("button", name="Sign out").click()
    expect(heading(page)).to_have_text("Sign in")
    assert call(page, "GET", "/me", token).status == 401
    page.goto(url)
    expect(page.get_by_role("alert")).to_have_text("This link has been used, or has expired.")


def test_a_ticket_is_not_a_token_and_a_browser_has_only_the_rights_and_the_life_of_its_key(page, slipway):
    key = slipway("token", "create", "--name", "reader", "--preset", "read-only")
    url = link(slipway, SLIPWAY_TOKEN=key)
    page.goto(url.split("/dashboard")[0])
    assert call(page, "GET", "/me", url.split("=")[1]).status == 401
    assert call(page, "POST", "/dashboard/sign-in", "", data={"ticket": "x" * 2000}).status == 413
    for given, outcome in [("boat_wrong", "This token is not known."), (key, "No sandboxes yet")]:
        page.get_by_label("Or give a token").fill(given)
        page.keyboard.press("Enter")
        expect(page.get_by_text(outcome)).to_be_visible()
    assert key not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")

    page.keyboard.press("c")
    page.get_by_role("button", name="Create").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("sandbox.create")
    [made] = [known for known in json.loads(slipway("token", "ls", "--json")) if known["name"] == "reader"]
    slipway("token", "rotate", made["id"])
    page.reload()
    expect(heading(page)).to_have_text("Sign in")


def test_the_policy_forbids_markup_from_text_and_framing(page, slipway):
    policy = page.goto(link(slipway)).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    with page.context.browser.new_context() as unwatched:
        other = unwatched.new_page()
        other.goto(page.url.split("#")[0])
        with pytest.raises(Exception, match="TrustedHTML"):
            other.evaluate("document.body.innerHTML = '<b>bold</b>'")


def test_every_page_is_reached_by_keys(page, slipway):
    page.goto(link(slipway))
    expect(heading(page)).to_have_text("Sandboxes")
    for key, title, content in [
        ("n", "Named snapshots", "No named snapshots yet"),
        ("u", "Usage", "Nothing ran in this month"),
        ("h", "Hosts", "serves this page"),
        ("s", "Sandboxes", "No sandboxes yet"),
    ]:
        page.keyboard.type(f"g{key}")
        expect(page.get_by_text(content)).to_be_visible()
        expect(page).to_have_title(f"{title} · slipway")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog", name="Shortcuts")).to_be_visible()
    page.keyboard.press("Escape")
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.goto(page.url + "/%3Cb%3E%25")
    expect(page.get_by_role("alert")).to_have_text('There is no sandbox "<b>%".')


def test_an_organization_is_chosen_for_one_tab(page, slipway):
    slipway("org", "create", "acme")
    slipway("org", "wallet", "acme", "--balance", "12")
    page.goto(link(slipway))
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_text("Unlimited")).to_be_visible()
    page.get_by_label("Acting for").select_option(label="acme")
    expect(page.get_by_text("$12.00")).to_be_visible()


E = "\x1b"
# Output, and then the rows of a screen of 8 by 3 with the cursor's column and row.
SCREENS = [
    ("12345678", "12345678||", 7, 0),
    ("123456789", "12345678|9|", 1, 1),
    ("12345678\r\nx", "12345678|x|", 1, 1),
    (f"{E}[?7l123456789", "12345679||", 7, 0),
    ("a\r\nb\r\nc\r\nd", "b|c|d", 1, 2),
    (f"a\r\nb\r\nc{E}[1;2r{E}[2H\nx", "b|x|c", 1, 1),
    (f"a\r\nb\r\nc{E}[H{E}M", "|a|b", 0, 0),
    (f"a\r\nb\r\nc{E}[2H{E}[L", "a||b", 0, 1),
    (f"a\r\nb\r\nc{E}[2H{E}[M", "a|c|", 0, 1),
    (f"a\r\nb\r\nc{E}[2;1H{E}[J", "a||", 0, 1),
    (f"abcdef{E}[3G{E}[2P", "abef||", 2, 0),
    (f"abcdef{E}[3G{E}[3@", "ab   cde||", 2, 0),
    (f"abcdef{E}[3G{E}[2X", "ab  ef||", 2, 0),
    (f"abcdef{E}[3G{E}[1K", "   def||", 2, 0),
    (f"ac\b{E}[4hb", "abc||", 2, 0),
    (f"-{E}[3b\tx", "----   x||", 7, 0),
    (f"main{E}[?1049h{E}[3Hother{E}[?1049l", "main||", 4, 0),
    (f"{E}(0lqk{E}(Bq", "┌─┐q||", 4, 0),
    ("1234567漢e\u0301", "1234567|漢e\u0301|", 3, 1),
    (f"漢字{E}[2Gx", " x字||", 2, 0),
    (f"{E}]0;title\x07a{E}]52;c;eA=={E}\\b{E}Pq{E}\\c\u202e", "abc||", 3, 0),
    (f"{E}[999999999999;999999999999H{E}[99999999L{E}[99999999@{E}[{'1;' * 9999}mx", "||x", 1, 2),
]

EMULATE = """async ([outputs, whole]) => {
  const { Emulator } = await import("./terminal/emulator.js");
  return outputs.map((output) => {
    let answers = "";
    const emulator = new Emulator({ rows: 3, columns: 8 }, (text) => (answers += text));
    const bytes = new TextEncoder().encode(output);
    for (const piece of whole ? [bytes] : Array.from(bytes, (byte) => Uint8Array.of(byte))) emulator.write(piece);
    const { lines, x, y } = emulator.screen;
    const rows = lines.map(({ cells }) => cells.map(({ text }) => text).join("").trimEnd());
    return { screen: [output, rows.join("|"), x, y], answers, styles: lines[0].cells.map(({ style }) => style) };
  });
}"""

# Throws unless random sequences and resizes leave the grid whole and the cursor on it.
FUZZ = """async () => {
  const { Emulator } = await import("./terminal/emulator.js");
  let seed = 1;
  const below = (count) => (seed = (seed * 48271) % 2147483647) % count;
  const pick = (all) => all[below(all.length)];
  const number = () => pick(["", 0, 1, 2, 3, 4, 6, 7, 38, 47, 1049, 99999]);
  const emulator = new Emulator({ rows: 4, columns: 5 }, () => {});
  for (let round = 0; round < 30000; round++) {
    const command = `\\x1b[${pick(["", "", "?"])}${number()};${number()}${String.fromCharCode(64 + below(63))}`;
    const piece = pick([command, command, `\\x1b${pick("78DEM")}`, pick([..."a漢\\u0301\\n\\r\\b\\t"])]);
    emulator.write(new TextEncoder().encode(piece));
    if (!below(50)) emulator.screen.resize({ rows: 2 + below(5), columns: 2 + below(7) });
    const { lines, rows, columns, x, y } = emulator.screen;
    const whole = lines.length === rows && lines.every(({ cells }) => cells.length === columns);
    if (!whole || !lines[y]?.cells[x]) throw new Error(`round ${round}: ${JSON.stringify(piece)}`);
  }
}"""


def test_the_terminal_draws_as_xterm_does_and_repeats_nothing_to_a_guest(page, slipway):
    page.goto(link(slipway))
    expect(heading(page)).to_have_text("Sandboxes")
    for whole in (True, False):
        results = page.evaluate(EMULATE, [[case[0] for case in SCREENS], whole])
        assert [tuple(result["screen"]) for result in results] == SCREENS
    questions = f"ab{E}]0;rm\x07{E}[21t{E}]52;c;?\x07{E}P$qrm{E}\\\x05{E}[6n"
    colours = f"{E}[1;31ma{E}[0;38;5;196;4mb{E}[0;48:2::1:2:3mc{E}[mx"
    asked, coloured = page.evaluate(EMULATE, [[questions, colours], True])
    assert asked["answers"] == f"{E}[1;3R"
    assert coloured["styles"][:4] == [
        {"bold": True, "color": "var(--ansi-1)"},
        {"underline": True, "color": "rgb(255 0 0)"},
        {"background": "rgb(1 2 3)"},
        {},
    ]
    paste = "text => import('./terminal/keys.js').then(keys => keys.encodePaste(text, true))"
    assert page.evaluate(paste, f"a{E}[201~\nb") == f"{E}[200~a[201~\rb{E}[201~"
    page.evaluate(FUZZ)


def test_lines_are_compared(page, slipway):
    page.goto(link(slipway))
    expect(heading(page)).to_have_text("Sandboxes")

    def compare(old, new):
        lines = page.evaluate("texts => import('./diff.js').then(({diff}) => diff(...texts))", [old, new])
        signs = {"same": "", "added": "+", "removed": "-", "gap": "~"}
        return " ".join(signs[line["change"]] + line["text"].strip() for line in lines)

    def lines(letters):
        return re.sub("(.)", r"\1\n", letters)

    assert compare(lines("abcdefghij"), lines("abcdeXgYhij")) == "~ c d e -f +X g +Y h i j"
    assert compare("", "a\n") == "+a" and compare("a\n", "a") == "-a +a" and compare("a\n", "a\n") == ""
    assert compare(lines("a" * 3000), lines("b" * 3000)) == " ".join(["-a"] * 3000 + ["+b"] * 3000)
