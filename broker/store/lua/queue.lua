-- One queue's keys, and the ways into it.

local Queue = {}
Queue.__index = Queue
do
  local opened = {}

  -- The queue whose keys begin at KEYS[at], in the order of QueueKeys in keys.py.
  function Queue.open(at)
    opened[at] = opened[at] or setmetatable({
      ready = KEYS[at],
      holders = KEYS[at + 1],
      delayed = KEYS[at + 2],
      meta = KEYS[at + 3],
      demand = KEYS[at + 4],
      tag = string.match(KEYS[at], '{(.*)}$'),
    }, Queue)
    return opened[at]
  end
end

-- Returns a reason to refuse. The ready list is public, so another program may have misused its key.
function Queue:check()
  if not self.checked then
    self.checked = true
    self.problem = wrong_type(self.ready, 'list') or wrong_type(self.delayed, 'zset')
      or wrong_type(self.meta, 'hash')
  end
  return self.problem
end

-- A number from the meta hash, or nil.
function Queue:get(field)
  return tonumber(read('HGET', self.meta, field))
end

function Queue:count(counter, amount)
  return write('HINCRBY', self.meta, counter, amount)
end

function Queue:length()
  return read('LLEN', self.ready)
end

-- Lists the queue in the index if it is new.
function Queue:enrol()
  if self.enrolled then return end
  self.enrolled = true
  if not self:get('created') then
    write('ZADD', keys.queues, 0, self.tag)
    write('HSET', self.meta, 'created', integer(now))
  end
end

-- Asks for the `tend` step to run on this queue no later than `time`.
function Queue:tend_by(time)
  if self.tended_by and self.tended_by <= time then return end
  self.tended_by = time
  write('ZADD', keys.due, 'LT', integer(time), self.tag)
  report('due', time - now)
end

-- For additions that the node could not foresee, so that its own consumers are served.
function Queue:report_filled()
  if not self.filled then report('filled', self.tag) end
  self.filled = true
end

-- Adds items[first..last] to the back.
function Queue:append(items, first, last)
  for from = first, last, MOST_ARGUMENTS do
    write('LPUSH', self.ready, unpack(items, from, math.min(last, from + MOST_ARGUMENTS - 1)))
  end
end

-- Puts an envelope at the front, as the next to be delivered.
function Queue:put_back(item)
  write('RPUSH', self.ready, item)
  self:report_filled()
end

-- A sequence number leads the member, so that equal bodies stay distinct and equal times keep order.
function Queue:delay(item, time)
  local sequence = string.format('%016x', self:count('sequence', 1))
  write('ZADD', self.delayed, integer(time), sequence .. item)
  self:tend_by(time)
end

-- Takes in a message that another queue gave up on.
function Queue:bury(item, origin, reason)
  self:enrol()
  self:append({envelope.dead(item, origin, reason)}, 1, 1)
  self:count('enqueued', 1)
  self:report_filled()
end

function Queue:delete()
  write('UNLINK', self.ready, self.delayed, self.meta)
  write('ZREM', keys.queues, self.tag)
  write('ZREM', keys.due, self.tag)
  self.enrolled, self.tended_by = nil, nil
end
