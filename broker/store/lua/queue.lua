-- One queue's keys, and the ways in and out of its ready lists.
--
-- A queue has one ready list, or once it is `ranked`, one for each priority. Position 0 of a list is
-- its front. A list's `shift` counts removals less additions at the front, so position + shift is a
-- bookmark that survives other consumers. `rewinds` rises when what lies before a bookmark may be new.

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

function Queue:count(counter, amount)
  return write('HINCRBY', self.meta, counter, amount)
end

-- What the meta hash says of the queue's shape, read once.
function Queue:declared()
  if not self.shape then
    local found = read('HMGET', self.meta, 'ranked', 'max_length', 'ttl', 'sampled', 'created')
    self.shape = {ranked = found[1], max_length = tonumber(found[2]), ttl = tonumber(found[3]),
      sampled = tonumber(found[4]) or 0, created = found[5]}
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
  if now - last < SAMPLE_MS then return end
  local found = read('HMGET', self.meta, 'enqueued', 'acked', 'sampled:enqueued', 'sampled:acked')
  local enqueued, acked, was_quiet = found[1] or 0, found[2] or 0, now - last > 2 * SAMPLE_MS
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

-- The ready lists in the order of delivery, each {key, rank}. They may lack this batch's arrivals.
function Queue:lists_so_far()
  if not self.known_lists then
    self.known_lists = {{key = self.ready, rank = envelope.DEFAULT_PRIORITY}}
    if self:declared().ranked then
      for rank = 9, 0, -1 do
        self.known_lists[10 - rank] = {key = KEYS[self.at + 6 + rank], rank = rank}
      end
    end
  end
  return self.known_lists
end

function Queue:lists()
  arrivals.store(self)
  return self:lists_so_far()
end

function Queue:list_of_rank(rank)
  local lists = self:lists()
  return #lists > 1 and lists[10 - rank] or lists[1]
end

-- A queue stays ranked until it is deleted, so that a change of policy strands nothing.
function Queue:rank()
  if #self:lists() == 1 then self:declare('ranked', 1) end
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
  end
  return self.problem
end

function Queue:length()
  local length = self.arriving
  for _, list in ipairs(self:lists_so_far()) do
    length = length + read('LLEN', list.key)
  end
  return length
end

-- Nothing is handed out while a pending list is half requeued, or newer messages would overtake older.
function Queue:available()
  local closing, paused = unpack(read('HMGET', self.meta, 'closing', 'paused'))
  return not paused and (closing or '0') == '0' and self:length() or 0
end

function Queue:shift(list)
  return self:get('shift:' .. list.rank) or 0
end

function Queue:note_removed(list, count)
  if count ~= 0 then self:count('shift:' .. list.rank, count) end
end

function Queue:rewind()
  if not self.rewound then self:count('rewinds', 1) end
  self.rewound = true
  self:report_filled()
end

-- Lists the queue in the index if it is new.
function Queue:enrol()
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

-- For additions that the node could not foresee, so that its own consumers are served.
function Queue:report_filled()
  if not self.filled then report('filled', self.tag) end
  self.filled = true
end

function Queue:note_use()
  if self.used then return end
  self.used = true
  write('HSET', self.meta, 'used', integer(now))
end

-- A raw queue holds bare bodies. One that could pass for an envelope keeps its own.
function Queue:as_stored(item)
  local body = self.policy.raw and envelope.body(item)
  return body and not envelope.has_signature(body) and body or item
end

-- Puts an item at the front, as the next of its priority to be delivered.
function Queue:put_back(item)
  item = self:as_stored(item)
  self:weigh(item, 1)
  local list = self:list_of_rank(envelope.priority(item))
  write('RPUSH', list.key, item)
  self:note_removed(list, -1)
  self:note_expiry(envelope.expiry(item))
  self:rewind()
end

