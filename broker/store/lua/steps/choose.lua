-- The two halves of a choosy claim. The node looks at a window, chooses, and takes what it chose.

local MOST_GROUPS = 65536

-- A group belongs to a pending list, for as long as that exists.
local function is_another_nodes(queue, group)
  local owner = group and read('HGET', queue.groups, group)
  return owner and lease_of(owner) ~= batch.lease and read('HEXISTS', queue.holders, owner) == 1
end

-- peek: read the heads of ready messages from some bookmarks on. See ready.lua for bookmarks.
-- op: queue; want; bookmarks, one for each rank from 0, or false for the front;
--     rewinds, as it was when they were made; count.
-- Returns {what demand.finish does, the node's share or -1 for no limit, rewinds, 1 if more follow,
--          windows}. A window is {rank, shift, its first position, heads}; a head is an envelope
--          without its body, or "" if the message is not for this node.

steps.peek = {check = check_queue}

function steps.peek.run(op)
  local queue = Queue.open(op.queue)
  if queue.policy.group then streams.top_up(queue, 2 * SLICE_ITEMS, SLICE_BYTES) end
  local turn, rewinds = demand.begin(queue, op.want), queue:get('rewinds') or 0
  local windows, count, size, more = {}, op.count, SLICE_BYTES, 0
  for _, list in ipairs(turn.available > 0 and queue:lists() or {}) do
    local shift, length = queue:shift(list), read('LLEN', list.key)
    local bookmark = rewinds == op.rewinds and op.bookmarks[list.rank + 1]
    local position = bookmark and math.max(0, bookmark - shift) or 0
    if position > length then position = 0 end -- another program has been popping
    local heads, bytes = read_from(list.key, position, count, size)
    for i, item in ipairs(heads) do
      item = envelope.view(item)
      heads[i] = is_another_nodes(queue, envelope.group(item)) and '' or envelope.head(item)
    end
    if #heads > 0 then windows[#windows + 1] = {list.rank, shift, position, heads} end
    count, size = count - #heads, size - bytes
    if position + #heads < length then more = 1 end
  end
  return {demand.finish(queue, turn, 0), turn.share < turn.available and turn.share or -1, rewinds, more, windows}
end

local function assign_group(queue, item, holder)
  local group, closes = envelope.group(item)
  if closes then
    write('HDEL', queue.groups, group)
    queue:rewind()
  elseif group and read('HGET', queue.groups, group) ~= holder then
    if read('HLEN', queue.groups) >= MOST_GROUPS then
      write('HDEL', queue.groups, read('HRANDFIELD', queue.groups))
    end
    write('HSET', queue.groups, group, holder)
  end
end

-- take: move chosen messages to pending lists, if they are still there.
-- op: queue; want; rewinds, as `peek` gave it; takers, each {holder, pending};
--     windows, as Queue:extract takes them, with a `taker` in each pick.
-- Returns {what demand.finish does, for each taker its envelopes, or 0 if its holder is gone,
--          for each message in turn its taker}.

steps.take = {check = check_queue}

function steps.take.run(op)
  local queue = Queue.open(op.queue)
  local turn, taken, order, count = demand.begin(queue, op.want), {}, {}, 0
  local allowed, rewound = turn.available > 0, (queue:get('rewinds') or 0) ~= op.rewinds
  for i, taker in ipairs(op.takers) do
    taken[i] = is_open(queue, taker.holder) and {} or 0
    allowed = allowed and taken[i] ~= 0
  end

  local function hand_out(item, pick)
    local taker, group = op.takers[pick.taker], envelope.group(item)
    if group and (rewound or is_another_nodes(queue, group)) then return false end
    item = envelope.inspect(item) and item or envelope.wrap(item)
    write('LPUSH', KEYS[taker.pending], item)
    assign_group(queue, item, taker.holder)
    table.insert(taken[pick.taker], item)
    table.insert(order, pick.taker)
    return true
  end

  for _, window in ipairs(allowed and op.windows or {}) do
    count = count + queue:extract(window, hand_out)
  end
  return {demand.finish(queue, turn, count), taken, order}
end
