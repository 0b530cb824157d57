// Numbers and times, for people.

const WHOLE = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const TENTHS = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 });
const DURATIONS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const SIZES = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]];

export const count = (value) => WHOLE.format(value);
export const rate = (value) => (value < 10 ? TENTHS : WHOLE).format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const hex = (value, digits) => value.toString(16).padStart(digits, "0");
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const ZONE = new Intl.DateTimeFormat().resolvedOptions().timeZone;
const LOCAL_TIME = /^(\d{4}-\d\d-\d\d)(?:[Tt ]+(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?)?)?$/;

export const TIMES = `Write a time as how long ago (2h), or as 2025-03-04 09:30 in your time zone, ${ZONE}.`;

const twoDigits = (value) => String(value).padStart(2, "0");

/** In local time, and in a form that can be typed back in. */
export function moment(ms) {
  const shifted = new Date(ms - 60_000 * new Date(ms).getTimezoneOffset());
  return Number.isNaN(shifted.getTime()) ? String(ms) : shifted.toISOString().replace("T", " ").slice(0, -5);
}

/** The time of an event, with its milliseconds. */
export const exactMoment = (ms) => `${moment(ms)}.${String(Math.floor(ms) % 1000).padStart(3, "0")}`;

/** The broker takes a time with no offset for UTC, so this adds the local one. Other text is only trimmed. */
export function withOffset(text) {
  const [, day, hour = 0, rest = ":00"] = LOCAL_TIME.exec(text.trim()) ?? [];
  const local = `${day}T${twoDigits(hour)}${rest}`;
  const ahead = day ? -new Date(local).getTimezoneOffset() : NaN; // minutes
  if (Number.isNaN(ahead)) return text.trim();
  const minutes = Math.round(Math.abs(ahead));
  return `${local}${ahead < 0 ? "-" : "+"}${twoDigits(Math.floor(minutes / 60))}:${twoDigits(minutes % 60)}`;
}

/** Whether a typed time is yet to come. The broker takes such a time for now. */
export function isInTheFuture(text) {
  const time = withOffset(text);
  return (/^\d{12,16}$/.test(time) ? Number(time) : /^\d{4}-\d\d-\d\d/.test(time) && Date.parse(time)) > Date.now();
}

export function duration(seconds) {
  const [size, unit] = DURATIONS.find(([size]) => seconds >= size) ?? DURATIONS.at(-1);
  return `${count(Math.max(0, Math.floor(seconds / size)))} ${unit}`;
}

/** Nothing is rounded, since "every 1 min" would be wrong for 90 s. */
export function exactDuration(ms) {
  const parts = [];
  for (const [size, unit] of [...DURATIONS.map(([seconds, unit]) => [1000 * seconds, unit]), [1, "ms"]]) {
    if (ms >= size) parts.push(`${count(Math.floor(ms / size))} ${unit}`);
    ms %= size;
  }
  return parts.join(" ") || "0 s";
}

export function bytes(value) {
  const [size, unit] = SIZES.find(([size]) => value >= size) ?? SIZES.at(-1);
  return `${TENTHS.format(value / size)} ${unit}`;
}

export const since = (ms) => duration((Date.now() - ms) / 1000);
export const until = (ms) => duration((ms - Date.now()) / 1000);
