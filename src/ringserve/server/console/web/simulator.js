// Every figure here comes from the planner on the server; this file only asks and draws.

import { request, server } from "./api.js";
import { Chart } from "./chart.js";
import { byId, html, showTiles } from "./dom.js";
import { bytes, byteUnit, count, milliseconds, percent, plural } from "./format.js";
import { Pages } from "./pages.js";
import { RingDial } from "./ring.js";

const BLOCKS_PER_SECOND = 8;
const PLAN_TIMEOUT_MS = 60_000; // the first plan for "This machine" measures it
const NUMBERS = [
  ["attention_sinks", "Sinks", [0, 1, 2, 4, 8, 16, 32, 64]],
  ["window", "Window", [64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768]],
  ["streams", "Streams", [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 50000, 100000]],
  ["stream_length", "Stream length", [2000, 5000, 10000, 20000, 51250, 100000, 250000, 1000000, 10000000]],
];

export class SimulatorView {
  #form = byId("scenario");
  #sliders = {};
  #dial = new RingDial(byId("ring"));
  #pages = new Pages();
  #memory = new Chart(byId("plan-memory"));
  #latency = new Chart(byId("plan-latency"));
  #answer = null;
  #position = 0;
  #playing = false;
  #visible = false;
  #frame = 0;
  #asking = false;
  #answeredQuery = null;

