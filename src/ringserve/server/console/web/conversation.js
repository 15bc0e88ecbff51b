import { Stream } from "./stream.js";

const MAX_REPLY_TOKENS = 256;
const TEMPERATURE = 0.2; // small models ramble at the default of 1
const MAX_CHART_POINTS = 600;
const ENDINGS = { length: `cut at ${MAX_REPLY_TOKENS} tokens`, cancelled: "stopped" };

/** One stream: sends commands, and keeps the transcript and the measurements in step with replies. */
export class Conversation {
  opened = null;
  position = 0;
  evicted = 0;
  ended = false;
  reconnecting = false;
  msPerToken = null; // the mean over the latest reply
  generated = []; // [seconds, ms per token]
  appended = [];
  // By id: each command's lines, the text that the user typed for it, and a handler for each reply type.
  #pending = new Map();
  #began = performance.now();
  #lastReply = 0;

  /** `events` has onChange(), onProblem(message), onRefused(text) and onAnswer(text). */
  constructor(options, transcript, events) {
    this.transcript = transcript;
    this.events = events;
    this.system = options.system;
    this.stream = new Stream(options, {
      onReply: (reply) => this.#receive(reply),
      onConnection: (attached) => this.#setAttached(attached),
      onEnd: (message) => this.#end(message),
    });
  }

  get busy() {
    return this.#pending.size > 0;
  }

  get generating() {
    return [...this.#pending.values()].some((command) => command.token);
  }

  /** Text that the user `typed` is handed back if the server refuses it. */
  append(who, text, { pin = false, typed = true } = {}) {
    const line = this.transcript.add(who, text);
    const sent = performance.now();
    const id = this.#send({ type: "append", text: who === "you" ? text : `${text}\n`, pin }, {
      lines: [line],
      typed: typed ? text : null,
      appended: (reply, now, { interrupted }) => {
        const tokens = Math.max(1, reply.position - this.position);
        if (!interrupted) this.#measure(this.appended, now, (now - Math.max(sent, this.#lastReply)) / tokens);
        Object.assign(line, { start: this.position, end: reply.position });
        if (pin) line.pin = this.transcript.addPin(who, text, () => this.#unpin(id, line));
        this.#advance(reply);
      },
    });
  }

  /** Generate a reply in the stream, or answer a question beside it. */
  reply(question = null) {
    const aside = question !== null;
    const lines = aside ? [this.transcript.add("ask", question, { aside })] : [];
    const line = this.transcript.add("model", "", { aside });
    const frame = aside ? { type: "ask", text: question } : { type: "generate" };
    const arrivals = [];
    this.#send({ ...frame, max_tokens: MAX_REPLY_TOKENS, temperature: TEMPERATURE }, {
      lines: [...lines, line],
      typed: question,
      token: ({ text }, now, command) => {
        command.started = true;
        if (!command.interrupted && arrivals.push(now) > 1) {
          this.#measure(this.generated, now, now - arrivals.at(-2));
          // Tokens arrive in bursts, so the median gap would be far below the real pace.
          this.msPerToken = (now - arrivals[0]) / (arrivals.length - 1);
        }
        line.text.append(text);
        if (!aside) Object.assign(line, { start: line.start ?? this.position, end: ++this.position });
      },
      done: (reply) => {
        line.ending.textContent = ENDINGS[reply.finish_reason] ?? "";
        this.events.onAnswer(line.text.textContent);
        this.transcript.showRecalled(line, reply.recalled);
        if (aside) return;
        Object.assign(line, { start: line.start ?? this.position, end: reply.position });
        this.#advance(reply);
      },
    });
  }

  stopGenerating() {
    for (const [id, command] of this.#pending) if (command.token) this.stream.cancel(id);
  }

  /** Resolves as `Stream.erase` does. Call it again if it fails. */
  erase() {
    this.ended = true;
    this.reconnecting = false;
    this.#pending.clear();
    return this.stream.erase();
  }

  #unpin(target, line) {
    if (this.ended) return;
    this.#send({ type: "unpin", target }, {
      lines: [],
      unpinned: (reply) => {
        this.transcript.remove(line.pin);
        line.pin = null;
        this.#advance(reply);
      },
    });
  }

  #send(frame, command) {
    const id = this.stream.send(frame);
    this.#pending.set(id, { ...command, interrupted: this.reconnecting });
    this.events.onChange();
    return id;
  }

  #receive(reply) {
    const command = this.#pending.get(reply.id);
    const now = performance.now();
    if (reply.type === "opened") {
      this.opened = reply;
      this.position = reply.position;
      const opening = reply.position ? (this.system ?? "the model's own opening") : "the first tokens";
      if (reply.position || reply.attention_sinks) this.transcript.addPin("sinks", opening);
    } else if (reply.type === "draining") {
      this.events.onProblem("The server is shutting down, and this stream may end with it.");
    } else if (reply.type === "error") {
      if (command) this.#fail(command);
      this.events.onProblem(reply.message);
    } else {
      command?.[reply.type]?.(reply, now, command);
    }
    if (reply.type !== "token") this.#pending.delete(reply.id);
    this.#lastReply = now;
    this.events.onChange();
  }

  #setAttached(attached) {
    this.reconnecting = !attached;
    // Replies that are replayed after an outage say nothing about the model's speed.
    if (!attached) for (const command of this.#pending.values()) command.interrupted = true;
    this.events.onChange();
  }

  #fail({ lines, typed, started }) {
    if (started) {
      lines.at(-1).ending.textContent = "interrupted";
      return;
    }
    lines.forEach((line) => this.transcript.remove(line));
    if (typed) this.events.onRefused(typed);
  }

  #advance({ position, evicted }) {
    this.position = position;
    this.evicted = evicted;
  }

  #measure(points, now, milliseconds) {
    points.push([(now - this.#began) / 1000, milliseconds]);
    if (points.length > MAX_CHART_POINTS) points.shift();
  }

  #end(message) {
    this.ended = true;
    this.reconnecting = false;
    this.#pending.forEach((command) => this.#fail(command));
    this.#pending.clear();
    this.transcript.markAll("stream ended");
    this.events.onProblem(this.opened ? `The stream has ended. ${message}` : message);
    this.events.onChange();
  }
}
