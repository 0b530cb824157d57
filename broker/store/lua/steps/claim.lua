-- claim: move ready messages to pending lists, sharing them among the takers in the order given.
-- op: queue; want, see demand.lua; count and size, the most to move in all;
--     takers, each {holder, pending, count, size}. A size may be passed by one message;
--     direct, whether this batch's arrivals may bypass the ready list.
-- The takers may be only the first few of the consumers that the want's weight counts.
-- Returns {what demand.finish does, messages still ready that this node may take, messages left
--          for other nodes, 1 if it stopped at a message with a group,
--          for each taker 0 if its holder is gone, or else its envelopes, then its spans of ARGV}.

-- Across all the claims of this batch.
local bytes_left = 2 * SLICE_BYTES
local NOTHING = {}

-- Appends to `items`, and returns the number and size of what it moved.
local function move_from(queue, list, pending, count, size, items)
  local moved, bytes, weighs = 0, 0, queue.policy.max_bytes
  while moved < count and bytes < size and not queue.met_group do
    local item = redis.call('LMOVE', list.key, pending, 'RIGHT', 'LEFT')
    if not item then break end
    changed = true
    local whole, grouped = envelope.inspect(item)
    if not whole then
      item = envelope.wrap(item)
      write('LSET', pending, 0, item)
    end
    if grouped then
      write('LMOVE', pending, list.key, 'LEFT', 'RIGHT')
      queue.met_group = true
    else
      items[#items + 1], moved, bytes = item, moved + 1, bytes + #item
      if weighs then queue:weigh(item, -1) end
    end
  end
  return moved, bytes
end

-- `stored` is how many messages the ready lists have. `removed` counts what leaves each; arrivals count
-- under the first, since a queue that has any has only that one.
-- Returns the taker's portion, and the number and size of its messages.
local function move(queue, pending, count, size, stored, removed)
  local portion, moved, bytes = {}, 0, 0
  for i, list in ipairs(queue:lists_so_far()) do
    local more, more_bytes = move_from(queue, list, pending, math.min(count, stored) - moved, size - bytes, portion)
    moved, bytes, removed[i] = moved + more, bytes + more_bytes, (removed[i] or 0) + more
  end
  if moved == stored and queue.arriving > 0 then
    local more, more_bytes, stopped_short = arrivals.hand_over(queue, pending, count - moved, size - bytes, portion)
    moved, bytes, removed[1] = moved + more, bytes + more_bytes, removed[1] + more
    if stopped_short then arrivals.store(queue) end -- for the next claim to look into
  end
  return portion, moved, bytes
end

steps.claim = {check = check_queue}

function steps.claim.run(op)
  local queue = Queue.open(op.queue)
  if queue.policy.group then
    local wanted = 0
    for _, taker in ipairs(op.takers) do
      wanted = wanted + taker.count
    end
    streams.top_up(queue, math.min(wanted, op.count), math.min(op.size, bytes_left))
  end
  if not op.direct then arrivals.store(queue) end
  local turn, removed = demand.begin(queue, op.want), {}
  local count, size, taken, claimed = math.min(turn.share, op.count), op.size, 0, {}
  for i, taker in ipairs(op.takers) do
    if turn.mine and (taken >= count or size <= 0 or bytes_left <= 0) then
      claimed[i] = NOTHING
    elseif is_open(queue, taker.holder) then
      local even_part = math.ceil((count - taken) / math.max(1, op.want[1] - i + 1))
      local portion, moved, bytes = move(queue, KEYS[taker.pending], math.min(even_part, taker.count),
        math.min(size, taker.size), turn.available - taken - queue.arriving, removed)
      claimed[i], taken, size, bytes_left = portion, taken + moved, size - bytes, bytes_left - bytes
    else
      claimed[i] = 0
    end
  end
  for i, number in ipairs(removed) do
    queue:note_removed(queue:lists_so_far()[i], number)
  end
  return {demand.finish(queue, turn, taken), turn.share - taken, turn.available - turn.share,
    queue.met_group and 1 or 0, claimed}
end
