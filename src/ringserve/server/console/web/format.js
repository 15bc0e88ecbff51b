const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

export const count = (value) => Math.round(value).toLocaleString("en-US");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const short = (value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });

export const percent = (share) => `${(100 * share).toFixed(share > 0.99 && share < 1 ? 2 : 0)}%`;

export const milliseconds = (value) => `${value < 100 ? value.toFixed(1) : count(value)}\u00a0ms`;

/** The unit that suits a number of bytes, as [its size, its name]. */
export function byteUnit(value) {
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return [1024 ** power, UNITS[power]];
}

export function bytes(value) {
  const [size, name] = byteUnit(value);
  return `${(value / size).toLocaleString("en-US", { maximumFractionDigits: 1 })}\u00a0${name}`;
}
