-- One queue's keys, its policy, and the numbers in its meta hash, which store/meta.py lists. waiting.lua has its messages.
--
-- The numbers that most batches need are read with one command, and the counters are written with one,
-- at the end. So counting cannot fail between one move of a message and the next.

local batch = require('batch')

local call, write, now = redis.call, batch.write, batch.now
local Queue, opened, NO_POLICY = {}, {}, {}
Queue.__index = Queue

local SAMPLE_MS = 5000

-- Returns the queue whose keys begin at the place `at`. Its policy comes from `_rules_for_script` in ops/batch.py.
function Queue.open(scope, at)
  local keys = scope.keys
  local ready = keys[at + QUEUE_KEY.READY]
  if opened[ready] then return opened[ready] end
  local meta = keys[at + QUEUE_KEY.META]
  local found = redis.pcall('HMGET', meta, 'created', 'sampled', 'enqueued', 'dispatched', 'acked', 'shift:4', 'closing',
    'paused', 'has_priorities', 'blanks', 'sealed', 'bytes_cover', 'stubs', 'metered', 'budgeted', 'version')
  local created, sampled, enqueued, dispatched, acked, shift, closing,
    paused, has_priorities, blanks, sealed, bytes_cover, stubs, metered, budgeted, version = unpack(found)
  local policy = scope.policies and scope.policies[tostring(at)] or NO_POLICY
  local queue = setmetatable({
    scope = scope, ready = ready, meta = meta, policy = policy, has_policy = policy ~= NO_POLICY,
    holders = keys[at + QUEUE_KEY.HOLDERS], delayed = keys[at + QUEUE_KEY.DELAYED],
    demand = keys[at + QUEUE_KEY.DEMAND], groups = keys[at + QUEUE_KEY.GROUPS],
    is_damaged = found.err, counted = {}, arriving = 0, budgeted = budgeted,
    traced = scope.traced and scope.traced[tostring(at)],
    -- A field is false if the hash lacks it, and nil if it has not been read.
    numbers = {
      created = created, sampled = sampled, enqueued = enqueued, dispatched = dispatched, acked = acked, ['shift:4'] = shift,
      closing = closing, paused = paused, has_priorities = has_priorities, blanks = blanks, sealed = sealed,
      bytes_cover = bytes_cover, stubs = stubs, metered = metered,
    },
  }, Queue)
  opened[ready] = queue
  if budgeted or policy.budget_charges then batch.has_meters = true end
  if (version or nil) ~= policy.version and not found.err then require('definition').report(queue) end
  return queue
end

-- Returns the text between the outer braces of its keys, by which nodes and indexes name it.
function Queue:tag()
  return string.match(self.ready, '{(.*)}$')
end

-- Returns its name as clients spell it, for messages to them.
function Queue:name()
  if self.policy.name then return self.policy.name end
  local tag = self:tag()
  return string.sub(tag, 1, 1) == '~' and '/' .. string.sub(tag, 2) or '/queue/' .. tag
end

-- Returns one of the keys that few queues have, and that are therefore not declared. It is in the same slot.
function Queue:key(kind)
  local from, to = string.find(self.meta, ':meta:{', 1, true)
  return string.sub(self.meta, 1, from) .. kind .. string.sub(self.meta, to - 1)
end

-- Returns a number from the meta hash, or nil.
function Queue:get(field)
  local value = self.numbers[field]
  if value == nil then
    value = call('HGET', self.meta, field)
    self.numbers[field] = value
  end
  return value and tonumber(value) or nil
end

-- Writes a number to the meta hash at once. With nil, it removes the field.
function Queue:set(field, value)
  if value == self:get(field) then return end
  if value then write('HSET', self.meta, field, value) else write('HDEL', self.meta, field) end
  self.numbers[field], self.counted[field] = value or false, nil
end

-- Adds to a number of the meta hash, which is written when the batch ends. Returns the total.
function Queue:count(counter, amount)
  local total = (tonumber(self.numbers[counter]) or self:get(counter) or 0) + amount
  self.numbers[counter], self.counted[counter] = total, total
  return total
end

-- Returns how many of its messages are with consumers.
function Queue:pending()
  local pending = 0
  for _, counter in ipairs(META.PENDING_GAINS) do
    pending = pending + (self:get(counter) or 0)
  end
  for _, counter in ipairs(META.PENDING_LOSSES) do
    pending = pending - (self:get(counter) or 0)
  end
  return pending
end

function Queue:save_counters()
  if self.numbers.bytes_cover and (self.is_stale or not self.policy.counts_bytes) then require('byte_count').forget(self) end
  local fields, length = {}, 0
  for counter, total in pairs(self.counted) do
    fields[length + 1], fields[length + 2], length = counter, total, length + 2
  end
  if length > 0 and not self.is_damaged then write('HSET', self.meta, unpack(fields)) end
end

function Queue.each()
  return pairs(opened)
end

-- Notes the counters now and then while the queue is busy. Rates are measured from the note
-- before last. Call it before counting.
function Queue:sample()
  local last = tonumber(self.numbers.sampled) or 0
  if now >= last and now < last + SAMPLE_MS then return end
  local was_quiet = math.abs(now - last) > 2 * SAMPLE_MS
  -- The note is written with the counters, in one command, since a seldom-used queue makes one for each message.
  local function note(field, value)
    self.numbers[field], self.counted[field] = value, value
  end
  note('earlier', was_quiet and now - SAMPLE_MS or last)
  note('sampled', now)
  for _, counter in ipairs({'enqueued', 'acked'}) do
    local total = self:get(counter) or 0
    note('earlier:' .. counter, was_quiet and total or self:get('sampled:' .. counter) or 0)
    note('sampled:' .. counter, total)
  end
end

-- Asks for the `tend` op to run on this queue no later than `time`.
function Queue:tend_by(time)
  if self.tended_by and self.tended_by <= time then return end
  self.tended_by = time
  write('ZADD', KEYS[KEY.DUE], 'LT', time, self:tag())
  batch.report(EVENT.Due{wait_ms = time - now})
end

-- Tells the node that the queue has something for its consumers. It is for changes that the node could not foresee.
function Queue:report_filled()
  if not self.filled then batch.report(EVENT.Filled{tag = self:tag()}) end
  self.filled = true
end

return Queue
