// Joins a terminal to a login shell in a sandbox, with the frames of `exec`. A shell stays open from page to page.

import { execSocket } from "../api.js";
import { sentence } from "../format.js";
import { redraw } from "../live.js";
import { TerminalView } from "./view.js";

const [STDIN, STDOUT, STDERR, RESIZE, EXIT] = [0, 1, 2, 3, 4];
const HEADER = 5;
const MAX_PAYLOAD = 64 * 1024;
/** A guest that asks questions and never reads the answers must not fill the browser's memory. */
const MAX_UNSENT = 16 * 2 ** 20;

class Shell {
  /** @type {string | undefined} how it ended, once it has */
  ending;
  view = new TerminalView(
    (text) => this.#send(STDIN, text),
    () => this.#send(RESIZE, JSON.stringify(this.view.size)),
  );
  /** @type {Uint8Array<ArrayBuffer>[]} what was typed before the connection opened */
  #early = [];
  #socket;

  /**
   * @param {string} sandbox
   * @param {string} [user]
   */
  constructor(sandbox, user) {
    const socket = execSocket(sandbox);
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      socket.onclose = () => this.end("The connection was lost.");
      socket.send(JSON.stringify({ user, terminal: this.view.size, env: { TERM: "xterm-256color" } }));
      for (const frame of this.#early.splice(0)) socket.send(frame);
    };
    socket.onmessage = ({ data }) => this.#receive(new Uint8Array(data));
    socket.onclose = () => this.end("It could not connect. A terminal takes a key with the action exec.");
  }

  /**
   * @param {number} kind
   * @param {string} text
   */
  #send(kind, text) {
    const bytes = new TextEncoder().encode(text);
    // Nothing is sent for no text, since an empty frame would end the input.
    for (let at = 0; at < bytes.length && !this.ending && this.#socket.bufferedAmount < MAX_UNSENT; at += MAX_PAYLOAD) {
      const payload = bytes.subarray(at, at + MAX_PAYLOAD);
      const frame = new Uint8Array(HEADER + payload.length);
      new DataView(frame.buffer).setUint32(0, payload.length + 1);
      frame[HEADER - 1] = kind;
      frame.set(payload, HEADER);
      if (this.#socket.readyState === WebSocket.CONNECTING) this.#early.push(frame);
      else this.#socket.send(frame);
    }
  }

  /** @param {Uint8Array} frame */
  #receive(frame) {
    const [kind, payload] = [frame[HEADER - 1], frame.subarray(HEADER)];
    if (kind === STDOUT || kind === STDERR) return this.view.write(payload);
    const { exitCode, code, message } = JSON.parse(new TextDecoder().decode(payload));
    if (kind === EXIT) this.end(`The shell exited with ${exitCode}.`);
    else this.end(code === "machine_not_running" ? "The sandbox stopped or restarted." : sentence(message));
  }

  /** @param {string} how */
  end(how) {
    if (this.ending) return;
    this.ending = how;
    this.#socket.close();
    this.view.element.classList.add("ended");
    redraw();
  }
}

/** @type {Map<string, Shell>} */
const shells = new Map();

/** @param {string} sandbox */
export function shellOf(sandbox) {
  return shells.get(sandbox);
}

/**
 * Opens one, unless it is open, and puts the focus in it.
 * @param {string} sandbox
 * @param {string} [user]
 */
export function openShell(sandbox, user) {
  const known = shells.get(sandbox);
  const shell = known && !known.ending ? known : new Shell(sandbox, user);
  shells.set(sandbox, shell);
  redraw();
  if (shell !== known) shell.view.fit();
  shell.view.focus();
}

/** @param {string} sandbox */
export function closeShell(sandbox) {
  shells.get(sandbox)?.end("It was closed.");
  shells.delete(sandbox);
  redraw();
}

export function closeShells() {
  for (const sandbox of [...shells.keys()]) closeShell(sandbox);
}

// A page cannot have Ctrl+W, which closes the tab, and which shells and editors teach people to press.
addEventListener("beforeunload", (event) => {
  if ([...shells.values()].some((shell) => !shell.ending)) event.preventDefault();
});
