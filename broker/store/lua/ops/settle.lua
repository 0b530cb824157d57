-- The ops that take messages out of pending lists.

local batch, common, envelope = require('batch'), require('common'), require('envelope')
local lifecycle, Queue, waiting = require('lifecycle'), require('queue'), require('waiting')

local call = redis.call
local ops, fates, verified = {}, {}, {}

local LOST = CODE.REQUEUED .. 'Redis no longer has the messages that this connection held; they may be delivered again'

local function is_own_and_open(queue, holder)
  return common.lease_of(holder) == batch.request.lease and tonumber(call('HGET', queue.holders, holder))
end

function fates.requeue(queue, items)
  local order = require('groups').restore_order(items)
  for i = #items, 1, -1 do
    waiting.take_back(queue, envelope.returned(items[order[i]], 0))
  end
end

function fates.retry(queue, items, op)
  for _, item in ipairs(items) do
    waiting.take_back(queue, envelope.returned(item, 1), common.after(op.delay))
  end
end

function fates.give_up(queue, items, op, scope)
  for _, item in ipairs(items) do
    if op.as_body then item = envelope.wrap(item) end
    require('admission').give_up(queue, item, op.cause, op.dead_letter_rule, scope)
  end
end

-- settle: take messages out of a pending list, by position, and send them to their fate.
-- op: queue; holder; pending and length, of the list; a removal's fields (see pending.lua); and unless they are
--     consumed, fate, positions and any answer, which is the event that has led to that fate.
--     "retry" takes delay (ms). "give_up" takes cause, dead_letter_rule and as_body.
ops.settle = {}

function ops.settle.check(op, scope)
  local queue = Queue.open(scope, op.queue)
  -- Only the first op on a list in a batch sees it as the node last did.
  if not verified[op.holder] then
    if not is_own_and_open(queue, op.holder) or call('LLEN', scope.keys[op.pending]) ~= op.length then return LOST end
    verified[op.holder] = true
  end
  if not (op.positions or queue.is_damaged) then return nil end -- An ACK touches none of the queue's other keys.
  local misuse = lifecycle.check(queue)
  if misuse or not op.dead_letter_rule then return misuse end
  return lifecycle.check_op(op.dead_letter_rule, scope)
end

function ops.settle.run(op, scope)
  local queue, pending = Queue.open(scope, op.queue), scope.keys[op.pending]
  if op.positions then
    local items = {}
    for i, position in ipairs(op.positions) do
      items[i] = call('LINDEX', pending, -1 - position)
    end
    if queue.traced and op.answer then
      require('trace').note_each(queue, op.answer, items, 1, #items, op.delay and common.after(op.delay))
    end
    fates[op.fate](queue, items, op, scope)
  else
    queue:sample()
    queue:count('acked', op.count)
  end
  require('pending').remove(queue, pending, op, scope)
end

-- suspect: give some messages of a pending list a new record of crashes, or none. Safe to run twice.
-- op: queue; pending; suspects, each {its position, its id, the record or false}.
ops.suspect = {}

function ops.suspect.run(op, scope)
  for _, suspect in ipairs(op.suspects) do
    local position, id, record = unpack(suspect)
    local item = call('LINDEX', scope.keys[op.pending], -1 - position)
    if item and envelope.inspect(item) and envelope.identity(item) == id then
      batch.write('LSET', scope.keys[op.pending], -1 - position, envelope.suspected(item, record))
    end
  end
end

-- dispose: take a job out of a pending list by its value, so that a refusal disturbs no positions.
-- It is for a list whose messages are all settled this way.
-- op: queue; holder; pending; item, its place; fires, unless it is being put off;
--     instead, the place of what is to wait in its stead, with delay (ms) or at (ms since 1970).
-- A job that has been cancelled or replaced may not fire, and nothing waits in its stead.
-- Returns 1 if something does.
ops.dispose = {}

function ops.dispose.check(op, scope)
  local queue, item = Queue.open(scope, op.queue), scope.args[op.item]
  if op.fires and (require('cancelling').covers(queue, item) or not require('jobs').may_fire(queue, item)) then
    return CODE.CONFLICT .. 'the job has been cancelled or replaced'
  end
  local misuse = lifecycle.check(queue)
  if misuse then return misuse end
  if not is_own_and_open(queue, op.holder) then return LOST end
end

-- The job may have been sent again, or in a two-phase commit have been cancelled since the check.
local function fire(queue, item, next_turn, time)
  local cause = require('replace_ids').let_go(queue, item)
  queue:count('acked', 1)
  if queue.traced then require('trace').note(queue, WHAT.FIRED, item, not cause and time) end
  if cause then return require('jobs').hand_over(queue, item, cause == 'replaced' and next_turn, time) end
  if next_turn then waiting.delay(queue, next_turn, time) end
  return next_turn
end

local function put_off(queue, item, instead, time)
  if not require('cancelling').covers(queue, item) then return waiting.take_back(queue, instead, time) end
  require('cancelling').note_dropped(queue, item)
  if queue.traced then require('trace').note(queue, WHAT.DROPPED, item) end
  if require('replace_ids').let_go(queue, item) then require('jobs').hand_over(queue, item) end
end

function ops.dispose.run(op, scope)
  local queue, item = Queue.open(scope, op.queue), scope.args[op.item]
  if batch.write('LREM', scope.keys[op.pending], -1, item) == 0 then return end
  require('pending').count_off(queue, {item})
  local instead, time = op.instead and scope.args[op.instead], op.at or op.delay and common.after(op.delay)
  local dispose = op.fires and fire or put_off
  return dispose(queue, item, instead, time) and 1 or 0
end

return ops
