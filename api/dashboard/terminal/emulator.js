// What each control and escape sequence does to the screen: the part of xterm that shells, pagers and editors use.
// Anything else is ignored. It answers a guest only with fixed text and the cursor's place, never with what the guest
// wrote, so no output can type a command.

import { Parser } from "./parser.js";
import { Screen } from "./screen.js";
import { PLAIN, restyle } from "./style.js";

/** DEC's line-drawing set, for the characters from ` to ~. */
const DRAWING = [..."◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·"];
const TAB = 8;

const defaults = () => ({
  cursorShown: true,
  applicationKeys: false,
  bracketedPaste: false,
  /** Rows count from the top margin. */
  origin: false,
  /** Whether each of the two character sets is the line-drawing one, and which is in use. */
  drawing: [false, false],
  set: 0,
});

export class Emulator {
  modes = defaults();
  /** The guest has asked for the history to be cleared, and the view has yet to do it. */
  forgotten = false;
  #parser = new Parser(this);
  /** For the main lines, and for the alternate ones. */
  #saved = [0, 1].map(() => ({ x: 0, y: 0, style: PLAIN, drawing: [false, false], set: 0 }));
  #last = " ";
  #answer;

  /**
   * @param {{rows: number, columns: number}} size
   * @param {(text: string) => void} answer
   */
  constructor(size, answer) {
    this.screen = new Screen(size);
    this.#answer = answer;
  }

  /** @param {Uint8Array} bytes */
  write(bytes) {
    this.#parser.write(bytes);
  }

