// Questions and notices.

/** @import { View } from "./dom.js" */
import { h, region, render } from "./dom.js";
import { sentence } from "./format.js";

/**
 * @typedef {object} Question
 * @property {View} title
 * @property {View} body
 * @property {string} [confirm] the button's word; without it there is only something to read
 * @property {boolean} [danger]
 * @property {(field: (name: string) => string) => Promise<unknown>} [run] the dialog stays, and says why, if it fails
 */

/** @param {Question} question */
export function ask({ title, body, confirm, danger, run }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  let [busy, problem] = [false, ""];

  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    const fields = new FormData(/** @type {HTMLFormElement} */ (event.target));
    [busy, problem] = [true, ""];
    draw();
    try {
      await run?.((name) => String(fields.get(name) ?? "").trim());
      dialog.close();
    } catch (error) {
      [busy, problem] = [false, sentence(error)];
      if (dialog.open) draw();
      else notify(problem, true);
    }
  }

  function draw() {
    const close = { type: "button", autofocus: danger, onclick: () => dialog.close() };
    const submit = { class: danger ? "destroy" : "primary", "aria-disabled": busy };
    render(
      dialog,
      h(
        "form",
        { onsubmit },
        h("h2", { id: "question" }, title),
        body,
        problem && h("p.alert.bad", { role: "alert" }, problem),
        h("footer", {}, h("button", close, confirm ? "Cancel" : "Close"), confirm && h("button", submit, confirm)),
      ),
    );
  }

  dialog.setAttribute("aria-labelledby", "question");
  dialog.onclose = () => dialog.remove();
  draw();
  dialog.showModal();
}

/**
 * Shows a line in the corner. That of a failure stays until it is dismissed.
 * @param {View} text
 */
export function notify(text, failed = false) {
  const notice = region("notices").appendChild(document.createElement("div"));
  const dismiss = () => notice.remove();
  notice.className = failed ? "notice bad" : "notice";
  render(notice, [h("span", {}, text), h("button.quiet", { "aria-label": "Dismiss", onclick: dismiss }, "✕")]);
  if (!failed) setTimeout(dismiss, 6000);
}

/** @param {unknown} error */
export function complain(error) {
  notify(sentence(error), true);
}
