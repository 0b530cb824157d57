-- tend: do a slice of whatever time has made due on a queue, and note when to come back.
-- It also repairs the queue's entries in the indexes. Safe to run at any time, on any node.
-- op: queue.

local SEQUENCE_SIZE, CHUNK = 16, 32

-- Each chore returns when it is next due, or nothing.

local function promote_delayed(queue)
  local items, bytes = {}, 0
  repeat
    local members = read('ZRANGE', queue.delayed, '-inf', integer(now), 'BYSCORE', 'LIMIT', #items, CHUNK)
    for _, member in ipairs(members) do
      items[#items + 1] = string.sub(member, SEQUENCE_SIZE + 1)
      bytes = bytes + #member
    end
  until #members < CHUNK or #items >= SLICE_ITEMS or bytes >= SLICE_BYTES
  for i = #items, 1, -1 do
    queue:put_back(items[i])
  end
  if #items > 0 then write('ZREMRANGEBYRANK', queue.delayed, 0, #items - 1) end
  return tonumber(read('ZRANGE', queue.delayed, 0, 0, 'WITHSCORES')[2])
end

local function forget_if_idle(queue)
  if read('EXISTS', queue.holders, queue.delayed) > 0 or queue:length() > 0 then
    queue:enrol()
    if not read('ZSCORE', keys.queues, queue.tag) then write('ZADD', keys.queues, 0, queue.tag) end
    return
  end
  local time = (queue:get('used') or queue:get('created') or 0) + batch.idle_ms
  if time > now then return time end
  queue:delete()
end

steps.tend = {}

function steps.tend.run(op)
  local queue = Queue.open(op.queue)
  local next_due = math.huge
  if queue:check() then
    -- Someone has to remove a key by hand first.
    next_due = now + 1000
  else
    for _, chore in ipairs({promote_delayed, forget_if_idle}) do
      next_due = math.min(next_due, chore(queue) or math.huge)
    end
  end
  if next_due ~= (tonumber(read('ZSCORE', keys.due, queue.tag)) or math.huge) then
    write('ZREM', keys.due, queue.tag)
    queue.tended_by = nil
    if next_due < math.huge then queue:tend_by(next_due) end
  end
end

-- due: which queues want tending.
-- op: count, the most to name.
-- Returns their tags. The wait for the next one is reported as news.

steps.due = {}

function steps.due.run(op)
  local tags = read('ZRANGE', keys.due, '-inf', integer(now), 'BYSCORE', 'LIMIT', 0, op.count)
  local following = read('ZRANGE', keys.due, #tags, #tags, 'WITHSCORES')[2]
  if following then report('due', following - now) end
  return tags
end
