import { set, svg } from "./dom.js";
import { count, plural } from "./format.js";

const RADIUS = 118;
const MAX_SEAMS = 96;
const MAX_SINKS_DRAWN = 8;

/** A stream's ring as a dial: slot 0 is at the top, and the write head goes clockwise. */
export class RingDial {
  constructor(root) {
    const arc = (tone) => svg("circle", { r: RADIUS, class: tone, transform: "rotate(-90)" });
    this.written = arc("evicted");
    this.recent = arc("window");
    this.seams = arc("seams");
    this.head = svg("path", { d: "M-8 -148h16l-6.5 12v35h-3v-35z", class: "head" });
    this.sinks = svg("g", { class: "pinned" });
    this.position = svg("text", { y: 16, class: "figure" });
    this.evicted = svg("text", { y: 60 });
    root.append(arc("free"), this.written, this.recent, this.seams, this.head, this.sinks,
      this.position, svg("text", { y: 35 }, "tokens so far"), this.evicted);
  }

  setShape(shape) {
    this.shape = shape;
    const blocks = shape.slots / shape.blockSize;
    const seams = blocks / Math.ceil(blocks / MAX_SEAMS);
    set(this.seams, { pathLength: Math.round(seams) * 100, "stroke-dasharray": `${seams / 5} ${100 - seams / 5}` });
    for (const arc of [this.written, this.recent]) set(arc, { pathLength: shape.slots });
    const drawn = Math.min(shape.sinks, MAX_SINKS_DRAWN);
    this.sinks.replaceChildren(
      ...Array.from({ length: drawn }, (_, index) =>
        svg("rect", { x: (index - drawn / 2) * 15 + 1.5, y: -66, width: 12, height: 16, rx: 3 })),
      svg("text", { y: -33 }, `${plural(shape.sinks, "sink")} pinned`),
    );
  }

  show(position) {
    const { slots, window, sinks } = this.shape;
    const oldest = Math.max(0, position - window);
    const span = (first, length) =>
      ({ "stroke-dasharray": `${length} ${slots - length}`, "stroke-dashoffset": -(first % slots) });
    set(this.written, span(0, Math.min(position, slots)));
    set(this.recent, span(oldest, position - oldest));
    set(this.head, { transform: `rotate(${(360 * (position % slots)) / slots})` });
    this.position.textContent = count(position);
    this.evicted.textContent = `${count(Math.max(0, oldest - sinks))} evicted`;
  }
}
