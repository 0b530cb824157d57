-- The way into a queue that honours its caps and lifetimes, and the way from there to a dead-letter queue.
--
-- A queue's policy comes with the batch, from the node's config file. Clients may add a max_length
-- and a ttl of their own, which are kept in the meta hash. The stricter of the two counts.

local batch, common, envelope = require('batch'), require('common'), require('envelope')
local lifecycle, Queue, waiting = require('lifecycle'), require('queue'), require('waiting')

local call, now, integer = redis.call, batch.now, common.integer
local admission = {}

local function limit(queue, name)
  local configured, declared = queue.policy[name], queue:get(name)
  return configured and declared and math.min(configured, declared) or configured or declared
end

-- Returns the name of a cap that `length` messages would pass, of which `stored` are there already.
local function cap_passed(queue, length, stored, more_bytes)
  if length > (limit(queue, 'max_length') or math.huge) then return 'max_length' end
  return queue.policy.max_bytes and waiting.bytes(queue, stored) + more_bytes > queue.policy.max_bytes and 'max_bytes'
end

-- The node has to send such a queue its messages singly, and may not know what other nodes' clients have declared.
local function report_if_declared_to_reject(queue)
  local has_declared_terms = queue.policy.configured
  if has_declared_terms and queue.policy.overflow == 'reject' and not queue.told_rejects then
    queue.told_rejects = true
    batch.report('rejects', queue:tag())
  end
end

-- Returns a reason to refuse if items[first..last] do not fit, after those already in the plan. If one of them
-- `replaces` another message, it may have that one's room.
function admission.check_room(queue, items, first, last, plan, replaces)
  if queue.policy.overflow ~= 'reject' then return end
  report_if_declared_to_reject(queue)
  local added = plan[queue] or {count = 0, bytes = 0}
  plan[queue], added.count = added, added.count + last - first + 1
  for i = first, last do
    local old = replaces and require('replace_ids').find(queue, items[i])
    added.bytes = added.bytes + envelope.body_size(items[i])
    if old and not added[old.id] then
      added[old.id], added.count, added.bytes = true, added.count - 1, added.bytes - old.size
    end
  end
  local stored, tag = waiting.length(queue) + call('ZCARD', queue.delayed), queue:tag()
  local reserved = call('HMGET', KEYS[KEY.RESERVED], 'count ' .. tag, 'bytes ' .. tag)
  local cap = cap_passed(queue, stored + added.count + (reserved[1] or 0), stored, added.bytes + (reserved[2] or 0))
  return cap and queue.policy.name .. ' is full: its ' .. cap .. ' is ' .. integer(limit(queue, cap))
end

-- Sets room aside for what is sure to be stored, or with a sign of -1 gives it back. `room` has amounts by
-- "count <tag>", "bytes <tag>" and "memory".
function admission.reserve(room, sign)
  local reserved, write = KEYS[KEY.RESERVED], batch.write
  for field, amount in pairs(room) do
    if write('HINCRBY', reserved, field, integer(sign * amount)) <= 0 then write('HDEL', reserved, field) end
  end
end

-- Returns a reason to refuse to store items[first..last].
function admission.check(queue, items, first, last, plan, replaces)
  return lifecycle.check_to_use(queue, plan) or admission.check_room(queue, items, first, last, plan, replaces)
end

-- Returns a reason to refuse a client's `max_length` that `more` further messages would already overflow.
function admission.check_new_cap(queue, max_length, more)
  if queue.policy.overflow == 'reject' or max_length >= (limit(queue, 'max_length') or math.huge) then return end
  local stored = waiting.length(queue) + call('ZCARD', queue.delayed) + queue:pending()
  return stored + more > max_length and 'the queue already holds ' .. integer(stored)
    .. ' messages, and x-max-length:' .. integer(max_length) .. ' would drop some of them'
end

-- Gives up the oldest messages of the lowest priority, at most `most`, while the queue is over a cap.
-- If that is not enough, the `tend` op carries on, and it returns when.
function admission.shed(queue, most)
  local rule, shed, page = queue.policy.overflow_burial, 0, nil
  local function give_up(item)
    item = envelope.view(item)
    -- Clients may have declared a circle of full queues.
    local is_kept = rule and not (rule == queue.policy.dead_letters and envelope.is_dead(item))
    admission.give_up(queue, item, is_kept and 'dead_lettered' or 'dropped', is_kept and rule or {}, queue.scope)
    return true
  end
  while shed < most and cap_passed(queue, waiting.length(queue), waiting.length(queue), 0) do
    local lists, lowest, oldest = waiting.lists(queue), nil, nil
    for i = #lists, 1, -1 do
      lowest = lists[i]
      if lowest.length > 0 then oldest, page = waiting.front(queue, lowest) end
      if oldest or page then break end
    end
    if page then break end
    shed = shed + waiting.extract(queue, lowest, 0, {oldest}, give_up)
    queue:count('unclaimed', 1)
  end
  queue:set('shedding', (page or shed == most) and 1 or nil)
  local due = page and now + batch.PAGE_WAIT_MS or shed == most and now
  if due then queue:tend_by(due) end
  return due
