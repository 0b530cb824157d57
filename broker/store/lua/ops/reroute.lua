-- The op by which dead letters come from an exchange into a queue. docs/design/exchanges.rst has the design.

local admission, envelope = require('admission'), require('envelope')
local lifecycle, Queue = require('lifecycle'), require('queue')

local ops = {}

-- Returns a letter as its fallback stores it. Its first header may name the exchange as its destination.
local function unrouted(item)
  local headers = string.gsub(envelope.headers(item), '^destination:', 'unrouted-from:')
  return envelope.rewrite(item, envelope.fields(item), headers)
end

-- The binding may have gone since the node looked, or another program may have misused one of the queue's keys.
local function can_take(queue, item)
  if queue.deleted or lifecycle.check(queue) or not queue:get('bound') then return false end
  return not admission.would_drop_dead(queue, item)
end

-- reroute: add dead letters to a queue that is bound to their exchange. Those that it cannot take go to the fallback.
-- op: queue; first and last; fallback, a far queue, or false if `queue` is the fallback itself;
--     counter, the total of the letters that have gone there; is_metered, if they come from a queue that is.
ops.reroute = {}

function ops.reroute.check(op, scope)
  if not op.fallback then return lifecycle.check_op(op, scope) end
end

function ops.reroute.run(op, scope)
  local queue, terms, missed = Queue.open(scope, op.queue), {dead = true, is_metered = op.is_metered}, 0
  for i = op.first, op.last do
    local item = scope.args[i]
    if op.fallback and can_take(queue, item) then
      admission.take_in(queue, item, terms)
    else
      admission.pass_on(scope, op.fallback or op.queue, unrouted(item), terms)
      missed = missed + 1
    end
  end
  if missed > 0 then require('home').apply({op = 'tally', counter = op.counter, amount = missed}) end
end

return ops
