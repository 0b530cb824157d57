-- What every module may use: the request, the time, and the ways to read, write and report.
-- KEYS: the slot's common keys, and then whatever the request names by position.
-- ARGV: the request as JSON, then payloads that it names by position, and last the node's settings as JSON.
-- script.py supplies `require`, and replaces the names in capitals, such as KEY and RECORD, with values from Python.

local call, request, clock = redis.call, cjson.decode(ARGV[1]), redis.call('TIME')
local microseconds = clock[1] * 1000000 + clock[2]

local batch = {
  -- `full` is why there is no room for more messages, if there is none, and `lacks_memory` says that it is not for
  -- want of disk. commit.lua has the other fields.
  request = request,
  -- What places in an op refer to. A prepared part of a two-phase commit has a scope of its own.
  scope = {keys = KEYS, args = ARGV, policies = request.policies, traced = request.traced},
  microseconds = microseconds,
  now = math.floor(microseconds / 1000),
  changed = false,
  news = {}, -- This is what the node should hear of besides its results. records.py lists the kinds.
  -- One step moves about this much, so that no client keeps Redis from the others.
  SLICE_ITEMS = 512,
  SLICE_BYTES = 4 * 2 ^ 20,
  PAGE_WAIT_MS = 1000, -- A chore that needs a page asks again after this long, in case its node has died.
}

function batch.write(...)
  batch.changed = true
  return call(...)
end

function batch.report(event)
  batch.news[#batch.news + 1] = event
end

-- Returns the name of one of the slot's keys that batches do not declare.
function batch.slot_key(role)
  local namespace, slot = string.match(KEYS[KEY.DUE], '^(.*):due(.*)$')
  return namespace .. ':' .. role .. slot
end

-- Returns why nothing may be stored, if that is so. What is `on_allowance` needs no memory, because its connection is
-- taking at least as much out of Redis. It still needs disk.
function batch.check_not_full(on_allowance)
  if on_allowance and request.lacks_memory then return nil end
  return request.full and CODE.FULL .. request.full
end

-- Returns a reason to refuse an op that would add items[op.first..op.last] to a queue or stream.
function batch.check_memory(queue, items, op, plan)
  local refusal = batch.check_not_full(op.on_allowance)
  if refusal or op.on_allowance or not request.checks_memory then return refusal end
  return require('memory').check(queue, items, op, plan)
end

-- Returns the node's settings, which most batches do not need.
-- `home` is the home slot of a cluster, and is given only in the others. `slot` is the batch's own.
function batch.settings()
  batch.decoded = batch.decoded or cjson.decode(ARGV[#ARGV])
  return batch.decoded
end

-- Returns what `action` does, or why it failed: a key that someone has damaged should fail one client,
-- and not the whole batch.
function batch.attempt(action, ...)
  local ran, outcome = pcall(action, ...)
  if ran then return outcome end
  return TEXT.FAILED_PARTWAY .. (type(outcome) == 'table' and outcome.err or outcome)
end

return batch
