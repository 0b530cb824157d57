-- The commit script, which runs one batch and returns a Reply (see records.py).
--
-- request: lease and serial; sections; units;
--          other_queues, the places of the queues that are named outside sections;
--          routed, if the batch was routed by the node's copy of the bindings;
--          checks_memory, if Redis may be filling (see memory.lua);
--          has_copies, if a payload is stored more than once (see copies.lua);
--          traced, the mode of each queue whose events the node wants, by its place (see trace.lua);
--          marker, the key by which members compare how much each has (see members/sight.py);
--          bundle, if the node has written one for the batch (see stubs.lua).
--
-- A *section* is one queue's plain work. It has: queue, the place of its keys; first and last, for its new envelopes in
-- ARGV; is_unusual, if any of those has flags or an expiry, and replaces, if a replace id; dedupe, the terms of dedupe.lua;
-- charges, if their senders have quotas (see meters.lua); acks (see pending.lua); passed, a count of messages that went
-- straight to consumers; and claim (see claim.lua).
-- A *unit* is a list of ops that Redis may refuse singly (see units.lua).
-- The sections' ACKs and sends run first, then the units, and then the claims.
--
-- The lease's serial number rises with each batch that changes anything, and a batch runs only if it names the current
-- one. That fences a node whose lease has lapsed, a batch that arrives after the node gave up on it, and a node that
-- remembers more than Redis does.

local batch, Queue, waiting = require('batch'), require('queue'), require('waiting')

local call, request, scope = redis.call, batch.request, batch.scope
local sections, units = request.sections, request.units

local function turn_back(status)
  return RECORD.Reply{status = status, news = batch.news, serial = request.serial, outcomes = {}, answers = {}}
end

local function holds_the_lease()
  return call('HEXISTS', KEYS[KEY.NODES], request.lease) == 1
    and tonumber(call('HGET', KEYS[KEY.LEASE], 'serial')) == request.serial
end

-- Opens every queue before anything is done, since that finds out whether the node's policy for it is stale.
local function open_queues()
  local is_stale = false
  for i = 1, #sections do
    local queue = Queue.open(scope, sections[i].queue)
    sections[i].queue = queue
    if queue.is_stale then is_stale = true end
  end
  if request.other_queues then
    for _, at in ipairs(request.other_queues) do
      if Queue.open(scope, at).is_stale then is_stale = true end
    end
  end
  return is_stale
end

-- A repeat has to be answered in its own lane, so it counts as a refusal here.
local function would_refuse_ids(terms, plan)
  local dedupe = require('dedupe')
  if dedupe.check_key(terms, scope) then return true end
  local repeats
  repeats, terms.new = dedupe.sift(terms, scope)
  return repeats[1] or dedupe.check_room(terms, scope, #terms.new, plan)
end

local function would_be_refused(section, plan)
  local queue = section.queue
  if section.acks and not require('pending').are_as_expected(queue, section.acks) then return true end
  if not section.first then return false end
  if section.dedupe and would_refuse_ids(section.dedupe, plan) then return true end
  -- An ordinary send involves only the ready list and the counters, so it needs no admission once both are found sound.
  section.is_ordinary = queue.numbers.created and not (queue.has_policy or section.is_unusual) and waiting.length(queue)
  if not section.is_ordinary then
    if require('admission').check(queue, ARGV, section, plan) then return true end
  elseif section.charges and require('meters').check_senders(section, plan, {}) then
    return true
  end
  return request.checks_memory and batch.check_memory(queue, ARGV, section, plan)
end

local function count_passed(queue, count)
  if not queue.numbers.created then return end
  queue:sample()
  queue:count('enqueued', count)
  queue:count('dispatched', count)
  queue:count('acked', count)
end

if not holds_the_lease() then return turn_back('fenced') end
if request.routed and require('bindings').report_changes() then return turn_back('stale') end
if open_queues() then return turn_back('stale') end

-- A section cannot be refused singly, so the node sends the same work again as units.
local plan = {}
for i = 1, #sections do
  if would_be_refused(sections[i], plan) then return turn_back('refused') end
end

for i = 1, #sections do
  local section = sections[i]
  if section.passed then count_passed(section.queue, section.passed) end
  if section.acks then require('pending').consume(section.queue, section.acks) end
  if section.is_ordinary then
    if section.charges and not section.queue.numbers.metered then section.queue:set('metered', 1) end
    if section.queue.traced then require('trace').note_each(section.queue, WHAT.SENT, ARGV, section.first, section.last) end
    waiting.append(section.queue, ARGV, section.first, section.last, section)
  elseif section.first then
    require('admission').publish(section.queue, ARGV, section)
  end
  if section.dedupe then require('dedupe').remember(section.dedupe, scope, section.dedupe.new) end
end

local outcomes, answers = units and require('units').run_batch(units) or {}, {}
for i = 1, #sections do
  local section = sections[i]
  if section.claim then answers[#answers + 1] = batch.attempt(require('claim'), section.queue, section.claim) end
end

if batch.has_meters then require('meters').save() end
if batch.has_stubs or request.bundle then require('stubs').save(request.bundle) end
for _, queue in Queue.each() do
  if queue.arriving > 0 then waiting.lists(queue) end -- This stores the arrivals that no claim has taken.
  if queue.changed_groups then require('groups').save(queue) end
  if queue.policy.max_pending then require('vacancies').announce(queue) end
  queue:save_counters()
end
if units or batch.news[1] then require('bindings').report_changes() end
if batch.traced then batch.report(batch.traced) end

if request.marker and batch.changed then call('HINCRBY', request.marker, 'batches', 1) end

local serial = request.serial
if batch.changed and not batch.resigned then serial = call('HINCRBY', KEYS[KEY.LEASE], 'serial', 1) end
return RECORD.Reply{status = 'ok', news = batch.news, serial = serial, outcomes = outcomes, answers = answers}
