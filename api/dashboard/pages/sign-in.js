// What a browser sees until it is signed in.

/** @import { Page } from "../live.js" */
import { signInWithKey } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { redraw } from "../live.js";
import { input } from "../parts.js";

/**
 * @param {unknown} refusal why the last try failed, if it did
 * @returns {Page<void>}
 */
export function signInPage(refusal) {
  /** @param {SubmitEvent} event */
  function onsubmit(event) {
    event.preventDefault();
    const key = new FormData(/** @type {HTMLFormElement} */ (event.target)).get("key");
    signInWithKey(String(key).trim()).catch((error) => {
      refusal = error;
      redraw();
    });
  }

  return {
    load: async () => {},
    title: () => "Sign in",
    view: () =>
      h(
        "form.card.sign-in",
        { onsubmit },
        h("h1", {}, "Sign in"),
        h("p.muted", {}, "Run ", h("code", {}, "slipway dashboard"), ", which opens this page signed in."),
        input("Or give a token", {
          name: "key",
          type: "password",
          placeholder: "boat_…",
          required: true,
          autofocus: true,
        }),
        refusal !== undefined && h("p.alert.bad", { role: "alert" }, sentence(refusal)),
        h("button.primary", {}, "Sign in"),
        h("p.muted", {}, "The token is not kept. This browser gets one of its own, for 12 hours."),
      ),
  };
}
