-- settle: take messages out of a pending list, by position, and send them to their fate.
-- op: queue; holder; pending; length, what the node believes the list's to be; count, of messages;
--     trim, how many of the oldest entries to drop; holes, positions to blank after that;
--     compact, whether to remove blanks then; fate; and unless that is "consume", positions.
--     "retry" takes delay (ms). "dead" takes dead_letters (a queue), origin and reason.
-- Position 0 is the oldest entry. pending.py works the positions out.

local verified = {}
local fates = {}

function fates.requeue(queue, items)
  for i = #items, 1, -1 do
    queue:put_back(envelope.returned(items[i], 0))
  end
  queue:count('returned', #items)
end

function fates.retry(queue, items, op)
  for _, item in ipairs(items) do
    -- `now` is rounded down, and a retry is never early.
    queue:delay(envelope.returned(item, 1), now + op.delay + math.min(op.delay, 1))
  end
  queue:count('retried', #items)
end

function fates.dead(queue, items, op)
  for _, item in ipairs(items) do
    Queue.open(op.dead_letters):bury(item, op.origin, op.reason)
  end
  queue:count('dead_lettered', #items)
end

steps.settle = {}

function steps.settle.check(op)
  local queue = Queue.open(op.queue)
  -- Only the first step on a list in a batch sees it as the node last did.
  if not verified[op.pending] then
    if read('HGET', queue.holders, op.holder) ~= 'open' or read('LLEN', KEYS[op.pending]) ~= op.length then
      return 'Redis no longer has the messages that this connection held; they may be delivered again'
    end
    verified[op.pending] = true
  end
  return op.positions and queue:check() or op.dead_letters and Queue.open(op.dead_letters):check()
end

function steps.settle.run(op)
  local queue, pending = Queue.open(op.queue), KEYS[op.pending]
  if op.positions then
    local items = {}
    for i, position in ipairs(op.positions) do
      items[i] = read('LINDEX', pending, -1 - position)
    end
    fates[op.fate](queue, items, op)
  else
    queue:count('acked', op.count)
  end
  if op.trim > 0 then write('LTRIM', pending, 0, -1 - op.trim) end
  for _, position in ipairs(op.holes) do
    write('LSET', pending, -1 - position, '')
  end
  if op.compact then write('LREM', pending, 0, '') end
end
