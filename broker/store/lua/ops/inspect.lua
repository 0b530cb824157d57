-- The ops that read, and change no message.

local batch, common, envelope = require('batch'), require('common'), require('envelope')
local lifecycle, Queue, waiting = require('lifecycle'), require('queue'), require('waiting')

local call = redis.call
local ops = {}

-- describe: a queue's figures.
-- op: queue.
-- Returns a Description.
ops.describe = {}

function ops.describe.run(op, scope)
  local queue, consumers, oldest = Queue.open(scope, op.queue), 0, math.huge
  if lifecycle.check(queue) or queue.policy.is_alias then
    return RECORD.Description{ready = 0, delayed = 0, consumers = 0, oldest = 0, meta = {}, holders = 0}
  end
  for _, entry in pairs(require('fair_share').entries(queue)) do
    consumers = consumers + entry.consumers
  end
  for _, list in ipairs(waiting.lists(queue)) do
    oldest = math.min(oldest, list.length > 0 and waiting.oldest(queue, list) or math.huge)
  end
  queue:save_counters()
  return RECORD.Description{
    ready = waiting.length(queue),
    delayed = call('ZCARD', queue.delayed),
    consumers = consumers,
    oldest = oldest < math.huge and oldest or 0,
    meta = call('HGETALL', queue.meta),
    holders = call('HLEN', queue.holders),
  }
end

-- Returns a Span for each of the queue's ready lists.
local function spans_of(queue)
  local spans = {}
  waiting.make_bookmarks_exact(queue)
  for i, list in ipairs(waiting.lists(queue)) do
    local front = queue:get(list.shift) or 0
    spans[i] = RECORD.Span{
      priority = list.priority,
      front = front,
      end_at = front + list.length,
      put_back = queue:get('put_back:' .. list.priority) or 0,
      raised = queue:get('raised:' .. list.priority) or 0,
    }
  end
  return spans
end

-- outline: where a queue's messages are.
-- op: queue.
-- Returns an Outline.
ops.outline = {}

function ops.outline.check(op, scope)
  local queue = Queue.open(scope, op.queue)
  return lifecycle.check_not_alias(queue) or lifecycle.check(queue)
end

function ops.outline.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  return RECORD.Outline{holders = call('HKEYS', queue.holders), lists = spans_of(queue)}
end

-- extent: where a queue's messages end.
-- op: queue; is_count, if a change is to keep to these messages, so that the ends of the lists have to be followed.
-- Returns its Ends.
ops.extent = {check = lifecycle.check_op}

function ops.extent.run(op, scope)
  local queue, streams = Queue.open(scope, op.queue), require('streams')
  local spans, last = spans_of(queue), nil
  if op.is_count and queue:get('created') then waiting.note_counted(queue) end
  if queue.policy.stream and not streams.check(queue) then
    last = call('XREVRANGE', streams.key(queue), '+', '-', 'COUNT', 1)[1]
  end
  return RECORD.Ends{
    time = require('eras').now(),
    created = queue:get('created') or 0,
    enqueued = queue:get('enqueued') or 0,
    pulled = queue:get('pulled') or 0,
    sequence = queue:get('sequence') or 0,
    replaced = queue:get('replaced') or 0,
    ready = waiting.length(queue),
    delayed = call('ZCARD', queue.delayed),
    pending = queue:pending(),
    read = streams.place_of(queue) or '0-0',
    last = last and last[1] or '0-0',
    lists = spans,
  }
end

-- browse: read a slice of a ready list, by bookmarks, or of a pending list, by positions.
-- op: queue and priority, or pending; from; to; contains, a text without which a whole message reads as a blank.
-- Returns a ListSlice, or the name of a page that has to be fetched first.
ops.browse = {check = lifecycle.check_op}

function ops.browse.run(op, scope)
  local count, size, shift, blank, slice = batch.SLICE_ITEMS, batch.SLICE_BYTES / 4, 0, '', {from = op.from}
  if op.pending then
    slice.items = common.read_list(scope.keys[op.pending], op.from, math.min(op.to - op.from, count), size)
  else
    local queue = Queue.open(scope, op.queue)
    waiting.make_bookmarks_exact(queue)
    local list = waiting.list_for(queue, op.priority)
    shift, blank = queue:get(list.shift) or 0, ENVELOPE.BLANK
    slice = waiting.read(queue, list, math.max(0, op.from - shift), count, size, op.to - shift)
  end
  local items = slice.items
  for i, item in ipairs(items) do
    local is_wanted = item ~= blank
      and (not op.contains or envelope.is_stub(item) or string.find(item, op.contains, 1, true))
    items[i] = is_wanted and envelope.view(item) or ''
  end
  if slice.page then return slice.page end
  local following = #items > 0 and shift + slice.from + #items or op.to
  return RECORD.ListSlice{following = following, shift = shift, position = slice.from, items = items}
end

-- browse_back: read a slice of a stream, the newest entry first.
-- op: queue; before, an entry id.
-- Returns a StreamSlice.
ops.browse_back = {}

function ops.browse_back.check(op, scope)
  return require('streams').check(Queue.open(scope, op.queue))
end

function ops.browse_back.run(op, scope)
  local streams = require('streams')
  local stream = streams.key(Queue.open(scope, op.queue))
  local items, last, has_more = streams.read(stream, batch.SLICE_ITEMS, batch.SLICE_BYTES / 4, function(wanted, previous)
    return call('XREVRANGE', stream, '(' .. (previous or op.before), '-', 'COUNT', wanted)
  end)
  return RECORD.StreamSlice{items = items, last = last or op.before, has_more = has_more}
end

-- browse_delayed: read a slice of the delayed set, in the order in which it is due.
-- op: queue; due and sequence, of the last one read, or 0; most, if fewer than a whole slice are wanted.
-- Returns a list of DelayedItems.
ops.browse_delayed = {check = lifecycle.check_op}

function ops.browse_delayed.run(op, scope)
  local delayed, queue, found, bytes = require('delayed'), Queue.open(scope, op.queue), {}, 0
  local from = delayed.index_of(queue, op.due, op.sequence + 1)
  local most = math.min(op.most or math.huge, batch.SLICE_ITEMS / 2)
  while #found < most and bytes < batch.SLICE_BYTES / 4 do
    local member, due = delayed.at(queue, from + #found)
    if not member then break end
    local sequence, item = delayed.split(member)
    found[#found + 1] = RECORD.DelayedItem{due = due, sequence = sequence, item = envelope.view(item)}
    bytes = bytes + #item
  end
  return found
end

-- delayed_after: how much of the delayed set follows a place in it. A queue whose keys are misused has nothing there.
-- op: queue; due and sequence, as for browse_delayed.
-- Returns a DelayedRest.
ops.delayed_after = {}

function ops.delayed_after.run(op, scope)
  local delayed, queue = require('delayed'), Queue.open(scope, op.queue)
  if call('EXISTS', queue.delayed) == 0 or lifecycle.check(queue) then return RECORD.DelayedRest{length = 0, due = 0} end
  local from = delayed.index_of(queue, op.due, op.sequence + 1)
  local _, due = delayed.at(queue, from)
  return RECORD.DelayedRest{length = call('ZCARD', queue.delayed) - from, due = due or 0}
end

return ops
