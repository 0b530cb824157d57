-- The start of the commit script: what every step may use. script.py joins the files in order.
-- KEYS: those named below, then whatever the steps name by position.
-- ARGV: the batch as JSON, then payloads that the steps name by position.

-- `batch.home` is the home slot, and is given only in the others. `batch.full` is why there is no room
-- for more messages, or false.
local batch = cjson.decode(ARGV[1])
-- A piece of a crossing has its own of these three.
local KEYS, ARGV, policies = KEYS, ARGV, batch.policies
local keys = {
  nodes = KEYS[1], lease = KEYS[2], lapsed = KEYS[3], queues = KEYS[4], due = KEYS[5],
  locks = KEYS[6], bindings = KEYS[7], bindings_log = KEYS[8], streams = KEYS[9], totals = KEYS[10],
  outboxes = KEYS[11], reserved = KEYS[12],
}

local clock = redis.call('TIME')
local microseconds = clock[1] * 1000000 + clock[2]
local now = math.floor(microseconds / 1000)

-- `now` is rounded down, and a wait must never end early.
local function after(delay)
  return now + delay + math.min(delay, 1)
end

-- One run moves about this much, so that no client keeps Redis from the others.
local SLICE_ITEMS, SLICE_BYTES = 512, 4 * 2 ^ 20

-- A step is {check = function(op, plan), run = function(op)}. `check` is optional, writes nothing, and
-- returns a reason to refuse; the checks of one unit share `plan`, a table for their notes. Scripts do
-- not roll back, so `run` must not fail once the checks have passed.
local steps = {}

local read = redis.call
local changed = false

local function write(...)
  changed = true
  return redis.call(...)
end

-- LPUSH or RPUSH items[first..last]. `unpack` fails at 8,000 values.
local function push(command, key, items, first, last)
  for from = first, last, 4000 do
    write(command, key, unpack(items, from, math.min(last, from + 3999)))
  end
end

-- What the node should hear of besides its steps' results: a list of {event, details...}.
local news = {}

local function report(...)
  news[#news + 1] = {...}
end

-- Lua would write large numbers with an exponent.
local function integer(number)
  return string.format('%d', number)
end

local function as_table(fields_and_values)
  local result = {}
  for i = 1, #fields_and_values, 2 do
    result[fields_and_values[i]] = fields_and_values[i + 1]
  end
  return result
end

-- Returns a reason to refuse if `key` holds another type.
local function wrong_type(key, wanted)
  local found = read('TYPE', key).ok
  if found ~= wanted and found ~= 'none' then
    return 'the Redis key ' .. key .. ' holds a ' .. found .. ', not a ' .. wanted
  end
end

-- How many items to read next, given those so far. Sizes are unknown beforehand, so it starts small.
local function next_chunk(chunk, items, bytes)
  return math.max(1, math.min(2 * chunk, 64, math.floor(SLICE_BYTES * items / (bytes + 1))))
end