  /** @param {string} character */
  print(character) {
    const { drawing, set } = this.modes;
    this.#last = (drawing[set] && DRAWING[character.charCodeAt(0) - 0x60]) || character;
    this.screen.print(this.#last);
  }

  /** @param {string} character */
  control(character) {
    const { screen } = this;
    if (character === "\r") screen.moveTo(0, screen.y);
    else if ("\n\v\f".includes(character)) screen.lineFeed();
    else if (character === "\b") screen.moveTo(screen.x - 1, screen.y);
    else if (character === "\t") this.#tab(1);
    else if (character === "\x0e" || character === "\x0f") this.modes.set = Number(character === "\x0e");
  }

  /** @param {string} name */
  escape(name) {
    const { screen } = this;
    if (name === "7") this.#save();
    else if (name === "8") this.#restore();
    else if (name === "M") screen.reverseLineFeed();
    else if (name === "D" || name === "E") {
      screen.lineFeed();
      if (name === "E") screen.moveTo(0, screen.y);
    } else if (name === "c") {
      this.screen = Object.assign(new Screen(screen), { departed: screen.departed });
      this.modes = defaults();
    } else if (/^[()].$/.test(name))
      this.modes.drawing = this.modes.drawing.with(Number(name[0] === ")"), name[1] === "0");
  }

  /**
   * @param {string} name
   * @param {number[][]} parameters
   */
  command(name, parameters) {
    const { screen } = this;
    const { x, y } = screen;
    const [first, second = 0] = parameters.map(([value]) => value);
    const count = first || 1;
    switch (name) {
      case "m":
        screen.style = restyle(screen.style, parameters);
        return;
      case "A":
        return screen.moveDown(-count);
      case "B":
      case "e":
        return screen.moveDown(count);
      case "C":
      case "a":
        return screen.moveTo(x + count, y);
      case "D":
        return screen.moveTo(x - count, y);
      case "E":
      case "F":
        screen.moveTo(0, y);
        return screen.moveDown(name === "E" ? count : -count);
      case "G":
      case "`":
        return screen.moveTo(count - 1, y);
      case "H":
      case "f":
        return this.#place(second - 1, count - 1);
      case "d":
        return this.#place(x, count - 1);
      case "I":
      case "Z":
        return this.#tab(name === "I" ? count : -count);
      case "J":
      case "?J":
        return this.#eraseScreen(first);
      case "K":
      case "?K":
        return screen.eraseCells(first === 0 ? x : 0, first === 1 ? x + 1 : screen.columns);
      case "X":
        return screen.eraseCells(x, x + count);
      case "@":
      case "P":
        return screen.shift(name === "@" ? count : -count);
      case "L":
      case "M":
        screen.scroll(y, name === "M" ? count : -count);
        return screen.moveTo(0, y);
      case "S":
        return screen.scrollUp(count);
      case "T":
        return void screen.scroll(screen.top, -count);
      case "b":
        for (let left = Math.min(count, screen.columns); left > 0; left--) screen.print(this.#last);
        return;
      case "r":
        return this.#setMargins(count - 1, Math.min(second || screen.rows, screen.rows) - 1);
      case "s":
        return this.#save();
      case "u":
        return this.#restore();
      case "h":
      case "l":
        if (first === 4) screen.inserts = name === "h";
        return;
      case "?h":
      case "?l":
        for (const [mode] of parameters) this.#setMode(mode, name === "?h");
        return;
      case "!p":
        this.modes = defaults();
        return void Object.assign(screen, {
          style: PLAIN,
          inserts: false,
          wraps: true,
          top: 0,
          bottom: screen.rows - 1,
        });
      case "c":
        return this.#answer("\x1b[?1;2c");
      case "n":
        if (first === 5) this.#answer("\x1b[0n");
        if (first === 6) this.#answer(`\x1b[${y + 1 - (this.modes.origin ? screen.top : 0)};${x + 1}R`);
        return;
    }
  }

  /**
   * @param {number} mode
   * @param {boolean} on
   */
  #setMode(mode, on) {
    if (mode === 1) this.modes.applicationKeys = on;
    else if (mode === 7) this.screen.wraps = on;
    else if (mode === 25) this.modes.cursorShown = on;
    else if (mode === 2004) this.modes.bracketedPaste = on;
    else if (mode === 6) {
      this.modes.origin = on;
      this.#place(0, 0);
    } else if ([47, 1047, 1048, 1049].includes(mode)) {
      if (on && mode >= 1048) this.#save();
      if (mode !== 1048) this.screen.useAlternate(on);
      if (!on && mode >= 1048) this.#restore();
    }
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  #place(x, y) {
    const { screen } = this;
    screen.moveTo(x, this.modes.origin ? Math.min(screen.top + y, screen.bottom) : y);
  }

  /** @param {number} count stops forward, or back */
  #tab(count) {
    const { screen } = this;
    screen.moveTo(((count > 0 ? Math.floor : Math.ceil)(screen.x / TAB) + count) * TAB, screen.y);
  }

  /**
   * @param {number} top
   * @param {number} bottom
   */
  #setMargins(top, bottom) {
    if (top >= bottom) return;
    Object.assign(this.screen, { top, bottom });
    this.#place(0, 0);
  }

  /** @param {number} part 0 is from the cursor, 1 up to it, 2 all, and 3 the history */
  #eraseScreen(part) {
    const { screen } = this;
    if (part === 3) [screen.departed, this.forgotten] = [[], true];
    else if (part === 2) screen.eraseRows(0, screen.rows);
    else if (part < 2) {
      screen.eraseRows(part ? 0 : screen.y + 1, part ? screen.y : screen.rows);
      screen.eraseCells(part ? 0 : screen.x, part ? screen.x + 1 : screen.columns);
    }
  }

  #save() {
    const { x, y, style, hidden } = this.screen;
    this.#saved[hidden ? 1 : 0] = { x, y, style, drawing: this.modes.drawing, set: this.modes.set };
  }

  #restore() {
    const { x, y, style, drawing, set } = this.#saved[this.screen.hidden ? 1 : 0];
    this.screen.moveTo(x, y);
    this.screen.style = style;
    Object.assign(this.modes, { drawing, set });
  }
}
