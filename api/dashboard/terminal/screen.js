// A grid of cells and its cursor. No count, however large, costs more than the grid's size.

/** @import { Style } from "./style.js" */
import { PLAIN } from "./style.js";

/** @typedef {{text: string, style: Style}} Cell its text is empty in the right half of a wide character */
/** @typedef {{cells: Cell[], dirty: boolean}} Line */

export const MAX_HISTORY = 2000;
/** In UTF-16 units: a character with its accents. */
const MAX_CELL = 8;

const ACCENT = /[\p{Mn}\p{Me}]/u;
const UNSEEN = /(?!\xad)\p{Cf}/u;
const WIDE =
  /[\u1100-\u115f\u2e80-\u303e\u3041-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff01-\uff60\uffe0-\uffe6\u{20000}-\u{3fffd}]|(?!\p{Regional_Indicator})\p{Emoji_Presentation}/u;

/** @type {(value: number, least: number, most: number) => number} */
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

export class Screen {
  x = 0;
  y = 0;
  /** The last column has been written, and the next character goes on a new line. */
  full = false;
  style = PLAIN;
  wraps = true;
  inserts = false;
  /** @type {Line[]} */
  lines = [];
  /** @type {Line[]} those that have scrolled off the top, until the view takes them */
  departed = [];
  /** @type {Line[] | undefined} the main lines, while the alternate ones are shown */
  hidden;
  rows = 0;
  columns = 0;
  /** The first and last rows that scroll. */
  top = 0;
  bottom = 0;

  /** @param {{rows: number, columns: number}} size */
  constructor(size) {
    this.resize(size);
  }

  /**
   * Erased cells take the background that is in force.
   * @param {number} count
   * @returns {Cell[]}
   */
  #blanks(count, { background } = this.style) {
    return Array(count).fill({ text: " ", style: background ? { background } : PLAIN });
  }

  /**
   * @param {number} count
   * @returns {Line[]}
   */
  #blankLines(count, style = this.style) {
    return Array.from({ length: count }, () => ({ cells: this.#blanks(this.columns, style), dirty: true }));
  }

  /** @param {Line[]} lines */
  #depart(lines) {
    this.departed.push(...lines);
    if (this.departed.length > 2 * MAX_HISTORY) this.departed.splice(0, MAX_HISTORY);
  }

  /**
   * Lines are cut or padded, and not wrapped again.
   * @param {{rows: number, columns: number}} size
   */
  resize({ rows, columns }) {
    [this.rows, this.columns, this.top, this.bottom] = [rows, columns, 0, rows - 1];
    const over = this.lines.splice(0, Math.max(this.y + 1 - rows, 0));
    if (this.hidden) {
      const used = this.hidden.findLastIndex((line) => line.cells.some((cell) => cell.text !== " ")) + 1;
      this.#depart(this.hidden.splice(0, Math.max(used + 1 - rows, 0)));
    } else this.#depart(over);
    for (const lines of [this.lines, this.hidden ?? []]) {
      lines.splice(rows, Infinity, ...this.#blankLines(Math.max(rows - lines.length, 0), PLAIN));
      for (const line of lines) {
        line.cells.splice(columns, Infinity, ...this.#blanks(Math.max(columns - line.cells.length, 0), PLAIN));
        line.dirty = true;
      }
    }
    this.moveTo(this.x, this.y);
  }

  /** @param {boolean} on */
  useAlternate(on) {
    if (on === Boolean(this.hidden)) return;
    [this.lines, this.hidden] = this.hidden ? [this.hidden, undefined] : [this.#blankLines(this.rows), this.lines];
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  moveTo(x, y) {
    this.x = clamp(x, 0, this.columns - 1);
    this.y = clamp(y, 0, this.rows - 1);
    this.full = false;
  }

  /** @param {number} count rows down, or up, stopping at a margin that is in the way */
  moveDown(count) {
    const [least, most] = [this.y >= this.top ? this.top : 0, this.y <= this.bottom ? this.bottom : this.rows - 1];
    this.moveTo(this.x, clamp(this.y + count, least, most));
  }

  /**
   * Gives a line's cells to be changed from each of these columns on, with no wide character cut in two there.
   * @param {number} y
   * @param {...number} columns
   */
  #open(y, ...columns) {
    const line = this.lines[y];
    line.dirty = true;
    for (const x of columns) if (x > 0 && line.cells[x]?.text === "") line.cells.splice(x - 1, 2, ...this.#blanks(2));
    return line.cells;
  }

  /** @param {string} text one character */
  print(text) {
    const plain = text < "\u0300";
    if (!plain && UNSEEN.test(text)) return;
    if (!plain && ACCENT.test(text)) return this.#accent(text);
    const width = !plain && WIDE.test(text) ? 2 : 1;
    if (this.wraps && (this.full || this.x + width > this.columns)) {
      this.x = 0;
      this.lineFeed();
    }
    this.x = Math.min(this.x, this.columns - width);
    if (this.inserts) this.shift(width);
    const cells = this.#open(this.y, this.x, this.x + width);
    cells[this.x] = { text, style: this.style };
    if (width === 2) cells[this.x + 1] = { text: "", style: this.style };
    this.full = this.x + width === this.columns;
    this.x = Math.min(this.x + width, this.columns - 1);
  }

  /** @param {string} accent */
  #accent(accent) {
    const cells = this.#open(this.y);
    let x = this.full ? this.x : this.x - 1;
    if (cells[x]?.text === "") x--;
    if (x >= 0 && cells[x].text.length < MAX_CELL) cells[x] = { ...cells[x], text: cells[x].text + accent };
  }

  lineFeed() {
    if (this.y === this.bottom) this.scrollUp(1);
    this.moveDown(1);
  }

  reverseLineFeed() {
    if (this.y === this.top) this.scroll(this.top, -1);
    this.moveDown(-1);
  }

  /** @param {number} count */
  scrollUp(count) {
    const gone = this.scroll(this.top, count);
    if (this.top === 0 && !this.hidden) this.#depart(gone);
  }

  /**
   * Moves the rows from `from` to the bottom margin up, or down, and gives those that fall off.
   * @param {number} from
   * @param {number} count
   */
  scroll(from, count) {
    if (from < this.top || from > this.bottom) return [];
    const moved = Math.min(Math.abs(count), this.bottom + 1 - from);
    const [out, into] = count > 0 ? [from, this.bottom + 1 - moved] : [this.bottom + 1 - moved, from];
    const gone = this.lines.splice(out, moved);
    this.lines.splice(into, 0, ...this.#blankLines(moved));
    return gone;
  }

  /** @param {number} count columns by which the rest of the line moves right, or left */
  shift(count) {
    const moved = Math.min(Math.abs(count), this.columns - this.x);
    const [out, into] = count > 0 ? [this.columns - moved, this.x] : [this.x, this.columns - moved];
    const cells = this.#open(this.y, this.x, out, out + moved);
    cells.splice(out, moved);
    cells.splice(into, 0, ...this.#blanks(moved));
    this.full = false;
  }

  /**
   * @param {number} from
   * @param {number} to the first column that is left
   */
  eraseCells(from, to) {
    this.#open(this.y, from, to).fill(this.#blanks(1)[0], from, to);
    this.full = false;
  }

  /**
   * @param {number} from
   * @param {number} to the first row that is left
   */
  eraseRows(from, to) {
    this.lines.splice(from, to - from, ...this.#blankLines(to - from));
  }
}
