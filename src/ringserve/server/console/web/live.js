import { pause, serverReady } from "./api.js";
import { Chart } from "./chart.js";
import { Conversation } from "./conversation.js";
import { byId, html, showTiles } from "./dom.js";
import { bytes, byteUnit, count, milliseconds } from "./format.js";
import { Transcript } from "./transcript.js";

const WINDOWS = [64, 128, 256, 512, 1024, 2048, 4096];
const RECALLS = [0, 10_000, 100_000, 1_000_000];
const FIRST_WINDOW = 128; // small, so that eviction shows within a few lines
const MAX_LINES_AT_ONCE = 1000;
const SAMPLE_INTERVAL_MS = 350;
const HINTS = {
  chat: "Adds your text, and the model's reply, to the stream.",
  feed: "Adds each line to the stream, with no reply.",
  pin: "Adds a line that is never evicted.",
  ask: "Question and answer leave no trace in the stream.",
};
const ERASURES = {
  erased: "The server has erased the stream.",
  unknown: "This server does not know the stream. A restart has ended it, or it stays with another replica or key until it expires.",
  unopened: "",
};

export class LiveView {
  #transcript = new Transcript();
  #latency = new Chart(byId("live-latency"));
  #memory = new Chart(byId("live-memory"));
  #conversation = null;
  #sampler = null;
  #drawQueued = false;
  #erasing = false;

  constructor(served) {
    this.served = served;
    const windows = [...new Set(WINDOWS.map((size) => Math.min(size, served.window)))];
    byId("live-window").append(...windows.map((size) => html("option", { value: size }, `${count(size)} tokens`)));
    byId("live-window").value = Math.min(FIRST_WINDOW, served.window);
    const recalls = [...new Set([...RECALLS, served.recall])].filter((size) => size <= served.max_recall).sort((a, b) => a - b);
    byId("live-recall").append(...recalls.map((size) => html("option", { value: size }, size ? `${count(size)} tokens` : "off")));
    byId("live-recall").value = served.recall;
    byId("system").parentElement.hidden = !served.chat;

    const form = byId("composer");
    form.onchange = () => (byId("mode-hint").textContent = HINTS[form.elements.mode.value]);
    form.onchange();
    form.onsubmit = (event) => {
      event.preventDefault();
      this.#submit(form.elements.mode.value, byId("text").value.toWellFormed());
    };
    byId("text").onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    byId("sample").onclick = () => this.#playSample(this.#sampler === null);
    byId("stop").onclick = () => {
      this.#conversation.stopGenerating();
      byId("text").focus();
    };
    byId("erase").onclick = () => {
      this.#erase();
      byId("text").focus();
    };
    addEventListener("pagehide", () => {
      this.#conversation?.stream.abandon();
      this.#reset();
    });
    this.#draw();
  }

  setVisible(visible) {
    if (visible) this.#draw();
  }

  #submit(mode, text) {
    const lines = text.split("\n").filter((line) => line.trim());
    if (!lines.length || this.#erasing) return;
    if (lines.length > MAX_LINES_AT_ONCE) {
      byId("live-problem").textContent = `Send at most ${count(MAX_LINES_AT_ONCE)} lines at a time.`;
      return;
    }
    const conversation = this.#open();
    byId("live-problem").textContent = byId("text").value = "";
    this.#transcript.follow();
    if (mode === "feed") lines.forEach((line) => conversation.append("feed", line));
    if (mode === "pin") conversation.append("pin", text.trim(), { pin: true });
    if (mode === "ask") conversation.reply(text);
    if (mode === "chat") {
      conversation.append("you", text);
      conversation.reply();
    }
  }

