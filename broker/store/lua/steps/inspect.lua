-- Steps that only read.

-- describe: a queue's figures.
-- op: queue.
-- Returns {ready, delayed, consumers, when the oldest ready message was sent or 0, the meta hash as a list}.

steps.describe = {}

function steps.describe.run(op)
  local queue, consumers = Queue.open(op.queue), 0
  if queue:check() then return {0, 0, 0, 0, {}} end
  for _, entry in pairs(demand.entries(queue)) do
    consumers = consumers + entry.consumers
  end
  local length, oldest = queue:length(), math.huge
  for _, list in ipairs(length > 0 and queue:lists() or {}) do
    local item = read('LINDEX', list.key, -1)
    if item and envelope.inspect(item) then oldest = math.min(oldest, envelope.fields(item).enqueued) end
  end
  return {length, read('ZCARD', queue.delayed), consumers, oldest < math.huge and oldest or 0,
    read('HGETALL', queue.meta)}
end

-- outline: where a queue's messages are.
-- op: queue.
-- Returns {its holders, for each ready list {rank, the bookmarks of its front and its end}}.

steps.outline = {check = check_queue}

function steps.outline.run(op)
  local queue, lists = Queue.open(op.queue), {}
  for i, list in ipairs(queue:lists()) do
    local shift = queue:shift(list)
    lists[i] = {list.rank, shift, shift + read('LLEN', list.key)}
  end
  return {read('HKEYS', queue.holders), lists}
end

-- browse: read a slice of a ready list, by bookmarks, or of a pending list, by positions.
-- op: queue and rank, or pending; from; to.
-- Returns {where the next slice begins, the list's shift, the first one's position, envelopes}.

steps.browse = {}

function steps.browse.run(op)
  local key, shift = op.pending and KEYS[op.pending], 0
  if not key then
    local queue = Queue.open(op.queue)
    local list = queue:list_of_rank(op.rank)
    key, shift = list.key, queue:shift(list)
  end
  local from = math.max(op.from, shift)
  local items = read_from(key, from - shift, math.min(op.to - from, SLICE_ITEMS), SLICE_BYTES / 4)
  local envelopes = {}
  for _, item in ipairs(items) do
    if item ~= '' or not op.pending then envelopes[#envelopes + 1] = envelope.view(item) end
  end
  return {#items > 0 and from + #items or op.to, shift, from - shift, envelopes}
end

-- browse_delayed: read a slice of the delayed set, in the order in which it is due.
-- op: queue; due and sequence, of the last one read, or 0.
-- Returns a list of {due, sequence, envelope}.

steps.browse_delayed = {check = check_queue}

function steps.browse_delayed.run(op)
  local queue, found, bytes = Queue.open(op.queue), {}, 0
  local from = queue:delayed_place(op.due, op.sequence + 1)
  while #found < SLICE_ITEMS / 2 and bytes < SLICE_BYTES / 4 do
    local member, due = unpack(read('ZRANGE', queue.delayed, from + #found, from + #found, 'WITHSCORES'))
    if not member then break end
    local sequence, item = split_delayed(member)
    found[#found + 1], bytes = {tonumber(due), sequence, envelope.view(item)}, bytes + #item
  end
  return found
end
