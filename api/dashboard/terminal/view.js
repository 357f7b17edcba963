// Draws an emulator's screen as rows of text, once a frame, and takes its keys. Selecting, copying and scrolling are
// the browser's own.

/** @import { Line } from "./screen.js" */
/** @import { Style } from "./style.js" */
import { Emulator } from "./emulator.js";
import { encodeKey, encodePaste } from "./keys.js";
import { MAX_HISTORY } from "./screen.js";
import { PLAIN } from "./style.js";

const FLAGS = /** @type {const} */ (["bold", "dim", "italic", "underline", "hidden", "struck"]);
/** The width of a cell is measured on this many. */
const RULER = 100;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 */
function make(tag, className = "") {
  return Object.assign(document.createElement(tag), className && { className });
}

/**
 * @param {string} text
 * @param {Style} style
 * @param {string[]} classes
 */
function run(text, style, classes) {
  if (style === PLAIN && !classes.length) return new Text(text);
  const span = make("span", [...classes, ...FLAGS.filter((flag) => style[flag])].join(" "));
  const { color, background, inverse } = style;
  span.style.color = (inverse ? (background ?? "var(--terminal)") : color) ?? "";
  span.style.backgroundColor = (inverse ? (color ?? "var(--terminal-text)") : background) ?? "";
  span.textContent = text;
  return span;
}

/**
 * @param {Line} line
 * @param {number} cursor its column, or -1
 */
function runs({ cells }, cursor) {
  const end = Math.max(cells.findLastIndex(({ text, style }) => text !== " " || style !== PLAIN) + 1, cursor + 1);
  /** @param {number} x */
  const isSimple = (x) => x !== cursor && cells[x].text.length === 1 && cells[x].text < "\x7f";
  const nodes = [];
  for (let x = 0; x < end; ) {
    const { style } = cells[x];
    const classes = x === cursor ? ["cursor"] : [];
    let { text } = cells[x];
    if (isSimple(x++)) while (x < end && isSimple(x) && cells[x].style === style) text += cells[x++].text;
    // Its glyph may come from another font, so it is held to the grid.
    else if (text) classes.push(cells[x]?.text === "" ? "double" : "single");
    if (text) nodes.push(run(text, style, classes));
  }
  return nodes.length ? nodes : [make("br")];
}

export class TerminalView {
  element = make("div", "terminal");
  #scroller = this.element.appendChild(make("div", "scroller"));
  #history = this.#scroller.appendChild(make("div", "history"));
  #rows = this.#scroller.appendChild(make("div", "screen"));
  #ruler = this.element.appendChild(make("span", "ruler"));
  #input = this.element.appendChild(make("textarea"));
  /** @type {WeakMap<Line, {row: HTMLElement, cursor: number}>} */
  #drawn = new WeakMap();
  #frame = 0;
  #following = true;
  #emulator;
  #send;

  /**
   * @param {(text: string) => void} send
   * @param {() => void} resized
   */
  constructor(send, resized) {
    this.#send = send;
    this.#emulator = new Emulator({ rows: 24, columns: 80 }, send);
    this.#ruler.textContent = "0".repeat(RULER);
    this.#ruler.ariaHidden = "true";
    Object.assign(this.#scroller, { role: "log", ariaLabel: "Terminal output", ariaLive: "off", tabIndex: -1 });
    Object.assign(this.#input, { ariaLabel: "Terminal input", autocapitalize: "off", spellcheck: false });
    this.#listen();
    new ResizeObserver(() => this.fit() && resized()).observe(this.#scroller);
  }

  get size() {
    const { rows, columns } = this.#emulator.screen;
    return { rows, columns };
  }

  /** Gives the screen as many cells as there is room for, and says whether that changed it. */
  fit() {
    const { width, height } = this.#ruler.getBoundingClientRect();
    if (!width) return false;
    const rows = Math.max(Math.floor(this.#scroller.clientHeight / height), 2);
    const columns = Math.max(Math.floor((this.#scroller.clientWidth * RULER) / width), 2);
    const changed = rows !== this.size.rows || columns !== this.size.columns;
    if (changed) this.#emulator.screen.resize({ rows, columns });
    this.#following = true;
    this.#drawSoon();
    return changed;
  }

  focus() {
    this.#input.focus();
  }

  /** @param {Uint8Array} bytes */
  write(bytes) {
    this.#emulator.write(bytes);
    this.#drawSoon();
  }

  /** @param {string} text */
  #type(text) {
    this.#send(text);
    this.#following = true;
    this.#drawSoon();
  }

  #listen() {
    const [input, scroller] = [this.#input, this.#scroller];
    const takeText = () => {
      if (input.value) this.#type(input.value.replaceAll("\n", "\r"));
      input.value = "";
    };
    input.addEventListener("input", (event) => Reflect.get(event, "isComposing") || takeText());
    input.addEventListener("compositionend", takeText);
    this.element.addEventListener("keydown", (event) => {
      event.stopPropagation();
      const copies = (event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "c";
      if (event.target !== input && (copies || ["Control", "Meta", "Shift"].includes(event.key))) return;
      input.focus({ preventScroll: true });
      const text = encodeKey(event, this.#emulator.modes.applicationKeys);
      if (text) this.#type(text);
      else if (event.key.startsWith("Page"))
        scroller.scrollBy(0, scroller.clientHeight * (event.key === "PageUp" ? -1 : 1));
      else return;
      event.preventDefault();
    });
    this.element.addEventListener("paste", (event) => {
      event.preventDefault();
      this.#type(encodePaste(event.clipboardData?.getData("text/plain") ?? "", this.#emulator.modes.bracketedPaste));
    });
    this.element.addEventListener("click", () => getSelection()?.isCollapsed && input.focus({ preventScroll: true }));
    scroller.addEventListener("scroll", () => {
      this.#following = scroller.scrollTop + scroller.clientHeight >= scroller.scrollHeight - 2;
    });
  }

  #drawSoon() {
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  /**
   * @param {Line} line
   * @param {number} cursor
   */
  #row(line, cursor) {
    const { row, cursor: before } = this.#drawn.get(line) ?? { row: make("div"), cursor: -1 };
    if (line.dirty || cursor !== before) row.replaceChildren(...runs(line, cursor));
    line.dirty = false;
    this.#drawn.set(line, { row, cursor });
    return row;
  }

  #draw() {
    const { screen, modes, forgotten } = this.#emulator;
    [this.#frame, this.#emulator.forgotten] = [0, false];
    if (forgotten) this.#history.replaceChildren();
    const departed = screen.departed.splice(0).slice(-MAX_HISTORY);
    this.#history.append(...departed.map((line) => this.#row(line, -1)));
    for (let over = this.#history.childElementCount - MAX_HISTORY; over > 0; over--) this.#history.firstChild?.remove();
    this.#history.hidden = Boolean(screen.hidden);
    const rows = screen.lines.map((line, y) => this.#row(line, modes.cursorShown && y === screen.y ? screen.x : -1));
    // Rows that are where they were are left alone, which keeps a selection.
    const { children } = this.#rows;
    if (rows.length !== children.length || rows.some((row, y) => row !== children[y]))
      this.#rows.replaceChildren(...rows);
    if (this.#following) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}