  constructor({ models, hardware, start, max_streams: limit }) {
    byId("limit-note").textContent = limit.lifted
      ? `The simulator lifts --max-streams. By default, a server holds at most ${plural(limit.value, "stream")}.`
      : `Each server holds at most ${plural(limit.value, "stream")}, as --max-streams says.`;
    this.#addSlider("model", "Model", models, start.model);
    this.#addSlider("hardware", "Hardware", hardware, start.hardware);
    for (const [name, label, stops] of NUMBERS) {
      const values = [...new Set([...stops, start[name]])].sort((a, b) => a - b);
      this.#addSlider(name, label, values.map((id) => ({ id, name: count(id) })), start[name]);
    }
    for (const field of this.#form.elements) {
      if (field.name && start[field.name]) {
        if (field.options && ![...field.options].some(({ value }) => value === start[field.name])) {
          field.append(html("option", {}, start[field.name]));
        }
        field.value = start[field.name];
      }
      // A price is sent only when its field is left or Enter is pressed, since it may be half typed.
      field.addEventListener(field.type === "text" ? "change" : "input", () => this.#ask());
      field.addEventListener("input", () => this.#dimStaleCosts());
    }
    server.addEventListener("ready", () => this.#answeredQuery === null && this.#ask());
    this.#form.onsubmit = (event) => event.preventDefault();
    byId("play").onclick = () => this.#play(!this.#playing);
    byId("position").oninput = (event) => {
      this.#play(false);
      this.#moveTo(event.target.valueAsNumber, true);
    };
    byId("shown-stream").oninput = () => this.#showRing();
    new ResizeObserver(() => this.#moveTo(this.#position, true)).observe(byId("pages"));
    this.#play(!matchMedia("(prefers-reduced-motion: reduce)").matches);
    this.#ask();
  }

  setVisible(visible) {
    this.#visible = visible;
    this.#play(this.#playing);
  }

  #addSlider(name, label, stops, chosen) {
    const value = stops.findIndex(({ id }) => id === chosen);
    const input = html("input", { type: "range", id: `slide-${name}`, max: stops.length - 1, value });
    const shown = html("span", { "aria-hidden": true });
    input.oninput = () => (shown.textContent = input.ariaValueText = stops[input.value].name);
    input.oninput();
    byId("sliders").append(html("div", { class: "slider" }, html("label", { for: input.id }, label), shown, input));
    this.#sliders[name] = () => stops[input.value].id;
  }

  #query() {
    const query = new URLSearchParams(new FormData(this.#form));
    for (const [name, read] of Object.entries(this.#sliders)) query.set(name, read());
    return query.toString();
  }

  /** One request at a time: a dragged slider skips the stops that it has already left. */
  async #ask() {
    if (this.#asking) return;
    this.#asking = true;
    byId("plan").ariaBusy = "true";
    let asked;
    while (asked !== this.#query()) {
      asked = this.#query();
      const answer = await request(`console/plan?${asked}`, { timeoutMs: PLAN_TIMEOUT_MS })
        .catch((error) => ({ problem: `The plan is out of date. ${error.message}`, failed: true }));
      this.#answeredQuery = answer.failed ? null : asked;
      this.#show(answer);
      this.#dimStaleCosts();
    }
    this.#asking = false;
    byId("plan").ariaBusy = "false";
  }

  #dimStaleCosts() {
    byId("costs").classList.toggle("stale", this.#answeredQuery !== this.#query());
  }

  #show(answer) {
    byId("plan-problem").textContent = answer.problem ?? "";
    byId("plan").classList.toggle("stale", Boolean(answer.problem));
    byId("plan").hidden = !answer.plan && !this.#answer;
    if (!answer.plan) return;
    this.#answer = answer;
    showHeadlines(answer.plan);
    showCosts(answer);
    this.#showCurves(answer);
    const picker = byId("shown-stream");
    const picked = Math.min(Math.max(0, picker.selectedIndex), answer.sample.streams.length - 1);
    picker.replaceChildren(...answer.sample.streams.map((_, index) => html("option", {}, `Stream ${index + 1}`)));
    picker.selectedIndex = picked;
    this.#showRing();
  }

  #showRing() {
    const { plan, sample } = this.#answer;
    const { ring, kept } = sample.streams[0];
    const slots = ring.length * sample.block_size;
    const shape = { slots, blockSize: sample.block_size, window: sample.window, sinks: kept.length && plan.attention_sinks };
    // A new ring starts just short of the point where it first evicts.
    if (slots !== this.#dial.shape?.slots) this.#position = Math.max(1, sample.window - 32 * sample.block_size);
    this.#dial.setShape(shape);
    this.#pages.setShape(shape, sample, byId("shown-stream").selectedIndex);
    byId("position").max = plan.saving.stream_length;
    byId("pages-note").textContent =
      `A small pool, filled by the engine's own allocator. Each stream keeps ${plural(ring.length, "block")} ` +
      `of ${sample.block_size} tokens for its ring and ${count(kept.length)} for sinks and pins, however long it runs.`;
    this.#moveTo(Math.min(this.#position, plan.saving.stream_length), true);
  }

  #showCurves({ plan, curves }) {
    const { lengths, streams, out_of_memory_at: full } = curves;
    const end = lengths.at(-1);
    const show = (chart, title, { ring, unbounded }, format, options) => {
      const points = (values, keep) => values.map((y, index) => [lengths[index], y]).filter(([x]) => keep(x));
      const series = [
        { name: `unbounded: ${format(unbounded.at(-1))}`, tone: "unbounded", points: points(unbounded, (x) => x <= full) },
        { tone: "unbounded", style: "dashed", points: points(unbounded, (x) => x >= full) },
        { name: `ring: ${format(ring.at(-1))}`, tone: "window", points: points(ring, () => true) },
      ];
      const mark = full < end ? { x: full, y: 0, label: `unbounded runs out at ${count(full)} tokens` } : null;
      chart.show({ title, series, mark, xLabel: "tokens in each stream", xRange: [0, end], ...options });
    };
    const load = `${plural(streams, "stream")} on a node`;
    show(this.#memory, `Cache for ${load}`, curves.bytes, bytes, {
      unit: byteUnit(Math.max(curves.bytes.unbounded.at(-1), curves.bytes.ring[0])),
      limit: full < end ? { y: plan.pool_bytes, label: `the node's pool: ${bytes(plan.pool_bytes)}` } : null,
    });
    show(this.#latency, `Time per token${estimateMark(plan)}, ${load}`, curves.decode_ms, milliseconds, { unit: [1, "ms"] });
  }

  #play(playing) {
    this.#playing = playing;
    byId("play").textContent = playing ? "Pause" : "Play";
    cancelAnimationFrame(this.#frame);
    if (!playing || !this.#visible) return;
    const tick = (before) => {
      this.#frame = requestAnimationFrame((now) => {
        if (this.#answer) {
          const seconds = Math.min(0.25, (now - (before ?? now)) / 1000);
          const next = this.#position + seconds * BLOCKS_PER_SECOND * this.#answer.sample.block_size;
          this.#moveTo(next > this.#answer.plan.saving.stream_length ? 1 : next);
        }
        tick(now);
      });
    };
    tick();
  }

  #moveTo(position, redraw = false) {
    if (!this.#answer) return;
    this.#position = position;
    const whole = Math.floor(position);
    byId("position").value = whole;
    this.#dial.show(whole);
    this.#pages.show(whole, redraw);
  }
}

function estimateMark(plan) {
  return plan.estimate ? " (estimate)" : "";
}

function showHeadlines(plan) {
  const { saving, unbounded } = plan;
  const length = `at ${count(saving.stream_length)} tokens`;
  const estimate = estimateMark(plan);
  const devices = plan.estimate ? `an estimate for ${plural(plan.devices_per_node, "GPU")}, ${plan.tensor_parallel_size} to a server` : "on this machine";
  showTiles(byId("plan-tiles"), [
    ["Cache per stream", bytes(plan.kv_bytes_per_stream), `unbounded: ${bytes(unbounded.kv_bytes_per_stream)} ${length}`],
    ["Streams a node holds", count(plan.max_streams), `${devices}; weights ${bytes(plan.weight_bytes)}`],
    [`Time per token${estimate}`, milliseconds(plan.decode_ms), `one stream; unbounded: ${milliseconds(unbounded.decode_ms)} ${length}`],
    [`Saving ${length}`, percent(saving.attended), `in tokens kept; ${percent(saving.reserved)} in bytes, with slack and pins`],
  ]);
}

function showCosts({ plan, costs, price_problem: problem }) {
  byId("cost-title").textContent =
    `Cost of ${plural(plan.streams, "stream")} of ${count(plan.saving.stream_length)} tokens${estimateMark(plan)}`;
  byId("price-problem").textContent = problem ?? "";
  byId("costs").tBodies[0].replaceChildren(
    ...costs.map(([name, ...cells]) =>
      html("tr", {}, html("th", { scope: "row" }, name), ...cells.map((cell) => html("td", {}, cell)))),
  );
  byId("assumptions").replaceChildren(...plan.assumptions.map((line) => html("li", {}, line)));
}
