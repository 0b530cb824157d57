-- Steps that only read.

-- describe: a queue's figures.
-- op: queue.
-- Returns {ready, delayed, consumers, the meta hash as a list}.

steps.describe = {}

function steps.describe.run(op)
  local queue, consumers = Queue.open(op.queue), 0
  if queue:check() then return {0, 0, 0, {}} end
  for _, entry in pairs(demand.entries(queue)) do
    consumers = consumers + entry.consumers
  end
  return {queue:length(), read('ZCARD', queue.delayed), consumers, read('HGETALL', queue.meta)}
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
-- Returns {where the next slice begins, envelopes}.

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
  return {#items > 0 and from + #items or op.to, envelopes}
end
