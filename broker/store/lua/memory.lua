-- The account of Redis's memory: what each destination holds, and whether it may have more. store/memory.py has the levels.
--
-- A destination is charged for every key that it owns. It may hold a few times the memory that is still free, so the
-- largest is refused first and there is always room for small ones. Before that, if the node is paging, the lanes that send
-- to a large queue are throttled. Sizes are estimates from a few samples, so they only ever refuse or delay, and never drop.
--
-- This module runs only in a batch that says `checks_memory`, or that has to do with pages or a stream's groups.

local batch, envelope, waiting = require('batch'), require('envelope'), require('waiting')

local call = redis.call
local memory = {}

local SAMPLES = 8
-- These are the bytes that Redis adds to an item of a list, and to a member of a sorted set or a field of a hash.
local LIST_OVERHEAD, TABLE_OVERHEAD = 16, 100
-- These are the bytes of one entry in each index.
local DEDUPE_ID, REPLACE_ID, TOMBSTONE, GROUP_FIELD, SEGMENT = 140, MEMORY.REPLACE_ID_BYTES, 130, 100, 500
local BUNDLE, STUB = 300, 20

local info = redis.pcall('INFO', 'memory')
local function figure(name)
  return type(info) == 'string' and tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0
end

local limit, used = figure('maxmemory'), figure('used_memory') - figure('mem_not_counted_for_evict')
for i = 1, #ARGV do
  used = used - #ARGV[i] -- These are freed when the batch ends.
end
used = used + (tonumber(call('HGET', KEYS[KEY.RESERVED], 'memory')) or 0)
batch.report(EVENT.MemoryUsed{used = used, limit = limit})

-- What a destination holds

-- Estimates the size of `length` items from a few at each end. `size_at(i)` gives the size of one, counted from the
-- front, or from the back if i is negative.
local function estimate(length, size_at)
  local seen, bytes = 0, 0
  while seen < math.min(length, SAMPLES) and bytes < batch.SLICE_BYTES do
    bytes = bytes + size_at(seen % 2 == 0 and seen / 2 or -(seen + 1) / 2)
    seen = seen + 1
  end
  return length * bytes / math.max(1, seen)
end

