-- Caps and lifetimes, and the one way to the back of a queue that honours them.
--
-- A queue's `policy` comes with the batch, from the node's config file. Clients may add a max_length
-- and a ttl of their own, which are kept in the meta hash; the stricter of the two counts.

local function stricter(one, other)
  return one and other and math.min(one, other) or one or other
end

function Queue:limit(name)
  return stricter(self.policy[name], self:declared()[name])
end

-- Only a queue with max_bytes keeps track of sizes.
function Queue:weigh(item, sign)
  if self.policy.max_bytes and (self.policy.raw or envelope.inspect(item)) then
    local bytes, weighed = self:count('bytes', sign * envelope.body_size(item)), self:count('weighed', sign)
    if weighed <= 0 or bytes < 0 then write('HDEL', self.meta, 'bytes', 'weighed') end
  end
end

-- A delayed message takes up room in a queue that rejects. Any other makes room when the message is due.
function Queue:weigh_delayed(item, sign)
  if self.policy.overflow == 'reject' then self:weigh(item, sign) end
end

-- The size of the waiting bodies. Those that other programs pushed count as average ones.
function Queue:bytes(length)
  local weighed = self:get('weighed')
  return weighed and self:get('bytes') * length / weighed or 0
end

function Queue:is_over(length, more_bytes, stored)
  return length > (self:limit('max_length') or math.huge)
    or self.policy.max_bytes and self:bytes(stored) + more_bytes > self.policy.max_bytes
end

-- Returns a reason to refuse if the queue is new and there are too many. `plan` is the unit's notes.
function Queue:check_new(plan)
  if self:declared().created or plan[self] or self.policy.system then return end
  if read('EXISTS', self.meta, self.ready) > 0 then return end
  plan[self], plan.new_queues = {count = 0, bytes = 0}, (plan.new_queues or 0) + 1
  local listed = batch.home and batch.listed or read('ZCARD', keys.queues) + read('ZCARD', keys.streams)
  if listed + plan.new_queues > batch.max_queues then
    return 'the broker has its limit of ' .. batch.max_queues .. ' queues (max_queues)'
  end
end

-- Returns a reason to refuse if items[first..last] do not fit, after those already in the plan.
function Queue:check_room(items, first, last, plan)
  if self.policy.overflow ~= 'reject' then return end
  local added = plan[self] or {count = 0, bytes = 0}
  plan[self], added.count = added, added.count + last - first + 1
  for i = first, last do
    added.bytes = added.bytes + envelope.body_size(items[i])
  end
  local stored = self:length() + read('ZCARD', self.delayed)
  local reserved = read('HMGET', keys.reserved, 'count ' .. self.tag, 'bytes ' .. self.tag) -- see `prepare`
  local length = stored + added.count + (reserved[1] or 0)
  if self:is_over(length, added.bytes + (reserved[2] or 0), stored) then
    local cap = length > (self:limit('max_length') or math.huge) and 'max_length' or 'max_bytes'
    return self.policy.name .. ' is full: its ' .. cap .. ' is ' .. integer(self:limit(cap))
  end
end

-- Gives up the oldest messages of the lowest priority, at most `most`, while the queue is over a cap.
-- If that is not enough, the `tend` step carries on.
function Queue:shed(most)
  local lists, length, shed = self:lists(), self:length(), 0
  local burial = self.policy.overflow_burial
  for i = #lists, 1, -1 do
    local before = shed
    while shed < most and self:is_over(length - shed, 0, length - shed) do
      local item = read('LINDEX', lists[i].key, -1)
      if not item then break end
      self:give_up(envelope.view(item), burial and 'dead_lettered' or 'dropped', burial or {})
      self:weigh(item, -1)
      write('LTRIM', lists[i].key, 0, -2)
      shed = shed + 1
    end
    self:note_removed(lists[i], shed - before)
  end
  if shed > 0 then self:count('unclaimed', shed) end
  if shed == most then
    write('HSET', self.meta, 'shedding', 1)
    self:tend_by(now)
  end
end

-- Adds envelopes items[first..last] to the back. `expires` is the earliest expiry among them, or 0.
function Queue:append(items, first, last, expires)
  local policy, ttl, count = self.policy, self:limit('ttl'), last - first + 1
  self:enrol()
  self:sample()
  if policy.ranked then self:rank() end
  if ttl or policy.raw or policy.max_bytes or #self:lists_so_far() > 1 then
    for i = first, last do
      local item = self:as_stored(ttl and envelope.expiring_by(items[i], now + ttl) or items[i])
      write('LPUSH', self:list_of_rank(envelope.priority(item)).key, item)
      self:weigh(item, 1)
    end
  else
    arrivals.add(self, items, first, last)
  end
  self:count('enqueued', count)
  self:note_expiry(stricter(expires > 0 and expires or nil, ttl and now + ttl) or 0)
  if policy.overflow ~= 'reject' and (policy.max_bytes or self:limit('max_length')) then
    self:shed(count + SLICE_ITEMS)
  end
end
