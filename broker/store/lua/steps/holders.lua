-- attach: register a pending list, so that it may claim. Safe to run twice.
-- op: queue; holder, the list's id; consumers, how many subscriptions share it.

steps.attach = {}

function steps.attach.check(op, plan)
  return check_queue(op) or Queue.open(op.queue):check_new(plan)
end

function steps.attach.run(op)
  local queue = Queue.open(op.queue)
  queue:enrol()
  write('HSET', keys.lease, 'queue:' .. queue.tag, 1)
  local before = tonumber(read('HGET', queue.holders, op.holder))
  write('HSET', queue.holders, op.holder, op.consumers)
  demand.adjust(queue, batch.lease, before and 0 or 1, op.consumers - (before or 0))
end

-- bar: stop claims on a queue until `release`, by means of a holder that has no list and is closing.
-- Safe to run twice.
-- op: queue; holder.

steps.bar = {check = check_queue}

function steps.bar.run(op)
  local queue = Queue.open(op.queue)
  if write('HSETNX', queue.holders, op.holder, 'closing') == 0 then return end
  write('HSET', keys.lease, 'queue:' .. queue.tag, 1)
  queue:count('closing', 1)
  demand.adjust(queue, batch.lease, 1, 0)
end

-- release: return a slice of a pending list to the front of its queue, newest first, and forget
-- the list once it is empty. Any node may run it, on its own list or on a lapsed lease's.
-- op: queue; holder; pending, the list's key; lease and lease_key, of the holder.
-- Returns 1 if it must run again.

steps.release = {}

function steps.release.check(op)
  return check_queue(op) or read('HEXISTS', KEYS[op.lease_key], 'pinned:' .. op.holder) == 1
    and 'what the connection held returns when its last transaction has been finished or undone'
end

function steps.release.run(op)
  local queue, pending = Queue.open(op.queue), KEYS[op.pending]
  local state = read('HGET', queue.holders, op.holder)
  local consumers = tonumber(state) or 0
  local items, bytes, returned = 0, 0, 0
  while items < 4 * SLICE_ITEMS and bytes < SLICE_BYTES do
    local item = read('LINDEX', pending, 0)
    if not item then break end
    if item ~= '' then
      queue:put_back(envelope.inspect(item) and envelope.returned(item, 0) or item)
      returned = returned + 1
    end
    write('LTRIM', pending, 1, -1)
    items, bytes = items + 1, bytes + #item
  end
  if returned > 0 then queue:count('returned', returned) end

  if read('EXISTS', pending) == 1 then
    if state and state ~= 'closing' then
      write('HSET', queue.holders, op.holder, 'closing')
      queue:count('closing', 1)
      demand.adjust(queue, op.lease, 0, -consumers)
    end
    return 1
  end
  if not state then return 0 end

  if state == 'closing' then queue:count('closing', -1) end
  if queue:length() > 0 then
    if read('EXISTS', queue.groups) == 1 then queue:rewind() end -- its groups are free again
    queue:report_filled() -- it may have been exclusive, or been holding up claims
  end
  write('HDEL', queue.holders, op.holder)
  if demand.adjust(queue, op.lease, -1, -consumers) <= 0 then
    write('HDEL', KEYS[op.lease_key], 'queue:' .. queue.tag)
  end
  demand.wake_rivals(queue)
  if read('EXISTS', queue.holders) == 0 then
    write('UNLINK', queue.groups)
    queue:note_use()
    queue:tend_by(now + (queue.policy.expire_after or batch.idle_ms))
  end
  return 0
end
