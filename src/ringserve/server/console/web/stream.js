import { apiKey, pause, request, serverReady } from "./api.js";

const ERASE_CLOSE_CODE = 4000; // the server erases the stream without finishing its queue
const ERASE_TIMEOUT_MS = 15_000;
const GONE = ["closed", "erased", "expired"];

/** The client's side of the stream protocol. It resumes the stream after a dropped connection. */
export class Stream {
  #id = null;
  #socket = null;
  #attached = false;
  #stopped = false;
  #lastSeq = 0;
  #commandCount = 0;
  #unanswered = new Map(); // frames by id; a command's id is also its place in the server's count
  #cancelled = new Set();

  /** `events` has onReply(frame), onConnection(attached) and onEnd(message). */
  constructor(options, events) {
    this.options = options;
    this.events = events;
    this.#dial();
  }

  /** Queue a command, and return its id. */
  send(fields) {
    const frame = { ...fields, id: this.#commandCount++ };
    this.#unanswered.set(frame.id, frame);
    this.#transmit(frame);
    return frame.id;
  }

  cancel(target) {
    this.#cancelled.add(target);
    this.#transmit({ type: "cancel", target });
  }

  /**
   * Erase the stream over HTTP, which works without the socket and answers once memory is zeroed.
   * Resolves to "erased", to "unknown" if this server has no record of it, or to "unopened".
   */
  async erase() {
    this.#stopped = true;
    try {
      if (this.#id === null) return "unopened";
      await request(this.#path, { method: "DELETE", timeoutMs: ERASE_TIMEOUT_MS });
      return "erased";
    } catch (error) {
      if (GONE.includes(error.code)) return "erased";
      if (error.code === "unknown_stream") return "unknown";
      throw error;
    } finally {
      this.#socket.close(ERASE_CLOSE_CODE);
    }
  }

  /** Erase without waiting for an answer, for a page that is closing. */
  abandon() {
    this.#stopped = true;
    this.#socket.close(ERASE_CLOSE_CODE);
    if (this.#id !== null && !this.#attached) {
      request(this.#path, { method: "DELETE", keepalive: true }).catch(() => {});
    }
  }

  get #path() {
    return `v1/streams/${encodeURIComponent(this.#id)}`;
  }

  #dial() {
    const address = new URL("v1/streams", location.href);
    address.protocol = address.protocol.replace("http", "ws");
    const greeting = this.#id === null
      ? { type: "open", ...this.options }
      : { type: "resume", stream_id: this.#id, after: this.#lastSeq };
    const socket = (this.#socket = new WebSocket(address));
    socket.onopen = () => socket.send(JSON.stringify({ ...greeting, api_key: apiKey() }));
    socket.onmessage = (event) => this.#stopped || this.#receive(JSON.parse(event.data));
    socket.onclose = () => this.#reconnect();
  }

  async #reconnect() {
    const wasAttached = this.#attached;
    this.#attached = false;
    if (this.#stopped) return;
    const ready = serverReady();
    if (this.#id === null) return this.#end("The stream could not be opened. Send your text again.");
    this.events.onConnection(false);
    await Promise.all([ready, wasAttached || pause()]);
    if (!this.#stopped) this.#dial();
  }

  #receive(frame) {
    this.#lastSeq = frame.seq ?? this.#lastSeq;
    if (frame.type === "error" && frame.id == null) {
      // In these cases the stream may still exist, and closing the socket leads to another attempt.
      const retry = frame.code === "unauthorized" || (this.#id !== null && frame.retry_after);
      return retry ? this.#socket.close() : this.#end(frame.message);
    }
    if (frame.type === "opened") this.#id = frame.stream_id;
    if (frame.type === "opened" || frame.type === "resumed") this.#attach(frame.commands_accepted ?? 0);
    if (frame.type !== "token") {
      this.#unanswered.delete(frame.id);
      this.#cancelled.delete(frame.id);
    }
    this.events.onReply(frame);
  }

  /** Send the commands that the server never received, and every cancel, since it does not count those. */
  #attach(commandsAccepted) {
    this.#attached = true;
    for (const frame of this.#unanswered.values()) if (frame.id >= commandsAccepted) this.#transmit(frame);
    for (const target of this.#cancelled) this.#transmit({ type: "cancel", target });
    this.events.onConnection(true);
  }

  #transmit(frame) {
    if (this.#attached && this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(frame));
  }

  #end(message) {
    this.#stopped = true;
    this.#socket.close(ERASE_CLOSE_CODE);
    this.events.onEnd(message);
  }
}
