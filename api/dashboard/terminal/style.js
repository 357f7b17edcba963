// How a cell looks, and the SGR sequences that change it. A colour is made from numbers alone.

/**
 * Never changed once made, so that cells can be compared by identity.
 * @typedef {{color?: string, background?: string} & {[flag in Flag]?: boolean}} Style
 */
/** @typedef {"bold" | "dim" | "italic" | "underline" | "inverse" | "hidden" | "struck"} Flag */

/** @type {Style} */
export const PLAIN = Object.freeze({});

/** @type {Record<number, Style | undefined>} */
const CHANGES = {
  1: { bold: true },
  2: { dim: true },
  3: { italic: true },
  4: { underline: true },
  7: { inverse: true },
  8: { hidden: true },
  9: { struck: true },
  22: { bold: false, dim: false },
  23: { italic: false },
  24: { underline: false },
  27: { inverse: false },
  28: { hidden: false },
  29: { struck: false },
  39: { color: undefined },
  49: { background: undefined },
};

/** @param {number} index among xterm's 256 */
function indexed(index) {
  if (index < 16) return `var(--ansi-${index})`;
  if (index >= 232) return rgb(Array(3).fill(8 + 10 * (index - 232)));
  const steps = [36, 6, 1].map((unit) => Math.floor((index - 16) / unit) % 6);
  return rgb(steps.map((step) => step && 55 + 40 * step));
}

/** @param {number[]} levels */
function rgb([red = 0, green = 0, blue = 0]) {
  return `rgb(${red} ${green} ${blue})`;
}

/**
 * @param {Style} style
 * @param {number[][]} parameters
 * @returns {Style}
 */
export function restyle(style, parameters) {
  let next = { ...style };
  for (let at = 0; at < parameters.length; at++) {
    const [code, ...parts] = parameters[at];
    if (code === 0) next = {};
    else if (code === 38 || code === 48 || code === 58) {
      // A colour's own parameters follow colons, or else semicolons like any others.
      if (!parts.length) {
        const count = parameters[at + 1]?.[0] === 2 ? 4 : 2;
        parts.push(...parameters.slice(at + 1, at + 1 + count).map(([first]) => first));
        at += count;
      }
      const color = parts[0] === 2 ? rgb(parts.slice(-3)) : indexed(parts[1] ?? 0);
      if (code !== 58) next[code === 38 ? "color" : "background"] = color;
    } else if (code === 4 && parts[0] === 0) next.underline = false;
    else if (code % 10 < 8 && [3, 4, 9, 10].includes(Math.floor(code / 10))) {
      const isText = code < 40 || (code >= 90 && code < 100);
      next[isText ? "color" : "background"] = indexed((code % 10) + (code >= 90 ? 8 : 0));
    } else Object.assign(next, CHANGES[code]);
  }
  return Object.values(next).some(Boolean) ? next : PLAIN;
}