local function size_of_stream(key)
  local length = call('XLEN', key)
  if length == 0 then return 0 end
  local oldest, newest = call('XRANGE', key, '-', '+', 'COUNT', 1)[1], call('XREVRANGE', key, '+', '-', 'COUNT', 1)[1]
  return length * ((#table.concat(oldest[2]) + #table.concat(newest[2])) / 2 + LIST_OVERHEAD)
end

local function size_of_list(key, length)
  return estimate(length, function(i) return #call('LINDEX', key, i) + LIST_OVERHEAD end)
end

function memory.size_of_unsealed(list)
  return size_of_list(list.key, list.length - list.sealed)
end

-- Returns the size of the ready messages that are in Redis, and so not of those that are out in pages.
function memory.size_of_ready(queue)
  local size, page_size = 0, 0
  for _, list in ipairs(waiting.lists(queue)) do
    size = size + memory.size_of_unsealed(list)
    if list.sealed > 0 then page_size = require('segments').first(queue, list).most end
  end
  if page_size == 0 then return size end
  return size + page_size * call('ZCARD', queue:key('resident'))
end

-- Nobody sends to a dead-letter queue, so what it holds counts against the queues that have filled it.
local function size_of_dead_letters(queue)
  local key = queue:get('dead_bytes') and call('HGET', queue.meta, 'dead_letters')
  if not key then return 0 end
  local length = redis.pcall('LLEN', key)
  if type(length) ~= 'number' then return 0 end
  local size = math.min(queue:get('dead_bytes'), math.floor(size_of_list(key, length)))
  queue:set('dead_bytes', size > 0 and size or nil)
  return size
end

-- Pending messages are taken to be of the `usual` size.
local function size_of_pending(queue, usual)
  return math.min(queue:pending() * usual, call('HLEN', queue.holders) * batch.settings().prefetch_size)
end

-- Returns the size of the delayed messages, or with `retries_only`, of those among them that have been delivered before.
local function size_of_delayed(queue, retries_only)
  return estimate(call('ZCARD', queue.delayed), function(i)
    local _, item = require('delayed').split(call('ZRANGE', queue.delayed, i, i)[1])
    if retries_only and not envelope.was_delivered(item) then return 0 end
    return #item + TABLE_OVERHEAD
  end)
end

-- Ids whose window has ended are removed as new ones come, so they are not counted.
function memory.size_of_dedupe_ids(key)
  local count = redis.pcall('ZCOUNT', key, batch.now, '+inf')
  return type(count) == 'number' and count * DEDUPE_ID or 0
end

local function size_of_replace_ids(queue)
  local waiting_ids = call('HLEN', queue:key('replaceable')) + call('ZCARD', queue:key('namesakes'))
  return (waiting_ids + call('HLEN', queue:key('held'))) * REPLACE_ID + call('ZCARD', queue:key('tombstones')) * TOMBSTONE
end

local function size_of_bookkeeping(queue)
  local size = (call('HLEN', queue.groups) + call('HLEN', queue:key('retrying'))) * GROUP_FIELD
  local counts = queue.numbers.stubs and require('stubs').key(queue)
  if counts then size = size + call('HLEN', counts) * BUNDLE + queue:get('stubs') * STUB end
  if not queue.numbers.sealed then return size end
  return size + call('HLEN', require('segments').state_of(queue).entries) * SEGMENT
end

local DEDUPE_REMEDY = 'most of that is dedupe-ids, which are kept for dedupe_window'

-- Returns all that a queue or stream holds, and what would make that less.
local function holdings(queue, stream, usual)
  local seen = batch.slot_key('seen') .. ':{' .. string.match(queue:tag(), '^[^}]*') .. (stream and '}:stream' or '}:queue')
  local dedupe_ids = memory.size_of_dedupe_ids(seen) + memory.size_of_dedupe_ids(seen .. ':capped')
  local rest, remedy
  if stream then
    rest = size_of_stream(stream)
    remedy = 'reading a stream frees nothing, so purge it, or give it a max_length or a message_ttl'
  else
    local replace_ids = size_of_replace_ids(queue)
    rest = memory.size_of_ready(queue) + size_of_pending(queue, usual) + size_of_delayed(queue) + size_of_dead_letters(queue)
      + size_of_bookkeeping(queue) + replace_ids
    remedy = 'consumers can drain it'
    if 2 * replace_ids > rest then remedy = 'most of that is its replace-ids, which are never paged; ' .. remedy end
  end
  return math.min(used, rest + dedupe_ids), dedupe_ids > rest and DEDUPE_REMEDY or remedy
end

-- Whether a page may come back

-- What leaves a page for a consumer, or for a retry, cannot be paged out again. So the next page waits while too much
-- has. A queue that holds little of that may always have its first, however full others have made Redis.
function memory.has_room_for_page(queue, segment, is_first)
  if limit == 0 then return true end
  local pending = size_of_pending(queue, segment.size / segment.span)
  if pending > math.max(segment.size, 2 * (MEMORY.HOLD_BACK_PAGES * limit - used)) then return false end
  if not memory.is_nearly_full() then return true end
  return is_first and size_of_delayed(queue, true) + size_of_dead_letters(queue) <= segment.size
end

-- Returns how many bytes of a stream's entries one of its groups may bring into its queue, where they take room a second
-- time. A group that holds little may always have some.
function memory.room_for_entries(queue, stream)
  if limit == 0 then return math.huge end
  local count = queue:pending() + waiting.length(queue)
  local held = count > 0 and count * size_of_stream(stream) / math.max(1, call('XLEN', stream)) or 0
  return math.max(MEMORY.HOLD_BACK_PAGES * limit - used, MEMORY.SMALL * limit - held, 0)
end

function memory.note_growth(size)
  used = used + size
end

function memory.is_nearly_full()
  return limit > 0 and used > MEMORY.NEARLY_FULL * limit
end

-- Whether a destination may have more

local lanes = {} -- Each has the queues that it sends to, and their `size` together.

-- Has the node hold the lane until the page store has caught up, unless its queues are small.
-- Returns true if the work is in a section, which has no lane, and so has to come again as units.
local function throttle(queue, size)
  local lane = lanes[batch.lane or -1] or {size = 0}
  lanes[batch.lane or -1] = lane
  if lane.is_throttled or queue.policy.raw then return false end
  if not queue.numbers.sealed then
    if not lane[queue] then lane.size = lane.size + memory.size_of_ready(queue) + size_of_dead_letters(queue) end
    lane[queue], lane.size = true, lane.size + size
    if lane.size <= MEMORY.SMALL * limit then return false end
  end
  if not batch.lane then return true end
  lane.is_throttled = true
  batch.report(EVENT.Throttled{lane = batch.lane, tag = queue:tag()})
  return false
end

-- A destination that makes room for each new message by dropping an old one does not grow.
local function is_at_its_cap(queue, stream)
  local policy = queue.policy
  if stream then return policy.keep_length and call('XLEN', stream) >= policy.keep_length end
  if not policy.max_length or policy.overflow == 'reject' or policy.overflow_rule then return false end
  return waiting.length(queue) >= policy.max_length
end

local function megabytes(bytes)
  return string.format('%.1f MB', math.max(0, bytes) / 1e6)
end

local current, growth = nil, 0 -- These are the plan of the unit that is being checked, and what that would add.

-- Returns how much Redis would use with `size` more bytes from the unit that has this plan.
local function used_after(size, plan)
  if plan ~= current then current, used, growth = plan, used + growth, 0 end
  return used + growth + size
end

-- Returns the most that one destination may hold when Redis uses this much.
local function share_at(after)
  if after > limit then return 0 end
  return math.max(MEMORY.TIMES_FREE * (MEMORY.USABLE * limit - after), MEMORY.SMALL * limit)
end

-- Enters `size` more bytes in the account, or returns a reason to refuse them. `owner` has the `name` that is charged,
-- the `most` that it may hold, and `holdings`, a function that is called only if that could be too much.
local function charge(owner, size, after)
  local held, remedy = 0, nil
  if owner.most < after then held, remedy = owner.holdings() end
  if held + size <= owner.most then
    growth = growth + size
    return nil
  end
  local needed = growth + size
  growth = 0
  if needed > held then
    return CODE.FULL .. 'Redis is full (maxmemory) for what this frame would store, which is at least ' .. megabytes(needed)
      .. ' with its copies: ' .. megabytes(used) .. ' of ' .. megabytes(limit) .. ' are in use'
  end
  return CODE.FULL .. 'Redis is full (maxmemory) for ' .. owner.name .. ', which holds about ' .. megabytes(held)
    .. ' of the ' .. megabytes(limit) .. (owner.has_dead_letters and ' with its dead letters' or '')
    .. '; smaller destinations go on, and ' .. remedy
end

-- Returns a reason to refuse to add items[op.first..op.last] to a queue or stream.
function memory.check(queue, items, op, plan)
  if limit == 0 then return nil end
  queue = require('admission').follow_alias(queue)
  local stream = require('lifecycle').is_stream(queue) and require('streams').key(queue)
  local count = op.last - op.first + 1
  local size = LIST_OVERHEAD * count
  for i = op.first, op.last do
    size = size + #items[i]
  end
  local after = used_after(size, plan)
  if not stream and batch.settings().is_paging and after > MEMORY.THROTTLE * limit and throttle(queue, size) then
    return CODE.FULL .. 'the lane has to be throttled'
  end
  local most = share_at(after)
  local is_delayed = op.delay or op.at -- A message that waits pushes out no other.
  if most >= after or after <= limit and not is_delayed and is_at_its_cap(queue, stream) then
    growth = growth + size
    return nil
  end
  return charge({
    name = queue:name(), most = most, has_dead_letters = queue:get('dead_bytes'),
    holdings = function() return holdings(queue, stream, size / count) end,
  }, size, after)
end

-- Returns a reason to refuse to remember more dedupe ids in `key`. Nothing else checks that for a topic, or for a message
-- that is `on_allowance`: its sender has freed the room for the message, but not for the id.
function memory.check_dedupe_ids(key, name, count, on_allowance, plan)
  if limit == 0 then return nil end
  local after = used_after(count * DEDUPE_ID, plan)
  local most = math.max(share_at(after), on_allowance and MEMORY.SMALL_ON_ALLOWANCE * limit or 0)
  return charge({
    name = name, most = most,
    holdings = function() return memory.size_of_dedupe_ids(key), DEDUPE_REMEDY end,
  }, count * DEDUPE_ID, after)
end

-- Returns a reason to refuse to let the hash of retained messages grow by `size`. They are charged together.
function memory.check_retained(key, size, plan)
  if limit == 0 then return nil end
  local after = used_after(size, plan)
  return charge({
    name = 'the set of retained messages', most = share_at(after),
    holdings = function()
      local held = estimate(call('HLEN', key), function()
        return #call('HRANDFIELD', key, 1, 'WITHVALUES')[2] + TABLE_OVERHEAD
      end)
      return held, 'an empty retained message clears that of its topic'
    end,
  }, size, after)
end

-- Returns how large the ring of events may be, given its setting and its present size. It does not grow in a Redis that is
-- filling, where messages need the room.
function memory.room_for_trace(most, size)
  if limit == 0 then return most end
  return math.min(most, MEMORY.TRACE * limit, used < MEMORY.ROOMY * limit and math.huge or size)
end

return memory
