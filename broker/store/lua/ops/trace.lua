-- The ops on the ring of events. See queries/trace_ring.py.
--
-- Each op has `chunks`, the place of the list's key, whose oldest chunk is on the left; and `sizes`, that of a hash with the
-- list's `bytes` and how many chunks have been `dropped` from it. A chunk's number counts those too, and so never changes.
-- The hash also has the digests of the latest chunks, in at most 256 `recent:` fields, by which a repeat is known.

local batch, common = require('batch'), require('common')

local call = redis.call
local ops = {}

local READ_AT_ONCE = 2 ^ 18 -- bytes

local function check(op, scope)
  return common.wrong_type(scope.keys[op.chunks], 'list') or common.wrong_type(scope.keys[op.sizes], 'hash')
end

-- add_trace: add a chunk, and drop the oldest while the ring is too large.
-- It leaves the lease's serial number alone, so that a lost reply costs no consumer its connection. So it may run twice.
-- op: chunk, its place; most, the ring's size in bytes if Redis has the memory.
ops.add_trace = {check = check}

function ops.add_trace.run(op, scope)
  local key, sizes, chunk = scope.keys[op.chunks], scope.keys[op.sizes], scope.args[op.chunk]
  local digest = redis.sha1hex(chunk)
  local recent = 'recent:' .. string.sub(digest, 1, 2)
  if call('HGET', sizes, recent) == digest then return end
  local is_first = call('RPUSH', key, chunk) == 1 -- An operator may have deleted the list to free its memory.
  local before = is_first and 0 or tonumber(call('HGET', sizes, 'bytes')) or 0
  local most, bytes, dropped = require('memory').room_for_trace(op.most, before), before + #chunk, 0
  while bytes > most and dropped < 4 * batch.SLICE_ITEMS do
    local oldest = call('LINDEX', key, 0)
    call('LTRIM', key, 1, -1)
    bytes, dropped = oldest and bytes - #oldest or 0, dropped + 1
  end
  call('HSET', sizes, 'bytes', common.integer(bytes), recent, digest)
  if dropped > 0 then call('HINCRBY', sizes, 'dropped', dropped) end
end

-- read_trace: read the newest chunks, or those just before one.
-- op: before, a chunk's number.
-- Returns a TraceSlice.
ops.read_trace = {check = check}

function ops.read_trace.run(op, scope)
  local key, dropped = scope.keys[op.chunks], tonumber(call('HGET', scope.keys[op.sizes], 'dropped')) or 0
  local length = call('LLEN', key)
  local to, parts, count, bytes, at_once = math.min(op.before and op.before - dropped or length, length), {}, 0, 0, 1
  while to > 0 and bytes < READ_AT_ONCE do
    local from = math.max(0, to - at_once)
    table.insert(parts, 1, table.concat(call('LRANGE', key, from, to - 1)))
    count, bytes, to = count + to - from, bytes + #parts[1], from
    at_once = math.max(1, math.min(4 * at_once, 128, math.floor(READ_AT_ONCE * count / (4 * bytes + 1))))
  end
  return RECORD.TraceSlice{lines = table.concat(parts), start = dropped + to, dropped = dropped}
end

return ops
