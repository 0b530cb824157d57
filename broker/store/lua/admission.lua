-- The one way into a queue or stream, and the way from a queue to its dead-letter queue.
--
-- A SEND, a topic's copy, a broadcast, a move and an import are first put to `admission.check`, which may refuse them.
-- Nobody could be refused a dead letter or a message that has come due, so those are not. `admission.store` delays or
-- replaces what a client has sent. Whatever becomes ready passes through `admission.append`, which applies the queue's
-- policy: it follows an alias, shortens lifetimes, and makes room under a cap.
--
-- The functions here describe messages by `items` and an `op`, as the `publish` op has them: items[op.first..op.last] are
-- the envelopes, `op.delay` or `op.at` is set if they are to wait, and `op.replaces` if any has a replace id.
-- `op.charges` is set if their senders have quotas.

local batch, common, envelope = require('batch'), require('common'), require('envelope')
local lifecycle, Queue, waiting = require('lifecycle'), require('queue'), require('waiting')

local call, now, integer = redis.call, batch.now, common.integer
local admission = {}

local ONE_DEAD_LETTER = {first = 1, last = 1, is_dead = true}
local OVER_THE_CAP = 'the queue was over its cap'

-- Returns a reason to refuse if one of the messages is too large for the queue, however empty that is.
local function check_sizes(queue, items, op)
  local most_each, most_in_all = queue.policy.max_message_size, queue.policy.max_bytes
  if not (most_each or most_in_all) then return end
  local most = math.min(most_each or math.huge, most_in_all or math.huge)
  local _, largest = envelope.body_sizes(items, op.first, op.last)
  if largest <= most then return end
  local limit = most == most_each and 'max_message_size' or 'max_bytes'
  return CODE.BAD_FRAME .. queue:name() .. ' cannot take a body so large: its ' .. limit .. ' is ' .. integer(most)
end

