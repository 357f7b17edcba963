// Splits a terminal's output into characters, controls and escape sequences, as ECMA-48 lays them out. The output is a
// guest's, so what is kept of a sequence is bounded, and strings (titles, links, the clipboard) are thrown away.

/**
 * @typedef {object} Handler
 * @property {(character: string) => void} print
 * @property {(character: string) => void} control
 * @property {(name: string) => void} escape
 * @property {(name: string, parameters: number[][]) => void} command its name is like `H`, `?h` or `!p`; each
 *   parameter is a list, of the parts between its colons
 */

const MAX_SEQUENCE = 256;
const MAX_PARAMETER = 65_535;

export class Parser {
  /** @type {"text" | "escape" | "command" | "string"} */
  #state = "text";
  #sequence = "";
  #decoder = new TextDecoder();
  #handler;

  /** @param {Handler} handler */
  constructor(handler) {
    this.#handler = handler;
  }

  /** @param {Uint8Array} bytes which may end anywhere, even within a character */
  write(bytes) {
    for (const character of this.#decoder.decode(bytes, { stream: true })) this.#take(character);
  }

  /** @param {string} character */
  #take(character) {
    if (character === "\x1b") {
      this.#state = "escape";
      this.#sequence = "";
    } else if (character === "\x18" || character === "\x1a") this.#state = "text";
    else if (this.#state === "string") {
      if (character === "\x07") this.#state = "text";
    } else if (character < " " || (character >= "\x7f" && character < "\xa0")) this.#handler.control(character);
    else if (this.#state === "text") this.#handler.print(character);
    else if (character < (this.#state === "escape" ? "0" : "@")) {
      if (this.#sequence.length < MAX_SEQUENCE) this.#sequence += character;
    } else if (this.#state === "escape") this.#endEscape(this.#sequence + character);
    else this.#endCommand(character);
  }

  /** @param {string} name */
  #endEscape(name) {
    if (name === "[") this.#state = "command";
    else if (["]", "P", "X", "^", "_"].includes(name)) this.#state = "string";
    else {
      this.#state = "text";
      this.#handler.escape(name);
    }
  }

  /** @param {string} final */
  #endCommand(final) {
    this.#state = "text";
    const parts = /^([<-?]?)([\d;:]*)([ -/]*)$/.exec(this.#sequence);
    if (!parts || this.#sequence.length === MAX_SEQUENCE) return;
    /** @param {string} digits */
    const number = (digits) => Math.min(Number(digits), MAX_PARAMETER);
    const parameters = parts[2].split(";").map((parameter) => parameter.split(":").map(number));
    this.#handler.command(parts[1] + parts[3] + final, parameters);
  }
}
