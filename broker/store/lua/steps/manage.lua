-- What operators do to queues. Each op has `queue`.

-- mark: set or clear `kept` (it outlives being idle) or `paused` (nothing is handed out).
-- op: field; on.

steps.mark = {check = steps.attach.check}

function steps.mark.run(op)
  local queue = Queue.open(op.queue)
  queue:enrol()
  if op.on then return write('HSET', queue.meta, op.field, 1) end
  write('HDEL', queue.meta, op.field)
  queue:report_filled()
  demand.wake_rivals(queue)
  queue:tend_by(now + batch.idle_ms)
end

local function note_dropped(queue, count)
  if count > 0 then
    write('HDEL', queue.meta, 'bytes', 'weighed') -- what is left is weighed again when that matters
    queue:count('dropped', count)
    queue:count('unclaimed', count)
  end
  return count
end

-- purge: drop a slice of the oldest messages of a ready list, or of the delayed set.
-- op: rank and `to`, a bookmark not to go beyond; or else `most`, of the delayed.
-- Returns how many it dropped.

steps.purge = {check = check_queue}

function steps.purge.run(op)
  local queue = Queue.open(op.queue)
  if not op.rank then
    return note_dropped(queue, write('ZREMRANGEBYRANK', queue.delayed, 0, math.min(op.most, 4 * SLICE_ITEMS) - 1))
  end
  local list = queue:list_of_rank(op.rank)
  local count = math.max(0, math.min(op.to - queue:shift(list), read('LLEN', list.key), 16 * SLICE_ITEMS))
  write('LTRIM', list.key, 0, -1 - count)
  queue:note_removed(list, count)
  return note_dropped(queue, count)
end

-- delete: remove a queue, its bindings and what it holds.
-- Returns 0, having done nothing, if it has consumers.

steps.delete = {check = check_queue}

function steps.delete.run(op)
  local queue = Queue.open(op.queue)
  if read('EXISTS', queue.holders) == 1 then return 0 end
  bindings.save(queue.tag, {})
  queue:delete()
  return 1
end

-- relocate: take chosen messages out of a ready list or the delayed set, if they are still there, and
-- move them or drop them.
-- op: window, as for `take`; or else delayed, a list of picks with `due` and `sequence`.
--     A pick has `to`, a queue, unless it is to be dropped, and `item`, a place in ARGV, if it changes.
--     One with `delay` (ms) stays in the queue, and waits that long.
-- Returns {how many it took, the reason if a queue had no room, which ends it}.

steps.relocate = {check = check_queue}

function steps.relocate.run(op)
  local queue, count, refusal = Queue.open(op.queue), 0, false

  local function send_on(item, pick)
    if pick.to then
      item = pick.item and ARGV[pick.item] or item
      local target = not is_far(pick.to) and Queue.open(pick.to)
      refusal = target and (target:check() or target:check_new({}) or target:check_room({item}, 1, 1, {})) or false
      if refusal then return false end
      Queue.pass_on(pick.to, item, envelope.expiry(item))
    end
    queue:count(pick.to and 'moved' or 'dropped', 1)
    count = count + 1
    return true
  end

  if op.window then queue:extract(op.window, send_on) end
  for _, pick in ipairs(op.delayed or {}) do
    local place = queue:delayed_place(pick.due, pick.sequence)
    local sequence, item = split_delayed(read('ZRANGE', queue.delayed, place, place)[1] or '')
    if sequence == pick.sequence and pick.delay then
      write('ZADD', queue.delayed, 'LT', integer(after(pick.delay)), string.format('%016x', sequence) .. item)
      queue:tend_by(after(pick.delay))
    elseif sequence == pick.sequence then
      if not send_on(item, pick) then break end
      write('ZREMRANGEBYRANK', queue.delayed, place, place)
      queue:weigh_delayed(item, -1)
    end
  end
  if count > 0 then queue:count('unclaimed', count) end
  return {count, refusal or ''}
end
