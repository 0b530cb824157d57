-- The ops that add messages to queues and topics.

local admission, batch = require('admission'), require('batch')
local lifecycle, Queue, units = require('lifecycle'), require('queue'), require('units')

local full = batch.check_not_full()
local ops = {}

-- publish: add messages to a stream or the back of a queue, now or later.
-- op: queue; first and last, the envelopes' places;
--     delay (ms) or at (ms since 1970), if later; keeps_turn, if they are repeating jobs with keys (see jobs.lua);
--     bound, if a binding asked for these copies;
--     replaces, if any has a replace id; charges (see meters.lua); on_allowance (see batch.lua).
ops.publish = {}

function ops.publish.check(op, scope, plan)
  local queue = Queue.open(scope, op.queue)
  return admission.check(queue, scope.args, op, plan) or batch.check_memory(queue, scope.args, op, plan)
end

function ops.publish.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  if not (batch.request.has_copies and require('copies').put_off(queue, scope.args, op)) then
    admission.publish(queue, scope.args, op)
  end
end

-- offer: one queue's copy of a broadcast. It neither creates the queue nor counts as using it, and a
-- full queue misses it without holding up the rest.
-- op: as for publish; also, ops to run if it is stored.
-- Returns 1 if it was stored, 2 if there was no room, or 0 if there is no such queue.
ops.offer = {}

function ops.offer.check(op, scope, plan)
  return full or units.check(op.also, scope, plan)
end

function ops.offer.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  if lifecycle.check(queue) or not lifecycle.exists(queue) then return 0 end
  if admission.check_limits(queue, scope.args, op, {}) or batch.check_memory(queue, scope.args, op, {}) then
    queue:count('missed', 1)
    return 2
  end
  admission.store(queue, scope.args, op)
  units.run(op.also, scope)
  return 1
end

-- once: run some ops for each message that has not come under the same id within a window.
-- op: the terms of dedupe.lua; ops; on_allowance, if they are. If there are several ids, each op names an item for each.
--     In a two-phase commit it may have a number as a `guard`, and a `doubt`, the reason to refuse it unless it is a repeat.
-- Returns Deduped.
ops.once = {}

-- Returns a list of ops for each stretch of messages that lies between repeats.
local function without_repeats(op, repeats)
  if not repeats[1] then return {op.ops} end
  local lists, from = {}, 1
  for i = 1, #repeats + 1 do
    local to = (repeats[i] or #op.ids + 1) - 1
    if to >= from then
      local list = {}
      for j, whole in ipairs(op.ops) do
        list[j] = require('common').copy(whole)
        list[j].first, list[j].last = whole.first + from - 1, whole.first + to - 1
      end
      lists[#lists + 1] = list
    end
    from = to + 2
  end
  return lists
end

function ops.once.check(op, scope, plan)
  local dedupe = require('dedupe')
  local refusal = dedupe.check_key(op, scope)
  if refusal then return refusal end
  local repeats, new = dedupe.sift(op, scope)
  if op.doubt and new[1] then return op.doubt end
  for _, list in ipairs(without_repeats(op, repeats)) do
    refusal = units.check(list, scope, plan)
    if refusal then return refusal end
  end
  return new[1] and dedupe.check_room(op, scope, #new, plan)
end

function ops.once.run(op, scope)
  local dedupe, results = require('dedupe'), nil
  local repeats, new = dedupe.sift(op, scope)
  for _, list in ipairs(without_repeats(op, repeats)) do
    results = units.run(list, scope)
  end
  if op.guard and repeats[1] then table.insert(batch.skipped, op.guard) end
  -- A queue that missed a broadcast should get the retry.
  local is_missed = results and op.ops[1] and op.ops[1].op == 'offer' and results[1] ~= 1
  if not is_missed then dedupe.remember(op, scope, new) end
  return RECORD.Deduped{repeats = repeats, results = results}
end

return ops
