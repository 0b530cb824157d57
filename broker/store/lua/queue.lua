-- One queue's keys, its counters, and its life from creation to deletion. ready.lua, fates.lua and
-- limits.lua give it further methods.

local Queue = {}
Queue.__index = Queue
do
  local opened = {}

  -- The queue whose keys begin at KEYS[at], in the order of QueueKeys in keys.py.
  function Queue.open(at)
    opened[at] = opened[at] or setmetatable({
      at = at,
      policy = policies[tostring(at)] or {}, -- see Batch.queue in batch.py
      ready = KEYS[at],
      holders = KEYS[at + 1],
      delayed = KEYS[at + 2],
      meta = KEYS[at + 3],
      demand = KEYS[at + 4],
      groups = KEYS[at + 5],
      arriving = 0, -- see arrivals.lua
      tag = string.match(KEYS[at], '{(.*)}$'),
    }, Queue)
    return opened[at]
  end

  -- For when places in KEYS change their meaning.
  function Queue.forget_all()
    arrivals.store_all()
    opened = {}
  end
end

-- A number from the meta hash, or nil.
function Queue:get(field)
  return tonumber(read('HGET', self.meta, field))
end

-- It cannot fail, so that no step stops between moving a message and counting it. A counter that
-- someone has damaged starts again.
function Queue:count(counter, amount)
  changed = true
  local total = redis.pcall('HINCRBY', self.meta, counter, integer(amount))
  if type(total) == 'number' then return total end
  write('HSET', self.meta, counter, integer(amount))
  return amount
end

-- What the meta hash says of the queue's shape, read once.
function Queue:declared()
  if not self.shape then
    local found = read('HMGET', self.meta, 'ranked', 'max_length', 'ttl', 'sampled', 'created', 'bound')
    self.shape = {ranked = found[1], max_length = tonumber(found[2]), ttl = tonumber(found[3]),
      sampled = tonumber(found[4]) or 0, created = found[5], bound = found[6]}
  end
  return self.shape
end

function Queue:declare(field, value)
  if self:declared()[field] ~= value then write('HSET', self.meta, field, integer(value)) end
  self.shape, self.known_lists = nil, nil
end

local SAMPLE_MS = 5000

-- While a queue is busy, its counters are noted now and then, and rates are measured from the note
-- before last. Call it before counting.
function Queue:sample()
  local last = self:declared().sampled
  if math.abs(now - last) < SAMPLE_MS then return end
  local found = read('HMGET', self.meta, 'enqueued', 'acked', 'sampled:enqueued', 'sampled:acked')
  local enqueued, acked, was_quiet = found[1] or 0, found[2] or 0, math.abs(now - last) > 2 * SAMPLE_MS
  write('HSET', self.meta, 'sampled', integer(now), 'sampled:enqueued', enqueued, 'sampled:acked', acked,
    'earlier', integer(was_quiet and now - SAMPLE_MS or last),
    'earlier:enqueued', was_quiet and enqueued or found[3], 'earlier:acked', was_quiet and acked or found[4])
  self.shape.sampled = now
end

function Queue:is_stream()
  return self.policy.stream ~= nil and not self.policy.group
end

-- Lists it at home, or with `totals` strikes it off.
function Queue:index(totals)
  post.to_home({op = 'index', tag = self.tag, stream = self:is_stream(), totals = totals})
end

local index_problem

local function check_indexes()
  if index_problem == nil then
    index_problem = wrong_type(keys.queues, 'zset') or wrong_type(keys.due, 'zset')
      or wrong_type(keys.streams, 'zset') or false
  end
  return index_problem
end

-- Returns a reason to refuse. Ready lists are public, so another program may have misused a key.
function Queue:check()
  if not self.checked then
    self.checked = true
    self.problem = wrong_type(self.meta, 'hash') or wrong_type(self.delayed, 'zset')
      or wrong_type(self.holders, 'hash') or wrong_type(self.demand, 'hash') or check_indexes()
    for _, list in ipairs(self.problem and {} or self:lists_so_far()) do
      self.problem = self.problem or wrong_type(list.key, 'list')
    end
    local overflow = self.policy.overflow_burial and self.policy.overflow_burial.queue
    self.problem = self.problem or type(overflow) == 'number' and Queue.open(overflow):check()
  end
  return self.problem
end

-- Lists the queue in the index if it is new. A virtual topic's queue collects from then on.
function Queue:enrol()
  if self.policy.routes and not self:declared().bound then
    self:declare('bound', 1)
    bindings.save(self.tag, self.policy.routes, true)
  end
  if self:declared().created then return end
  self:declare('created', now)
  self:index()
  report('created', self.tag)
  if self.policy.expire_after then self:tend_by(now + self.policy.expire_after) end
end

-- Asks for the `tend` step to run on this queue no later than `time`.
function Queue:tend_by(time)
  if self.tended_by and self.tended_by <= time then return end
  self.tended_by = time
  write('ZADD', keys.due, 'LT', integer(time), self.tag)
  report('due', time - now)
end

-- Notes that a ready message expires at `time`; 0 is never.
function Queue:note_expiry(time)
  if time > 0 and time < (self:get('expires') or math.huge) then
    write('HSET', self.meta, 'expires', integer(time))
    self:tend_by(math.max(time, self:get('sweep_after') or 0))
  end
end

function Queue:note_use()
  if self.used then return end
  self.used = true
  write('HSET', self.meta, 'used', integer(now))
end

local TOTALS = {'enqueued', 'dispatched', 'acked', 'returned', 'retried', 'dead_lettered', 'expired', 'dropped',
  'moved', 'trimmed', 'missed'}

-- Only for a queue with no holders. Its counters, and whatever it still holds, go to the broker's totals.
function Queue:delete()
  local left = self:length() + read('ZCARD', self.delayed)
  if left > 0 then self:count('dropped', left) end
  local totals, created = {}, self:get('created')
  for i, total in ipairs(self.policy.system and {} or read('HMGET', self.meta, unpack(TOTALS))) do
    totals[TOTALS[i]] = total or nil
  end
  if created or next(totals) or not batch.home then self:index(totals) end
  if created then report('deleted', self.tag) end
  for _, list in ipairs(self:lists()) do
    write('UNLINK', list.key)
  end
  write('UNLINK', self.delayed, self.meta, self.groups)
  write('ZREM', keys.due, self.tag)
  self.tended_by, self.shape, self.known_lists, self.used = nil, nil, nil, nil
  self.deleted = true
end

-- The check of a step, or a burial, that needs only its `queue` to be sound, if it has one here.
local function check_queue(op)
  return type(op.queue) == 'number' and Queue.open(op.queue):check()
end

-- The holders hash has a number of consumers for each pending list, or "closing".
local function is_open(queue, holder)
  return tonumber(read('HGET', queue.holders, holder)) ~= nil
end

local function lease_of(holder)
  return string.match(holder, '^[^.]*')
end
