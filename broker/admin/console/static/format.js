// Numbers and times, for people.

const WHOLE = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const TENTHS = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const DURATIONS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const SIZES = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]];

export const count = (value) => WHOLE.format(value);
export const rate = (value) => (value < 10 ? TENTHS : WHOLE).format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const hex = (value, digits) => value.toString(16).padStart(digits, "0");
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function moment(ms) {
  const date = new Date(ms);
  return Number.isNaN(date.getTime()) ? String(ms) : MOMENT.format(date);
}

export function duration(seconds) {
  const [size, unit] = DURATIONS.find(([size]) => seconds >= size) ?? DURATIONS.at(-1);
  return `${count(Math.max(0, Math.floor(seconds / size)))} ${unit}`;
}

export function bytes(value) {
  const [size, unit] = SIZES.find(([size]) => value >= size) ?? SIZES.at(-1);
  return `${TENTHS.format(value / size)} ${unit}`;
}

export const since = (ms) => duration((Date.now() - ms) / 1000);
export const until = (ms) => duration((ms - Date.now()) / 1000);
