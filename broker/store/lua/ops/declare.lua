-- The op by which clients shape a queue or a stream.

local admission, batch, common = require('admission'), require('batch'), require('common')
local lifecycle, Queue, waiting = require('lifecycle'), require('queue'), require('waiting')

local call, now = redis.call, batch.now
local ops = {}

-- A limit in a header never removes what is already stored.
local function check_limits(queue, op)
  local max_length, terms, policy = op.limits.max_length, op.terms, queue.policy
  if terms.keep_ms and terms.keep_ms < (policy.keep_ms or math.huge) then
    local last_too_old = common.integer(math.max(0, now - terms.keep_ms))
    return call('XRANGE', require('streams').key(queue), '-', last_too_old, 'COUNT', 1)[1]
      and 'the stream already holds entries that are older than this x-max-age'
  end
  if (policy.overflow or terms.overflow) == 'reject' then return end
  if terms.max_bytes and terms.max_bytes < (policy.max_bytes or math.huge)
    and waiting.bytes(queue, waiting.length(queue)) > terms.max_bytes then
    return 'the queue already holds more than this x-max-length-bytes, which would drop some of it'
  end
  return max_length and admission.check_new_cap(queue, max_length, op.more or 0)
end

local function add_terms(queue, op)
  local terms, has_changed = cjson.decode(call('HGET', queue.meta, 'declared') or '{}'), false
  for name, term in pairs(op.terms) do
    has_changed = has_changed or (type(term) == 'table' and term.queue ~= (terms[name] or {}).queue)
      or type(term) ~= 'table' and term ~= terms[name]
    terms[name] = term
  end
  if not has_changed then return end
  terms.name = op.name
  batch.write('HSET', queue.meta, 'declared', cjson.encode(terms))
  queue.policy, queue.has_policy = require('declared')(queue.policy.configured or queue.policy, terms), true
  queue:set('used', now)
  queue:tend_by(now)
end

-- declare: make a queue or stream what a client has asked for, from now on. Safe to run twice.
-- op: queue; name; limits, of max_length and ttl; terms (see declared.lua); routes, by which it is to collect; namesake,
--     a queue that a stream is to stand for; more, how many messages come with it.
ops.declare = {}

function ops.declare.check(op, scope, plan)
  local queue, namesake = Queue.open(scope, op.queue), op.namesake and Queue.open(scope, op.namesake)
  return lifecycle.check_to_use(queue, plan) or check_limits(queue, op)
    or namesake and lifecycle.exists(namesake) and 'there is already a queue of that name, which is not a stream'
    or op.terms.auto_delete and queue:get('kept') and 'an operator has created the queue, so it cannot be auto-delete'
end

function ops.declare.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  if select(2, require('locks').is_temporary(queue)) then return end
  lifecycle.enrol(queue)
  for name, value in pairs(op.limits) do
    queue:set(name, value)
  end
  if op.terms then add_terms(queue, op) end -- A part that was prepared in format 1 has none.
  if op.routes then
    queue:set('bound', 1)
    require('home').save_routes(queue:tag(), op.routes, true)
  end
end

return ops
