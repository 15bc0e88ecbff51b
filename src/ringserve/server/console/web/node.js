import { request } from "./api.js";
import { Chart } from "./chart.js";
import { byId, html, showTiles } from "./dom.js";
import { bytes, count, percent, plural } from "./format.js";

const POLL_MS = 1000;
const MAX_SAMPLE_GAP_SECONDS = 4; // a longer silence, as in a hidden tab, is a gap in the charts
const HISTORY_SECONDS = 120;

/** The engine's counters, polled while the view is shown. They hold nobody's text. */
export class NodeView {
  #throughput = new Chart(byId("node-throughput"));
  #queue = new Chart(byId("node-queue"));
  #samples = [];
  #timer = null;
  #polling = false;

  constructor(served) {
    byId("node-note").textContent = served.lines.join(". ") + ".";
  }

  setVisible(visible) {
    clearInterval(this.#timer);
    if (!visible) return;
    this.#timer = setInterval(() => document.hidden || this.#poll(), POLL_MS);
    this.#poll();
  }

  async #poll() {
    if (this.#polling) return;
    this.#polling = true;
    const [node, health] = await Promise.allSettled([request("console/node"), request("health")]);
    // The HTTP layer can outlive the engine, and then only /health shows the fault.
    const healthy = node.status === "fulfilled" && health.status === "fulfilled";
    byId("node-problem").textContent = health.reason?.status ? `The server is not healthy. ${health.reason.message}` : "";
    for (const id of ["node-tiles", "node-pool"]) byId(id).classList.toggle("stale", !healthy);
    this.#record(healthy ? node.value : null);
    if (healthy) this.#showFigures(this.#samples.at(-1));
    this.#showCharts();
    this.#polling = false;
  }

  /** A sample with only a time marks a gap. */
  #record(node) {
    const now = performance.now() / 1000;
    this.#samples = this.#samples.filter(({ time }) => now - time < HISTORY_SECONDS);
    if (now - this.#samples.at(-1)?.time > MAX_SAMPLE_GAP_SECONDS) this.#samples.push({ time: now });
    const last = this.#samples.at(-1);
    // There is no rate after a gap, or after a restart has reset the counters.
    const rate = (name) => (node?.[name] >= last?.[name] ? (node[name] - last[name]) / (now - last.time) : null);
    this.#samples.push({ ...node, time: now, generated: rate("generation_tokens"), taken: rate("prompt_tokens") });
  }

  #showFigures(node) {
    const rate = (value) => (value === null ? "–" : count(value));
    const { pool_bytes: pool, ring_bytes: rings, request_bytes: requests } = node;
    showTiles(byId("node-tiles"), [
      ["Pool in use", percent((rings + requests) / pool), `${bytes(rings + requests)} of ${bytes(pool)}`],
      ["Open streams", count(node.streams_open), `${plural(node.evicted_tokens, "token")} evicted so far`],
      ["Queue", count(node.waiting), `${count(node.running)} running; ${plural(node.preemptions, "preemption")} so far`],
      ["Tokens generated a second", rate(node.generated), `and ${rate(node.taken)} taken in`],
    ]);
    const parts = [["window", "rings", rings], ["request", "requests", requests], ["free", "free", pool - rings - requests]];
    [...byId("pool-bar").children].forEach((part, index) => (part.style.width = `${(100 * parts[index][2]) / pool}%`));
    byId("pool-legend").replaceChildren(...parts.map(([tone, name, size]) => html("span", { class: tone }, `${name}: ${bytes(size)}`)));
  }

  #showCharts() {
    const now = this.#samples.at(-1).time;
    const line = (name, tone, field) => ({ name, tone, points: this.#samples.map((each) => [each.time - now, each[field] ?? null]) });
    const axis = { xLabel: "seconds", leastStep: 1, xRange: [Math.min(-20, this.#samples[0].time - now), 0] };
    this.#throughput.show({
      title: "Throughput", unit: [1, "tokens a second"], ...axis,
      series: [line("taken in", "request", "taken"), line("generated", "window", "generated")],
    });
    this.#queue.show({
      title: "Work", unit: [1, "count"], ...axis,
      series: [line("waiting", "unbounded", "waiting"), line("running", "request", "running"), line("open streams", "window", "streams_open")],
    });
  }
}
