-- Shares a filling Redis among destinations. It runs only in a batch whose request says `weigh`.
--
-- A destination may hold four times the memory that is still free, and a tenth of the limit does not count as free.
-- So the largest is refused first, at 72% if it is alone, and there is always room for small ones.

local batch, waiting = require('batch'), require('waiting')

local call = redis.call
local memory = {}

local SHARE, USABLE, SMALL = 4, 0.9, 1 / 256
local OVERHEAD = 16 -- bytes that Redis adds to an item
local SAMPLES = 4 -- from each end

local info = redis.pcall('INFO', 'memory')
local function figure(name)
  return type(info) == 'string' and tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0
end

local limit, used = figure('maxmemory'), figure('used_memory') - figure('mem_not_counted_for_evict')
for i = 1, #ARGV do
  used = used - #ARGV[i] -- These are freed when the batch ends.
end
batch.report('memory', used, limit)

-- `size_at(i)` gives the size of an item counted from the front, or if i is negative from the back.
local function estimate(length, size_at)
  local seen, bytes = 0, 0
  while seen < math.min(length, 2 * SAMPLES) and bytes < batch.SLICE_BYTES do
    seen, bytes = seen + 1, bytes + size_at(seen % 2 == 0 and seen / 2 or -(seen + 1) / 2) + OVERHEAD
  end
  return length * bytes / math.max(1, seen)
end

local function size_of_stream(key)
  return estimate(math.min(2, call('XLEN', key)), function(i)
    local entry = i < 0 and call('XREVRANGE', key, '+', '-', 'COUNT', 1) or call('XRANGE', key, '-', '+', 'COUNT', 1)
    return #table.concat(entry[1][2])
  end) * math.max(1, call('XLEN', key) / 2)
end

local function size_of_queue(queue)
  local size = estimate(call('ZCARD', queue.delayed), function(i) return #call('ZRANGE', queue.delayed, i, i)[1] end)
  for _, list in ipairs(waiting.lists(queue)) do
    size = size + estimate(list.length, function(i) return #call('LINDEX', list.key, i) end)
  end
  return math.min(size, used)
end

-- One that makes room for each new message by dropping an old one does not grow.
local function is_at_its_cap(queue, stream)
  if stream then return queue.policy.keep_length and call('XLEN', stream) >= queue.policy.keep_length end
  local cap = queue.policy.max_length or queue:get('max_length')
  return cap and queue.policy.overflow ~= 'reject' and waiting.length(queue) >= cap
end

local function megabytes(bytes)
  return string.format('%.1f MB', math.max(0, bytes) / 1e6)
end

local current, growth = nil, 0 -- the plan of the unit that is being checked, and what that would add

-- Returns a reason to refuse to add items[first..last] to a queue, or to the stream with this key.
function memory.check(queue, items, first, last, plan, stream)
  if limit == 0 then return end
  if plan ~= current then current, used, growth = plan, used + growth, 0 end
  local size = OVERHEAD * (last - first + 1)
  for i = first, last do
    size = size + #items[i]
  end
  local after = used + growth + size
  local allowed = after <= limit and math.max(SHARE * (USABLE * limit - after), SMALL * limit) or 0
  local held = allowed < after and (stream and size_of_stream(stream) or size_of_queue(queue)) or 0
  if held + size <= allowed or after <= limit and is_at_its_cap(queue, stream) then
    growth = growth + size
    return
  end
  local needed = growth + size
  growth = 0
  if needed > held then
    return 'Redis is full (maxmemory) for what this frame would store, which is at least ' .. megabytes(needed)
      .. ' with its copies: ' .. megabytes(used) .. ' of ' .. megabytes(limit) .. ' are in use'
  end
  local name = queue.policy.name or string.gsub(string.gsub(queue:tag(), '^[^~]', '~queue/%0'), '^~', '/')
  return 'Redis is full (maxmemory) for ' .. name .. ', which holds about ' .. megabytes(held) .. ' of the '
    .. megabytes(limit) .. '; smaller destinations go on, and consumers can drain it'
end

return memory