  #open() {
    if (this.#conversation && !this.#conversation.ended) return this.#conversation;
    this.#transcript.clear();
    byId("live-status").textContent = "";
    const system = (this.served.chat && byId("system").value.trim().toWellFormed()) || null;
    const options = { system, window: Number(byId("live-window").value) || null, recall: Number(byId("live-recall").value) };
    this.#conversation = new Conversation(options, this.#transcript, {
      onChange: () => this.#queueDraw(),
      onProblem: (message) => {
        byId("live-problem").textContent = message;
        this.#playSample(false);
      },
      onRefused: (text) => (byId("text").value = [byId("text").value, text].filter(Boolean).join("\n")),
      onAnswer: (text) => (byId("last-reply").textContent = text),
    });
    return this.#conversation;
  }

  /** The text stays on the page until the server has confirmed the erasure. */
  async #erase() {
    const conversation = this.#conversation;
    this.#erasing = true;
    this.#playSample(false);
    this.#transcript.markAll("not yet erased");
    this.#queueDraw();
    while (this.#conversation === conversation) {
      try {
        const outcome = await conversation.erase();
        this.#reset();
        byId("live-status").textContent = ERASURES[outcome];
      } catch (error) {
        const next = error.transient ? "The page will keep trying while it is open." : "Try again.";
        byId("live-problem").textContent = `The erasure is not confirmed. ${error.message} ${next}`;
        if (!error.transient) break;
        await Promise.all([serverReady(), pause()]);
      }
    }
    this.#erasing = false;
    this.#draw();
  }

  #reset() {
    this.#playSample(false);
    this.#conversation = null;
    this.#transcript.clear();
    byId("live-problem").textContent = byId("last-reply").textContent = byId("text").value = "";
    this.#draw();
  }

  #playSample(playing) {
    clearInterval(this.#sampler);
    byId("sample").ariaPressed = String(playing);
    const trades = sampleTrades();
    const feed = () => this.#open().busy || this.#conversation.append("feed", trades.next().value, { typed: false });
    this.#sampler = playing ? setInterval(feed, SAMPLE_INTERVAL_MS) : null;
  }

  #queueDraw() {
    if (this.#drawQueued) return;
    this.#drawQueued = true;
    setTimeout(() => this.#draw(), 60);
  }

  #draw() {
    this.#drawQueued = false;
    const {
      opened, position = 0, evicted = 0, generated = [], appended = [], msPerToken = null, generating,
      reconnecting = false, ended = true,
    } = this.#conversation ?? {};
    byId("settings").hidden = !ended || this.#erasing;
    byId("stop").disabled = !generating;
    byId("erase").disabled = !this.#conversation || this.#erasing;
    byId("send").disabled = byId("sample").disabled = this.#erasing;
    byId("reconnecting").hidden = !reconnecting;
    for (const id of ["pins", "lines"]) byId(id).classList.toggle("stale", reconnecting);
    byId("live-tiles").classList.toggle("stale", reconnecting || Boolean(opened && ended));
    if (opened && !ended) this.#transcript.update(opened.attention_sinks, position - opened.window);

    const cache = opened?.kv_bytes ?? 0;
    showTiles(byId("live-tiles"), [
      ["Position", count(position), "tokens so far"],
      ["Evicted", count(evicted), opened ? `tokens, past a window of ${count(opened.window)}` : "tokens no longer attended to"],
      ["Time per token", msPerToken === null ? "–" : milliseconds(msPerToken), "mean of the latest reply"],
      ["Cache", opened ? bytes(cache) : "–", opened?.recall ? `reserved once, with ${bytes(opened.recall_bytes)} for recall` : "reserved once, at the start"],
    ]);
    const times = [...generated, ...appended].map(([seconds]) => seconds);
    const first = times.length ? Math.floor(Math.min(...times)) : 0;
    this.#latency.show({
      title: "Time per token, as this page sees it", xLabel: "seconds", unit: [1, "ms"],
      ceiling: 4 * Math.max(mean(generated), mean(appended)), // one stall must not flatten the rest
      xRange: [first, Math.max(first + 10, ...times)],
      series: [
        { name: "generated", tone: "window", style: "dots", points: generated },
        { name: "taken in", tone: "request", style: "dots", points: appended },
      ],
    });
    const unbounded = position * this.served.kv_bytes_per_token;
    this.#memory.show({
      title: "Cache memory", xLabel: "tokens in the stream", unit: byteUnit(Math.max(cache, unbounded) || 2 ** 20),
      xRange: [0, Math.max(100, position)],
      series: [
        { name: "an unbounded cache", tone: "unbounded", points: opened ? [[0, 0], [position, unbounded]] : [] },
        { name: "this stream", tone: "window", points: opened ? [[0, cache], [position, cache]] : [] },
      ],
    });
  }
}

function mean(points) {
  return points.reduce((sum, [, y]) => sum + y, 0) / (points.length || 1);
}

/** Made-up trades, each a small step from its symbol's last price. */
function* sampleTrades() {
  const prices = { INFY: 1502.3, TCS: 3870.5, HDFC: 1644.1, ITC: 431.8 };
  const symbols = Object.keys(prices);
  for (;;) {
    const symbol = symbols[Math.floor(Math.random() * symbols.length)];
    prices[symbol] *= 1 + (Math.random() - 0.5) / 200;
    yield `${new Date().toTimeString().slice(0, 8)} ${symbol} ${prices[symbol].toFixed(2)}`;
  }
}