-- A sequence number leads the member, so that equal bodies stay distinct and equal times keep order.
function Queue:delay(item, time)
  local sequence = string.format('%016x', self:count('sequence', 1))
  write('ZADD', self.delayed, integer(time), sequence .. item)
  self:weigh_delayed(item, 1)
  self:tend_by(time)
end

local function split_delayed(member)
  return tonumber(string.sub(member, 1, 16), 16), string.sub(member, 17)
end

-- The index in the delayed set of the first member that is not before this time and sequence number.
function Queue:delayed_place(due, sequence)
  local low = read('ZCOUNT', self.delayed, '-inf', '(' .. integer(due))
  local high = read('ZCOUNT', self.delayed, '-inf', integer(due))
  while low < high do
    local middle = math.floor((low + high) / 2)
    local found = split_delayed(read('ZRANGE', self.delayed, middle, middle)[1])
    if found < sequence then low = middle + 1 else high = middle end
  end
  return low
end

-- Removes the items at these positions, which are in rising order.
function Queue:remove(list, positions)
  local count = #positions
  if count == 0 then return end
  if positions[count] == count - 1 then
    write('LTRIM', list.key, 0, -1 - count)
  else
    for _, position in ipairs(positions) do
      write('LSET', list.key, -1 - position, envelope.BLANK)
    end
    local nearer_the_back = read('LLEN', list.key) - positions[1] < positions[count]
    write('LREM', list.key, nearer_the_back and count or -count, envelope.BLANK)
  end
  self:note_removed(list, count)
end

-- Adds an envelope that another queue has let go of to the back of the queue that an op names as `at`.
function Queue.pass_on(at, item, expires, awaited)
  if is_far(at) then return post.to_queue({op = 'append', queue = at, expires = expires}, {item}, 1, 1, awaited) end
  Queue.open(at):append({item}, 1, 1, expires)
  Queue.open(at):report_filled()
end

-- Disposes of an envelope that has left this queue for a `cause`, which is also the counter's name.
-- `burial` is {queue, origin, path, reason}; with no queue in it, the message is dropped.
function Queue:give_up(item, cause, burial)
  if burial.queue then Queue.pass_on(burial.queue, envelope.dead(item, burial), 0) end
  self:count(cause, 1)
  if batch.advise then report(cause, self.tag, envelope.fields(item).id, burial.queue and 1 or 0) end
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

-- Up to `count` items of any list from `position` on, and no more once they pass `size` bytes.
-- Returns them and their size.
local function read_from(key, position, count, size)
  local items, bytes, chunk = {}, 0, 4
  while #items < count and bytes < size do
    local from, wanted = position + #items, math.min(chunk, count - #items)
    local found = read('LRANGE', key, -from - wanted, -from - 1)
    for i = #found, 1, -1 do
      items[#items + 1], bytes = found[i], bytes + #found[i]
    end
    if #found < wanted then break end
    chunk = next_chunk(chunk, #items, bytes)
  end
  return items, bytes
end

-- Takes chosen messages out of a ready list, in order, up to the first that has gone or for which
-- `accept(item, pick)` is false. Returns how many.
-- window: rank; shift, as it was when they were chosen; first and last, their positions then;
--         picks, each with the message's id and position.
function Queue:extract(window, accept)
  local list, positions = self:list_of_rank(window.rank), {}
  -- Removals ahead of the picks have moved them forward, and removals behind them have not.
  local moved = self:shift(list) - window.shift
  local from = math.max(0, window.first - moved)
  local span = math.min(window.last - math.min(0, moved) - from + 1, 4 * SLICE_ITEMS)
  for i, item in ipairs((read_from(list.key, from, span, 4 * SLICE_BYTES))) do
    local pick, position = window.picks[#positions + 1], from + i - 1
    if not pick then break end
    if (moved ~= 0 or position >= pick.position) and envelope.identity(item) == pick.id then
      if not accept(item, pick) then break end
      self:weigh(item, -1)
      positions[#positions + 1] = position
    end
  end
  self:remove(list, positions)
  return #positions
end
