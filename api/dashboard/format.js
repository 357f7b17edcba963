// Numbers, times and untrusted text, in words.

/** @param {string} character */
function spell(character) {
  return `\\u{${character.codePointAt(0)?.toString(16)}}`;
}

/**
 * Spells out the controls that would hide text or reorder it. New lines and tabs stay.
 * @param {string} text
 */
export function visible(text) {
  return text.replace(/(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu, spell);
}

/** @param {string} text */
export function oneLine(text) {
  return text.replace(/[\n\t]/g, spell);
}

/** @param {number} number */
function short(number) {
  return number.toLocaleString("en", { maximumFractionDigits: 1 });
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  return `${short(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} count */
export function milliseconds(count) {
  return count >= 1000 ? `${short(count / 1000)} s` : `${count.toFixed(count < 100 ? 1 : 0)} ms`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${short(seconds / 3600)} h`;
}

/** @param {number} amount */
export function dollars(amount) {
  const digits = amount !== 0 && Math.abs(amount) < 1 ? 4 : 2;
  return amount.toLocaleString("en", { style: "currency", currency: "USD", minimumFractionDigits: digits });
}

/**
 * Like "5 min ago" or "in 2 h".
 * @param {string} time
 */
export function relative(time) {
  const ahead = (Date.parse(time) - Date.now()) / 1000;
  const seconds = Math.abs(ahead);
  if (seconds < 10) return ahead > 2 ? "in a moment" : "just now";
  let span = `${Math.round(seconds / 86_400)} days`;
  if (seconds < 172_800) span = duration(seconds < 7200 ? seconds : Math.round(seconds / 3600) * 3600);
  return ahead > 0 ? `in ${span}` : `${span} ago`;
}

/** @param {{vcpu: number | null, memoryMiB: number | null}} size */
export function machine({ vcpu, memoryMiB }) {
  return vcpu && memoryMiB ? `${vcpu} vCPU · ${bytes(memoryMiB * 2 ** 20)}` : "";
}

/**
 * A path in which each value is one segment or one parameter, whatever it holds.
 * @param {TemplateStringsArray} parts
 * @param {...(string | number | boolean)} values
 */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/** @param {unknown} error */
export function sentence(error) {
  const text = error instanceof Error ? error.message : String(error);
  // It may start with an id or a path, whose case matters.
  return `${text.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()).replace(/\.$/, "")}.`;
}
