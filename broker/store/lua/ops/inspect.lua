-- The ops that read, and change no message.

local batch, common, envelope = require('batch'), require('common'), require('envelope')
local lifecycle, Queue, waiting = require('lifecycle'), require('queue'), require('waiting')

local call = redis.call
local ops = {}

-- describe: a queue's figures.
-- op: queue.
-- Returns {ready, delayed, consumers, when the oldest ready message was sent or 0, the meta hash as a list}.
ops.describe = {}

function ops.describe.run(op, scope)
  local queue, consumers, oldest = Queue.open(scope, op.queue), 0, math.huge
  if lifecycle.check(queue) then return {0, 0, 0, 0, {}} end
  for _, entry in pairs(require('fair_share').entries(queue)) do
    consumers = consumers + entry.consumers
  end
  for _, list in ipairs(waiting.lists(queue)) do
    local item = list.length > 0 and waiting.front(queue, list)
    if item and envelope.inspect(item) then oldest = math.min(oldest, envelope.fields(item).enqueued) end
  end
  queue:save_counters()
  return {waiting.length(queue), call('ZCARD', queue.delayed), consumers, oldest < math.huge and oldest or 0,
    call('HGETALL', queue.meta)}
end

-- outline: where a queue's messages are.
-- op: queue.
-- Returns {its holders, for each ready list {priority, the bookmarks of its front and its end}}.
ops.outline = {check = lifecycle.check_op}

function ops.outline.run(op, scope)
  local queue, lists = Queue.open(scope, op.queue), {}
  waiting.compact(queue)
  for i, list in ipairs(waiting.lists(queue)) do
    local shift = queue:get(list.shift) or 0
    lists[i] = {list.priority, shift, shift + list.length}
  end
  return {call('HKEYS', queue.holders), lists}
end

-- browse: read a slice of a ready list, by bookmarks, or of a pending list, by positions.
-- op: queue and priority, or pending; from; to.
-- Returns {where the next slice begins, the list's shift, the first one's position, envelopes}.
ops.browse = {check = lifecycle.check_op}

function ops.browse.run(op, scope)
  local key, shift = op.pending and scope.keys[op.pending], 0
  if not key then
    local queue = Queue.open(scope, op.queue)
    waiting.compact(queue)
    local list = waiting.list_for(queue, op.priority)
    key, shift = list.key, queue:get(list.shift) or 0
  end
  local from = math.max(op.from, shift)
  local items = common.read_list(key, from - shift, math.min(op.to - from, batch.SLICE_ITEMS), batch.SLICE_BYTES / 4)
  local envelopes = {}
  for _, item in ipairs(items) do
    if item ~= '' or not op.pending then envelopes[#envelopes + 1] = envelope.view(item) end
  end
  return {#items > 0 and from + #items or op.to, shift, from - shift, envelopes}
end

-- browse_delayed: read a slice of the delayed set, in the order in which it is due.
-- op: queue; due and sequence, of the last one read, or 0.
-- Returns a list of {due, sequence, envelope}.
ops.browse_delayed = {check = lifecycle.check_op}

function ops.browse_delayed.run(op, scope)
  local delayed, queue, found, bytes = require('delayed'), Queue.open(scope, op.queue), {}, 0
  local from = delayed.index_of(queue, op.due, op.sequence + 1)
  while #found < batch.SLICE_ITEMS / 2 and bytes < batch.SLICE_BYTES / 4 do
    local member, due = delayed.at(queue, from + #found)
    if not member then break end
    local sequence, item = delayed.split(member)
    found[#found + 1], bytes = {due, sequence, envelope.view(item)}, bytes + #item
  end
  return found
end

return ops
