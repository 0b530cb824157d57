-- Runs units. A unit is {lane, ops, queues (the places of those that it names)}, and is all or nothing.
--
-- An op is {check = function(op, scope, plan), run = function(op, scope)}, and is found by its name in one of
-- the files under ops/. `check` is optional and returns a reason to refuse, which begins with a code for the client, as in
-- `CODE.FULL .. 'the queue is full'`. Scripts do not roll back, so `run` must not fail once the checks have passed.
--
-- All of a unit's checks come before any of its ops has run. So they share a *plan*, a table in which each notes what its op
-- will add: `room` (see reservations.lua), `new_queues` (lifecycle.lua), `replaced` (admission.lua), `archived`
-- (ops/archive.lua), and `doubts` (ops/two_phase.lua).

local batch, Queue = require('batch'), require('queue')

local units, module_of = {}, OPS.MODULES

local function definition(op)
  return require(module_of[op.op])[op.op]
end

-- The node has a far queue's checks made in that queue's slot. But a full Redis is not sent the messages, so there would
-- be none to forward.
local function check_far(op)
  if op.drops then return nil end
  return batch.check_not_full(op.on_allowance)
end

-- Returns a reason to refuse.
function units.check(ops, scope, plan)
  for _, op in ipairs(ops) do
    local check = type(op.queue) == 'string' and check_far or definition(op).check
    local refusal = check and check(op, scope, plan)
    if refusal then return refusal end
  end
end

function units.run(ops, scope)
  local results = {}
  for i, op in ipairs(ops) do
    if type(op.queue) == 'string' then
      require('outbox').add_for_queue(op, scope.args, op.first, op.last, true)
      results[i] = 0
    else
      results[i] = definition(op).run(op, scope) or 0
    end
  end
  return results
end

-- Returns the ops' results, or the reason for which they were refused.
function units.attempt(ops, scope)
  return batch.attempt(function() return units.check(ops, scope, {}) or units.run(ops, scope) end)
end

-- Whether an earlier unit of the batch has changed the definition of one of the unit's queues.
local function is_stale(unit)
  for _, at in ipairs(unit.queues) do
    if Queue.open(batch.scope, at).is_stale then return true end
  end
  return false
end

-- Returns each unit's outcome: its ops' results, the reason for which it was refused, or 0 if it was not run. Once a unit
-- has been refused or found stale, no more of its lane is run, and the node decides what to send again. The same goes for a
-- unit that sets `batch.ends_turn`, since it has done far more than the node could have known.
function units.run_batch(list)
  local outcomes, stopped = {}, {}
  for i, unit in ipairs(list) do
    batch.lane, batch.ends_turn = unit.lane, false
    if stopped[unit.lane] or is_stale(unit) then
      outcomes[i] = 0
    else
      outcomes[i] = units.attempt(unit.ops, batch.scope)
    end
    stopped[unit.lane] = type(outcomes[i]) ~= 'table' or batch.ends_turn
  end
  batch.lane = nil
  return outcomes
end

return units