end

local function make_room(queue, added)
  if queue.policy.overflow ~= 'reject' and (queue.policy.max_bytes or limit(queue, 'max_length')) then
    admission.shed(queue, added + batch.SLICE_ITEMS)
  end
end

-- Adds envelopes items[first..last] to the back, as waiting.append does.
function admission.append(queue, items, first, last, expires)
  local ttl, count = limit(queue, 'ttl'), last - first + 1
  lifecycle.enrol(queue)
  if ttl then
    local mortal = {}
    for i = 1, count do
      mortal[i] = envelope.expiring_by(items[first + i - 1], now + ttl)
    end
    items, first, last = mortal, 1, count
  end
  waiting.append(queue, items, first, last, expires)
  make_room(queue, count)
end

-- Adds the items that an op names, now or later. Each may replace another if the op says `replaces`.
function admission.store(queue, items, op)
  local time, ttl = op.at or op.delay and common.after(op.delay), limit(queue, 'ttl')
  if not (time or op.replaces) then return admission.append(queue, items, op.first, op.last, op.expires or 0) end
  for i = op.first, op.last do
    local item = ttl and not time and envelope.expiring_by(items[i], now + ttl) or items[i]
    if op.replaces and require('replacing')(queue, item, time) then
      make_room(queue, 1)
    elseif time then
      waiting.delay(queue, item, time)
    else
      admission.append(queue, {item}, 1, 1, 0)
    end
  end
end

-- Stores what a client has sent. `op` is the `publish` op, or a section.
function admission.publish(queue, items, op)
  local temporary, abandoned = require('locks').is_temporary(queue)
  -- A binding that has only just been removed or changed was still in the node's table.
  if abandoned or op.bound and (queue.deleted or call('HEXISTS', KEYS[KEY.BINDINGS], queue:tag()) == 0) then return end
  lifecycle.enrol(queue)
  report_if_declared_to_reject(queue) -- What comes through an outbox has not been checked.
  if temporary then queue:tend_by(now + batch.settings().idle_ms) end
  if queue.policy.expire_after and not op.bound then queue:set('used', now) end
  admission.store(queue, items, op)
end

-- Adds what another queue, or the delayed set, has let go of. Nobody is there to be refused a dead letter, so
-- a dead-letter queue that is full drops it.
function admission.take_in(queue, item, is_dead)
  if is_dead and queue.policy.caps_dead_letters and admission.check_room(queue, {item}, 1, 1, {}) then
    queue:count('dropped', 1)
    return queue:count('unclaimed', 1)
  end
  admission.append(queue, {item}, 1, 1, 0)
  queue:report_filled()
end

-- As `take_in`, for the queue that an op names as `at`, in this slot or another.
function admission.pass_on(scope, at, item, is_dead)
  if type(at) == 'number' then return admission.take_in(Queue.open(scope, at), item, is_dead) end
  local op = {op = 'append', queue = at, expires = envelope.expiry(item), dead = is_dead}
  require('outbox').add_for_queue(op, {item}, 1, 1, not is_dead)
end

-- Disposes of an envelope that is leaving a queue for a `cause`, which is also the counter's name.
-- The dead-letter rule is {queue, origin, path, reason, persistent_only, is_default}. With no queue, the message is
-- dropped. A queue that a client has declared takes the place of the default one.
function admission.give_up(queue, item, cause, rule, scope)
  local declared = rule.queue and rule.is_default and queue.policy.dead_letters
  local is_kept = declared or rule.queue and (not rule.persistent_only or envelope.header(item, 'persistent') == 'true')
  if is_kept then admission.pass_on(scope, (declared or rule).queue, envelope.dead(item, rule), true) end
  if is_kept and type((declared or rule).queue) == 'number' then -- See memory.lua.
    queue:count('dead_bytes', #item)
    batch.write('HSET', queue.meta, 'dead_letters', scope.keys[rule.queue + QUEUE_KEY.READY])
  end
  queue:count(cause, 1)
  if batch.settings().advise then batch.report(cause, queue:tag(), envelope.identity(item), is_kept and 1 or 0) end
end

return admission
