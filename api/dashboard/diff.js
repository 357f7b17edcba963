// The lines that differ between two texts.

/** @typedef {{change: "same" | "added" | "removed" | "gap", text: string, before?: number, after?: number}} Line */

const CONTEXT = 3;
/** Past this many pairs of lines, what lies between the common start and end is shown as replaced whole. */
const MAX_PAIRS = 4_000_000;

/** @param {string} text */
function split(text) {
  return text.match(/[^\n]*\n|[^\n]+/g) ?? [];
}

/**
 * @param {string} oldText
 * @param {string} newText
 * @returns {Line[]} the changes, each with a few lines around it
 */
export function diff(oldText, newText) {
  const [a, b] = [split(oldText), split(newText)];
  let [start, endA, endB] = [0, a.length, b.length];
  while (start < endA && start < endB && a[start] === b[start]) start++;
  while (endA > start && endB > start && a[endA - 1] === b[endB - 1]) [endA, endB] = [endA - 1, endB - 1];

  // The length of the longest common subsequence of what follows each pair of places.
  const width = endB - start + 1;
  const pairs = (endA - start + 1) * width;
  const common = new Uint16Array(pairs <= MAX_PAIRS ? pairs : 0);
  /** @type {(i: number, j: number) => number} */
  const at = (i, j) => (i - start) * width + j - start;
  for (let i = endA - 1; common.length && i >= start; i--) {
    for (let j = endB - 1; j >= start; j--) {
      const skipping = Math.max(common[at(i + 1, j)], common[at(i, j + 1)]);
      common[at(i, j)] = a[i] === b[j] ? common[at(i + 1, j + 1)] + 1 : skipping;
    }
  }

  /** @type {Line[]} */
  const lines = [];
  for (let [i, j] = [0, 0]; i < a.length || j < b.length; ) {
    const outside = i < start || (i >= endA && j >= endB);
    if (outside || (i < endA && j < endB && a[i] === b[j])) {
      lines.push({ change: "same", text: a[i], before: ++i, after: ++j });
    } else if (i < endA && (j >= endB || !(common[at(i + 1, j)] < common[at(i, j + 1)]))) {
      lines.push({ change: "removed", text: a[i], before: ++i });
    } else {
      lines.push({ change: "added", text: b[j], after: ++j });
    }
  }
  const near = lines.map((_, place) =>
    lines.slice(Math.max(place - CONTEXT, 0), place + CONTEXT + 1).some((line) => line.change !== "same"),
  );
  /** @type {Line} */
  const gap = { change: "gap", text: "" };
  return lines.flatMap((line, place) => (near[place] ? [line] : near[place + 1] ? [gap] : []));
}
