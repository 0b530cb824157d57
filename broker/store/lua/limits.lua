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

-- Only a queue with max_bytes keeps track of sizes: `bytes` is the sum of `weighed` bodies.
function Queue:weigh(item, sign)
  if self.policy.max_bytes then
    local bytes, weighed = self:count('bytes', sign * envelope.body_size(item)), self:count('weighed', sign)
    if weighed <= 0 or bytes < 0 then write('HDEL', self.meta, 'bytes', 'weighed') end
  end
end

-- A delayed message takes up room in a queue that rejects. Any other makes room when the message is due.
function Queue:weigh_delayed(item, sign)
  if self.policy.overflow == 'reject' then self:weigh(item, sign) end
end

local MOST_REWEIGHED = 128

-- The size of the `length` waiting bodies. The count is out of step if other programs have pushed or popped,
-- or the cap is new. A short queue is then weighed again, and a long one goes by its average.
function Queue:bytes(length)
  local weighed, bytes = self:get('weighed') or 0, self:get('bytes') or 0
  if weighed == length and not (length <= MOST_REWEIGHED and self:get('estimated')) then return bytes end
  if weighed == 0 or length <= MOST_REWEIGHED then
    weighed, bytes = 0, 0
    for _, list in ipairs(self:lists()) do
      for _, item in ipairs((read_from(list.key, 0, MOST_REWEIGHED, 4 * SLICE_BYTES))) do
        weighed, bytes = weighed + 1, bytes + envelope.body_size(item)
      end
    end
    local delayed = read('ZRANGE', self.delayed, 0, math.min(MOST_REWEIGHED, length - self:length()) - 1)
    for _, member in ipairs(length > self:length() and delayed or {}) do
      weighed, bytes = weighed + 1, bytes + envelope.body_size((select(2, split_delayed(member))))
    end
  end
  bytes = math.floor(bytes * length / math.max(1, weighed))
  write('HDEL', self.meta, 'bytes', 'weighed', 'estimated')
  if length > 0 then write('HSET', self.meta, 'bytes', integer(bytes), 'weighed', length) end
  if length ~= weighed then write('HSET', self.meta, 'estimated', 1) end
  return bytes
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

-- Returns a reason to refuse a client's `max_length` that `more` further messages would already overflow.
function Queue:check_new_cap(max_length, more)
  if self.policy.overflow == 'reject' or max_length >= (self:limit('max_length') or math.huge) then return end
  local stored = self:length() + read('ZCARD', self.delayed) + (self:get('dispatched') or 0)
    + (self:get('unclaimed') or 0)
  for _, exit in ipairs({'acked', 'dead_lettered', 'expired', 'dropped', 'moved', 'returned', 'retried'}) do
    stored = stored - (self:get(exit) or 0)
  end
  return stored + more > max_length and 'the queue already holds ' .. integer(stored)
    .. ' messages, and x-max-length:' .. integer(max_length) .. ' would drop some of them'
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

-- Adds what another queue has let go of. Nobody is there to be refused a dead letter, so a dead-letter
-- queue that is full drops it.
function Queue:take_in(item, expires, is_dead)
  if is_dead and self.policy.caps_dead_letters and self:check_room({item}, 1, 1, {}) then
    self:count('dropped', 1)
    return self:count('unclaimed', 1)
  end
  self:append({item}, 1, 1, expires)
  self:report_filled()
end
