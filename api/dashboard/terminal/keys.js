// What a key press or a paste sends to the guest, as in xterm.

/** @type {Record<string, string | undefined>} */
const PLAIN = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };
/** @type {Record<string, string | undefined>} */
const CURSOR = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
/** @type {Record<string, string | undefined>} */
const LOW_FUNCTION = { F1: "P", F2: "Q", F3: "R", F4: "S" };
/** @type {Record<string, number | undefined>} */
const NUMBERED = { Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21 };
/** @type {Record<string, string | undefined>} */
const ODD_CONTROLS = { " ": "\0", "/": "\x1f", 6: "\x1e", Backspace: "\b" };

/**
 * Gives nothing for a key that is the browser's: text, which arrives as input, and the keys that paste, scroll or
 * leave the terminal.
 * @param {KeyboardEvent} event
 * @param {boolean} applicationKeys
 */
export function encodeKey(event, applicationKeys) {
  const { key, shiftKey: shift, altKey: alt, ctrlKey: control } = event;
  if (event.metaKey || event.isComposing || event.getModifierState("AltGraph")) return;
  if (shift && ["Tab", "Insert", "PageUp", "PageDown"].includes(key)) return;
  const held = Number(shift) + 2 * Number(alt) + 4 * Number(control);
  const final = CURSOR[key] ?? LOW_FUNCTION[key];
  if (final && held) return `\x1b[1;${held + 1}${final}`;
  if (final) return `\x1b${applicationKeys || LOW_FUNCTION[key] ? "O" : "["}${final}`;
  if (NUMBERED[key]) return `\x1b[${NUMBERED[key]}${held ? `;${held + 1}` : ""}~`;
  let text = PLAIN[key];
  if (control && (shift ? /^[@^_]$/ : /^[@-_a-z]$/).test(key)) text = String.fromCharCode(key.charCodeAt(0) & 0x1f);
  else if (control) text = ODD_CONTROLS[key] ?? text;
  // On a Mac, Option makes characters such as @ and é, which are meant as text.
  else if (alt && /^[ -~]$/.test(key) && !navigator.userAgent.includes("Mac")) text = key;
  return text && (alt ? `\x1b${text}` : text);
}

/**
 * Controls are dropped, so that pasted text cannot end its own brackets and run.
 * @param {string} text
 * @param {boolean} bracketed
 */
export function encodePaste(text, bracketed) {
  const safe = text.replace(/\r?\n/g, "\r").replace(/(?![\r\t])\p{Cc}/gu, "");
  return bracketed ? `\x1b[200~${safe}\x1b[201~` : safe;
}
