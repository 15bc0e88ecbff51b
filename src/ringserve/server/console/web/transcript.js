import { byId, html } from "./dom.js";
import { count } from "./format.js";

const MAX_PAST_LINES = 200; // evicted lines and asks; the window bounds the others
const LABELS = { waiting: "waiting", window: "in window", evicted: "evicted", pinned: "pinned", aside: "no trace" };

/** The stream's text, with each line marked by whether the model still attends to it. */
export class Transcript {
  #lines = [];
  #pins = [];
  #following = true;

  constructor() {
    const scroller = byId("scroller");
    // Only the reader's own gestures turn auto-scroll off, since adding lines fires scroll events too.
    for (const move of ["wheel", "touchmove", "keyup", "pointerup"]) {
      scroller.addEventListener(move, () => setTimeout(() => {
        this.#following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
      }, 150), { passive: true });
    }
    scroller.addEventListener("wheel", ({ deltaY }) => (this.#following &&= deltaY >= 0), { passive: true });
  }

  /** Add a line. Its owner sets `start` and `end` once the server has taken it in. */
  add(who, text, { aside = false } = {}) {
    const line = { ...row(who, text), aside, start: null, end: null, pin: null };
    this.#lines.push(line);
    byId("lines").append(line.element);
    byId("nothing-yet").hidden = true;
    mark(line, aside ? "aside" : "waiting");
    return line;
  }

  /** Show, under a reply, the earlier passages that the model was given for it. */
  showRecalled(line, passages) {
    for (const { text, time } of passages) {
      const arrived = new Date(time * 1000).toTimeString().slice(0, 8);
      line.text.append(html("span", { class: "recalled" }, `recalled from ${arrived}: `, html("bdi", {}, text)));
    }
  }

  /** Remove a line or a pin. */
  remove(line) {
    line.element.remove();
    this.#lines = this.#lines.filter((other) => other !== line);
    this.#pins = this.#pins.filter((other) => other !== line);
  }

  /** Add text to the list of pins above the stream, with a button if it can be unpinned. */
  addPin(who, text, onUnpin) {
    const pin = row(who, text);
    mark(pin, "pinned");
    if (onUnpin) {
      const button = html("button", { type: "button" }, "Unpin");
      button.onclick = () => {
        button.disabled = true;
        onUnpin();
      };
      pin.element.append(button);
    }
    this.#pins.push(pin);
    byId("pins").append(pin.element);
    return pin;
  }

  /** Give every line and pin one label, once the model attends to none of them. */
  markAll(label) {
    for (const line of [...this.#pins, ...this.#lines]) mark(line, "ended", label);
    for (const button of byId("pins").querySelectorAll("button")) button.remove();
  }

  /** Positions from `sinks` up to `boundary` have left the window. */
  update(sinks, boundary) {
    const past = [];
    for (const line of this.#lines) {
      const gone = Math.min(line.end, boundary) - Math.max(line.start, sinks);
      if (line.aside) past.push(line);
      else if (line.end === null) continue;
      else if (line.pin || line.end <= sinks) mark(line, "pinned");
      else if (gone <= 0) mark(line, "window");
      else if (line.end > boundary) mark(line, "leaving", `${count(gone)} of ${count(line.end - line.start)} tokens evicted`);
      else past.push(mark(line, "evicted"));
    }
    for (const line of past.slice(0, -MAX_PAST_LINES)) this.remove(line);
    if (this.#following) byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }

  follow() {
    this.#following = true;
  }

  clear() {
    this.#lines = [];
    this.#pins = [];
    byId("lines").replaceChildren();
    byId("pins").replaceChildren();
    byId("nothing-yet").hidden = false;
  }
}

function row(who, words) {
  const text = html("span", { class: "text", dir: "auto" }, words);
  const ending = html("span", { class: "ending" });
  const state = html("span", { class: "state" });
  return { text, ending, state, element: html("li", {}, html("span", { class: "who" }, who), text, ending, state) };
}

function mark(line, tone, label = LABELS[tone]) {
  if (line.state.textContent !== label) {
    line.element.className = tone;
    line.state.textContent = label;
  }
  return line;
}
