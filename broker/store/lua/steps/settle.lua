-- settle: take messages out of a pending list, by position, and send them to their fate.
-- op: queue; holder; pending; length, what the node believes the list's to be; count, of messages;
--     trim, how many of the oldest entries to drop; holes, any positions to blank after that;
--     compact, whether to remove blanks then; fate; and unless that is "consume", positions.
--     "retry" takes delay (ms). "give_up" takes cause and burial (see Queue:give_up), and as_body.
-- Position 0 is the oldest entry. pending.py works the positions out.

local LOST = 'Redis no longer has the messages that this connection held; they may be delivered again'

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
    queue:delay(envelope.returned(item, 1), after(op.delay))
  end
  queue:count('retried', #items)
end

function fates.give_up(queue, items, op)
  for _, item in ipairs(items) do
    queue:give_up(op.as_body and envelope.wrap(item) or item, op.cause, op.burial)
  end
end

steps.settle = {}

function steps.settle.check(op)
  local queue = Queue.open(op.queue)
  -- Only the first step on a list in a batch sees it as the node last did.
  if not verified[op.holder] then
    if lease_of(op.holder) ~= batch.lease or not is_open(queue, op.holder)
      or read('LLEN', KEYS[op.pending]) ~= op.length then
      return LOST
    end
    verified[op.holder] = true
  end
  return op.positions and queue:check() or op.burial and check_queue(op.burial)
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
    queue:sample()
    queue:count('acked', op.count)
  end
  if op.trim > 0 then write('LTRIM', pending, 0, -1 - op.trim) end
  for _, position in ipairs(op.holes or {}) do
    write('LSET', pending, -1 - position, '')
  end
  if op.compact then write('LREM', pending, 0, '') end
end

-- dispose: take a message out of a pending list by its value, so that a refusal disturbs no positions.
-- It is for a list whose messages are all settled this way.
-- op: queue; holder; pending; item, its place in ARGV; instead and delay (ms), for one to wait in its stead.

steps.dispose = {}

function steps.dispose.check(op)
  local queue = Queue.open(op.queue)
  return queue:check() or (lease_of(op.holder) ~= batch.lease or not is_open(queue, op.holder)) and LOST
end

function steps.dispose.run(op)
  local queue = Queue.open(op.queue)
  if write('LREM', KEYS[op.pending], -1, ARGV[op.item]) == 0 then return end
  if op.instead then queue:delay(ARGV[op.instead], after(op.delay)) end
  queue:count(op.instead and 'retried' or 'acked', 1)
end