-- Returns the index entries of the waiting messages that these would replace, and whose room they may therefore have.
-- It leaves out those that an earlier op of the plan replaces, so it is to be called once for each op.
local function find_replaced(queue, items, op, plan)
  local found = {}
  if not op.replaces then return found end
  plan.replaced = plan.replaced or {}
  for i = op.first, op.last do
    for _, old in ipairs(require('replacing').sure_to_go(queue, items[i])) do
      local name = old.id .. queue:tag()
      if not plan.replaced[name] then plan.replaced[name], found[#found + 1] = true, old end
    end
  end
  return found
end

-- Returns by how much the messages would raise the size of the queue's bodies.
local function growth_of(items, op, replaced)
  local bytes = envelope.body_sizes(items, op.first, op.last)
  for _, old in ipairs(replaced) do
    bytes = bytes - old.size
  end
  return bytes
end

-- Returns a reason to refuse if the messages would pass a budget, or a sender's quota. Those are there to hold producers
-- back, and are no reason to lose a dead letter.
local function check_meters(queue, items, op, plan, replaced)
  local refusal = op.charges and require('meters').check_senders(op, plan, replaced)
  if refusal or op.is_dead or not queue.policy.budget_charges then return refusal end
  return require('meters').check_budgets(queue, growth_of(items, op, replaced), plan, op.moved_from)
end

-- Returns a reason to refuse if the queue rejects what passes max_length or max_bytes, and the messages would.
local function check_caps(queue, items, op, plan, replaced)
  if queue.policy.overflow ~= 'reject' then return end
  local count, bytes = op.last - op.first + 1 - #replaced, queue.policy.max_bytes and growth_of(items, op, replaced) or 0
  local reservations, policy = require('reservations'), queue.policy
  local more_count, more_bytes = reservations.add(plan, queue, 'count', count), reservations.add(plan, queue, 'bytes', bytes)
  local stored = waiting.count(queue)
  if policy.max_length and stored + more_count > policy.max_length then
    return CODE.FULL .. queue:name() .. ' is full: its max_length is ' .. integer(policy.max_length)
  end
  if policy.max_bytes and require('byte_count').is_over(queue, stored, policy.max_bytes - more_bytes) then
    return CODE.FULL .. queue:name() .. ' is full: its max_bytes is ' .. integer(policy.max_bytes)
  end
end

-- Returns a reason to refuse if the messages would pass any of the limits in the queue's policy.
function admission.check_limits(queue, items, op, plan)
  if not (queue.has_policy or op.charges) then return end
  local replaced = find_replaced(queue, items, op, plan)
  return check_sizes(queue, items, op) or check_caps(queue, items, op, plan, replaced)
    or check_meters(queue, items, op, plan, replaced)
end

-- Returns the stream that the queue's name stands for, or else the queue.
function admission.follow_alias(queue)
  return queue.policy.is_alias and Queue.open(queue.scope, queue.policy.stands_for) or queue
end

-- Returns a reason to refuse to store the messages.
function admission.check(queue, items, op, plan)
  queue = admission.follow_alias(queue)
  if lifecycle.is_stream(queue) then
    if op.replaces then return CODE.BAD_FRAME .. queue:name() .. ' keeps every entry, so it takes no replace-id' end
    local misuse = require('streams').check(queue)
    if misuse then return misuse end
  end
  -- What becomes ready in a queue with no rules involves only its ready lists, its counters and the indexes.
  local is_simple = queue.numbers.created and not (queue.has_policy or op.delay or op.at or op.replaces or op.charges)
  if is_simple and waiting.length(queue) and not require('home').check_indexes() then return nil end
  return lifecycle.check_to_use(queue, plan) or admission.check_limits(queue, items, op, plan)
end

-- Gives up a message for which the queue's cap leaves no room.
local function overflow(queue, item)
  local rule = queue.policy.overflow_rule
  item = envelope.view(item)
  -- Clients may have declared a circle of full queues.
  if rule and not (rule.is_declared and envelope.is_dead(item)) then
    admission.give_up(queue, item, 'dead_lettered', rule, queue.scope)
  else
    admission.give_up(queue, item, 'dropped', {reason = OVER_THE_CAP}, queue.scope)
  end
  queue:count('unclaimed', 1)
  return true
end

-- Returns whether the queue is proved to be over a cap, or nil if its size is still being worked out.
local function is_over_a_cap(queue)
  local length = waiting.length(queue)
  if length > (queue.policy.max_length or math.huge) then return true end
  if not queue.policy.max_bytes then return false end
  return require('byte_count').is_over(queue, length, queue.policy.max_bytes)
end

-- Gives up the oldest message of the lowest priority. Returns whether it did, and any page that has to be fetched first.
local function shed_one(queue)
  local lists = waiting.lists(queue)
  for i = #lists, 1, -1 do
    if lists[i].length > 0 then
      local length = waiting.length(queue)
      local oldest, page = waiting.front(queue, lists[i])
      if page then return false, page end
      if waiting.length(queue) < length then return true end -- It was a blank that had been counted as a message.
      if oldest then
        return waiting.extract(queue, lists[i], 0, {oldest}, function(item) return overflow(queue, item) end) > 0
      end
    end
  end
  return false
end

-- Gives up the oldest messages, at most `most`, while the queue is over a cap. If there is more to do, the `tend` op
-- carries on, and this returns when.
function admission.shed(queue, most)
  local due = now
  for _ = 1, most do
    local is_over = is_over_a_cap(queue)
    if is_over == nil then break end
    local has_shed, page = false, nil
    if is_over then has_shed, page = shed_one(queue) end
    if not has_shed then
      due = page and now + batch.PAGE_WAIT_MS
      break
    end
  end
  queue:set('shedding', due and 1 or nil)
  if due then queue:tend_by(due) end
  return due
end

-- What nobody could be refused, such as a dead letter or a message that was delayed before the cap was set, may be larger
-- than the whole cap. This gives up such an item, in place of everything that it would push out.
local function turn_away(queue, item)
  queue:count('enqueued', 1)
  overflow(queue, item)
end

local function make_room(queue, added)
  if queue.policy.overflow ~= 'reject' and (queue.policy.max_bytes or queue.policy.max_length) then
    admission.shed(queue, added + batch.SLICE_ITEMS)
  end
end

-- Other programs read the bodies in a raw queue or a stream.
local function takes_no_stubs(queue)
  return queue.policy.raw or lifecycle.is_stream(queue)
end

-- Sends items to a queue through the outbox, where a node gives stubs their bodies.
local function divert(queue, items, first, last)
  lifecycle.enrol(queue)
  queue:count('diverted', last - first + 1)
  local op = {op = 'append', queue = batch.settings().slot .. ' ' .. queue:tag(), was_diverted = true}
  require('outbox').add_for_queue(op, items, first, last, false)
end

local function has_body_to_read(items, first, last)
  for i = first, last do
    if envelope.is_stub(items[i]) and require('stubs').has_body_to_read(items[i]) then return true end
  end
  return false
end

-- Adds an item that has been diverted.
function admission.end_diversion(queue, item)
  local left = (queue:get('diverted') or 0) - 1
  queue:set('diverted', left > 0 and left or nil)
  admission.append(queue, {item}, 1, 1)
  queue:report_filled()
end

-- Adds envelopes items[first..last] to the back, as waiting.append does.
function admission.append(queue, items, first, last)
  queue = admission.follow_alias(queue)
  if takes_no_stubs(queue) and has_body_to_read(items, first, last) then return divert(queue, items, first, last) end
  if lifecycle.is_stream(queue) then return require('streams').append(queue, items, first, last) end
  local ttl, count = queue.policy.ttl_ms, last - first + 1
  lifecycle.enrol(queue)
  local most = queue.policy.overflow ~= 'reject' and queue.policy.max_bytes
  local has_too_large = most and select(2, envelope.body_sizes(items, first, last)) > most
  if ttl or has_too_large then
    local admitted = {}
    for i = first, last do
      local item = ttl and envelope.expiring_by(items[i], now + ttl) or items[i]
      if has_too_large and envelope.body_size(item) > most then
        turn_away(queue, item)
      else
        admitted[#admitted + 1] = item
      end
    end
    -- The node can make the same change to what it has sent, so a claim need not send these back. See waiting.lua.
    if items == ARGV and not has_too_large then admitted.made_from = {offset = first - 1, expiry = now + ttl} end
    items, first, last = admitted, 1, #admitted
  end
  waiting.append(queue, items, first, last)
  if not queue.is_stale then return make_room(queue, count) end
  -- Work that cannot be turned back, such as a prepared part, has met a newer definition. Tending applies that.
  queue:set('shedding', 1)
  queue:tend_by(now)
end

-- Has the queue, or the stream that it stands for, count its messages towards their senders' quotas from now on.
local function begin_metering(queue)
  queue = admission.follow_alias(queue)
  lifecycle.enrol(queue)
  queue:set('metered', 1)
end

-- Adds items that are to wait until `own_time`, or that may each replace another.
local function store_singly(queue, items, op, own_time)
  local ttl = queue.policy.ttl_ms
  for i = op.first, op.last do
    local item, time = items[i], own_time
    if op.keeps_turn then item, time = require('jobs').inherit(queue, item, time) end
    if ttl and not time then item = envelope.expiring_by(item, now + ttl) end
    if op.replaces then require('replace_ids').supersede(queue, item) end
    if op.replaces and require('replacing').make_way(queue, item, time) then
      make_room(queue, 1)
    elseif time then
      waiting.delay(queue, item, time)
    else
      admission.append(queue, {item}, 1, 1)
    end
  end
end

-- Adds the items that an op names, now or later.
function admission.store(queue, items, op)
  local time = op.at or op.delay and common.after(op.delay)
  if op.charges then begin_metering(queue) end
  local target = admission.follow_alias(queue)
  if target.traced then
    require('trace').note_each(target, op.bound and WHAT.COPIED or WHAT.SENT, items, op.first, op.last, time)
  end
  if time or op.replaces then store_singly(queue, items, op, time) else admission.append(queue, items, op.first, op.last) end
  if queue.policy.budget_charges then require('meters').update_budgets(queue) end -- The batch's later checks count it.
end

-- Stores what a client has sent. `op` is the `publish` op, or a section.
function admission.publish(queue, items, op)
  local temporary, abandoned = require('locks').is_temporary(queue)
  if abandoned then return end
  -- A binding that has only just been removed or changed was still in the node's table.
  if op.bound and (queue.deleted or call('HEXISTS', KEYS[KEY.BINDINGS], queue:tag()) == 0) then return end
  lifecycle.enrol(queue)
  if temporary then queue:tend_by(now + batch.settings().idle_ms) end
  if queue.policy.expire_after_ms and not op.bound then queue:set('used', now) end
  admission.store(queue, items, op)
end

function admission.would_drop_dead(queue, item)
  return queue.policy.caps_dead_letters and admission.check_limits(queue, {item}, ONE_DEAD_LETTER, {})
end

-- Adds what another queue, or the delayed set, has let go of. Nobody is there to be refused a dead letter, so
-- a dead-letter queue that is full drops it. `terms` may have: dead, if it has just been dead-lettered; is_declared, if a
-- client chose the queue for its failed messages; is_metered, if it comes from a queue that is; and is_due, if it has
-- been delayed in this queue.
function admission.take_in(queue, item, terms)
  local target = admission.follow_alias(queue)
  if target.traced then require('trace').note(target, terms.is_due and WHAT.DUE or WHAT.ARRIVED, item) end
  if terms.is_declared and not (queue.policy.is_alias or queue.takes_dead_letters) then
    queue.takes_dead_letters = true
    local was_stale = queue.is_stale
    require('definition').add(queue, {takes_dead_letters = true})
    queue.is_stale = was_stale -- The term says only what becomes of its messages later, so this batch may go on.
  end
  if terms.dead and admission.would_drop_dead(queue, item) then
    if queue.traced then require('trace').note(queue, WHAT.DROPPED, item, OVER_THE_CAP) end
    queue:count('dropped', 1)
    return queue:count('unclaimed', 1)
  end
  if terms.is_metered then begin_metering(queue) end
  if takes_no_stubs(target) and target:get('diverted') then return divert(target, {item}, 1, 1) end -- It must not overtake.
  admission.append(queue, {item}, 1, 1)
  queue:report_filled()
end

-- As `take_in`, for the queue that an op names as `at`, in this slot or another.
function admission.pass_on(scope, at, item, terms)
  if type(at) == 'number' then return admission.take_in(Queue.open(scope, at), item, terms) end
  local op = {op = 'append', queue = at, dead = terms.dead, is_declared = terms.is_declared, is_metered = terms.is_metered}
  require('outbox').add_for_queue(op, {item}, 1, 1, not terms.dead)
end

-- Disposes of an envelope that is leaving a queue for a `cause`, which is also the counter's name.
-- The dead-letter rule is {queue, origin, path, reason, persistent_only, is_declared, is_unattended, headers}. With no
-- queue, it is dropped.
function admission.give_up(queue, item, cause, rule, scope)
  if queue.traced then require('trace').note_gone(queue, cause, item, cause ~= 'expired' and rule.reason) end
  local is_kept = rule.queue and (not rule.persistent_only or envelope.header(item, 'persistent') == 'true')
  if is_kept then
    -- RabbitMQ's clients delay a job by letting it expire into its real queue, which is no dead-letter queue for that.
    local terms = {dead = true, is_declared = rule.is_declared and cause ~= 'expired', is_metered = queue:get('metered')}
    -- A letter on its way to an exchange has to carry that last term itself.
    if rule.headers then rule.headers['hoofbeat-metered'] = terms.is_metered and 'true' or 'false' end
    admission.pass_on(scope, rule.queue, envelope.dead(item, rule), terms)
  end
  if is_kept and type(rule.queue) == 'number' then -- See memory.lua.
    queue:count('dead_bytes', #item)
    batch.write('HSET', queue.meta, 'dead_letters', scope.keys[rule.queue + QUEUE_KEY.READY])
  end
  queue:count(cause, 1)
  if is_kept and cause == 'expired' then queue:count('expired_to_dead_letters', 1) end
  if batch.settings().advise and cause ~= 'dropped' then
    local id, has_expired = envelope.identity(item), cause == 'expired'
    batch.report(EVENT.GaveUp{tag = queue:tag(), message_id = id, has_expired = has_expired, is_dead_lettered = is_kept})
  end
end

return admission
