// Addresses are relative, so the page works under --root-path. The key lives in this variable only.

const RETRY_MS = 1000;
const PROBE_TIMEOUT_MS = 3000;

let key = null;
let recovery = null;

/** Fires "outage" (with a message), "locked" (a key is needed) and "ready" (with the setup). */
export const server = new EventTarget();

export class ApiError extends Error {
  /** `status` is 0 if the server did not answer. */
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }

  /** Whether the same request is worth repeating once `serverReady` resolves. */
  get transient() {
    return [0, 401, 502, 503, 504].includes(this.status);
  }
}

export const apiKey = () => key;

export const pause = () => new Promise((resolve) => setTimeout(resolve, RETRY_MS));

/** Send a request, and start watching for the server's return if it is away or wants a key. */
export async function request(path, options) {
  try {
    return await send(path, options);
  } catch (error) {
    if (error.transient) serverReady();
    throw error;
  }
}

/** Resolves once the server answers and accepts the key. All callers share one probe. */
export function serverReady() {
  return (recovery ??= probe().finally(() => (recovery = null)));
}

/** Try a key, and keep it if the server accepts it. */
export async function unlock(candidate) {
  // A browser refuses to send other characters in a header, with the same error as for an outage.
  if (!/^[ -~]+$/.test(candidate)) {
    throw new ApiError("A key has only plain ASCII characters. Remove any curly quotes that were pasted with it.");
  }
  const setup = await send("console/setup", { bearer: candidate });
  key = candidate;
  announce("ready", setup);
}

async function probe() {
  for (;;) {
    try {
      return announce("ready", await send("console/setup"));
    } catch (error) {
      if (error.status === 401) {
        announce("locked");
        return new Promise((resolve) => server.addEventListener("ready", resolve, { once: true }));
      }
      announce("outage", error.message);
      await pause();
    }
  }
}

function announce(type, detail) {
  server.dispatchEvent(new CustomEvent(type, { detail }));
}

async function send(path, { timeoutMs = PROBE_TIMEOUT_MS, bearer = key, ...options } = {}) {
  const headers = bearer === null ? {} : { Authorization: `Bearer ${bearer}` };
  let response, body;
  try {
    // A hung server accepts the connection and then says nothing, so only a timeout reveals it.
    response = await fetch(path, { ...options, headers, cache: "no-store", signal: AbortSignal.timeout(timeoutMs) });
    const isJson = response.headers.get("Content-Type")?.includes("json");
    body = isJson ? await response.json() : null;
  } catch {
    throw new ApiError("The server does not answer. Check that it is still running.");
  }
  if (response.ok) return body;
  if (response.status === 401) throw new ApiError("The server does not accept that key.", 401);
  const { message = `The server answered with status ${response.status}.`, code } = body?.error ?? {};
  throw new ApiError(message, response.status, code);
}
