import { byId, html, set, svg } from "./dom.js";
import { count } from "./format.js";

const ROWS = 8;

/** One stream's page table, beside the pool whose blocks it points to. */
export class Pages {
  /** `sample` holds the block tables that the server's own pool handed out. */
  setShape(shape, sample, stream) {
    this.shape = shape;
    this.table = sample.streams[stream];
    const columns = Math.ceil(Math.sqrt(sample.num_blocks * 1.25));
    this.cells = Array.from({ length: sample.num_blocks }, (_, block) =>
      svg("rect", {
        x: block % columns, y: Math.floor(block / columns), width: 0.82, height: 0.82, rx: 0.16, class: "free",
      }));
    for (const block of sample.request_blocks) this.#paint(block, "request");
    for (const { ring, kept } of sample.streams) for (const block of [...ring, ...kept]) this.#paint(block, "other");
    for (const block of this.table.kept) this.#paint(block, "pinned");
    set(byId("pool"), { viewBox: `0 0 ${columns} ${Math.ceil(sample.num_blocks / columns)}` });
    byId("pool").replaceChildren(...this.cells);
    this.shownBlock = null;
  }

  show(position, always = false) {
    const { blockSize, window, sinks } = this.shape;
    const { ring, kept } = this.table;
    const newest = Math.floor((position - 1) / blockSize);
    if (newest === this.shownBlock && !always) return;
    this.shownBlock = newest;
    const head = newest % ring.length;
    const pages = ring.map((block, page) => {
      const first = (newest - ((head - page + ring.length) % ring.length)) * blockSize;
      const held = first + blockSize > position - window ? "window" : "evicted";
      return { name: page, block, first, end: first + blockSize, tone: page === head ? "head" : first < 0 ? "free" : held };
    });
    for (const page of pages) this.#paint(page.block, page.tone === "free" ? "evicted" : page.tone);
    const start = Math.min(head - (head % ROWS), ring.length - ROWS);
    const rows = pages.slice(Math.max(0, start), Math.max(0, start) + ROWS);
    if (sinks && kept.length) {
      rows.unshift({ name: "sinks", block: kept[0], first: 0, end: Math.min(sinks, blockSize), tone: "pinned" });
    }
    byId("page-rows").replaceChildren(...rows.map(tableRow));
    byId("links").replaceChildren(...rows.flatMap((row, index) => this.#link(row, index)));
  }

  #paint(block, tone) {
    const cell = this.cells[block];
    if (cell.getAttribute("class") !== tone) set(cell, { class: tone });
  }

  #link({ block, tone }, index) {
    if (tone !== "head" && tone !== "pinned") return [];
    const [frame, row, cell] = [byId("pages"), byId("page-rows").children[index], this.cells[block]]
      .map((element) => element.getBoundingClientRect());
    const [x, y] = [row.right - frame.left, row.top + row.height / 2 - frame.top];
    const [cx, cy] = [cell.left + cell.width / 2 - frame.left, cell.top + cell.height / 2 - frame.top];
    const r = cell.width * 0.7 + 2;
    const d = cx > x ? `M${x} ${y}C${x + 40} ${y} ${cx - 60} ${cy} ${cx - r} ${cy}`
      : `M${x} ${y}q14 0 14 14V${Math.max(y + 14, cy - 14)}q0 14 -14 14H${cx + r}`;
    return [svg("path", { d, class: tone }), svg("circle", { cx, cy, r, class: tone })];
  }
}

function tableRow({ name, block, first, end, tone }) {
  const tokens = first < 0 ? "empty" : `${count(first)}–${count(end - 1)}`;
  return html("tr", { class: tone }, ...[name, tokens, block].map((value) => html("td", {}, String(value))));
}
